"""The systems that receive contours, behind one protocol for C-STORE and DICOMweb."""

import ssl
from typing import Protocol

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.core.errors import ConflictError, PacsError
from shared.imaging.pacs.client import Pacs
from shared.imaging.pacs.dimse import DicomNode
from shared.net.transport import create_client_ssl_context
from shared.service import audit
from shared.service.imports.import_jobs import create_pacs_client
from shared.service.jobs.attempt import Attempt
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import get_utc_now
from target_site.schemas import CheckDestination
from target_site.site import TargetSettings, TargetSite
from target_site.spool.schemas import Destination, DestinationCheckResult, DestinationInfo
from target_site.spool.tables import Delivery, DestinationRow, RuleRow


class DestinationClient(Protocol):
    """A connection to a destination. Each method raises `PacsError` unless the destination confirms it."""

    def check_connection(self) -> None: ...

    def store_instance(self, instance: bytes) -> None: ...


def create_destination_client(site: TargetSite, destination: Destination) -> DestinationClient:
    """Create the client for the destination's protocol, without connecting."""
    settings = site.settings
    if destination.url:
        return Pacs(
            destination.url,
            destination.username,
            destination.password,
            destination.token,
            settings.dicom_destination_ca_file,
            settings.dicom_timeout_seconds,
        )
    if destination.host and destination.port and destination.ae_title:
        return DicomNode(
            destination.host,
            destination.port,
            destination.ae_title,
            settings.dicom_ae_title,
            settings.dicom_timeout_seconds,
            _create_ssl_context(settings) if destination.tls else None,
        )
    return create_pacs_client(site)


def _create_ssl_context(settings: TargetSettings) -> ssl.SSLContext:
    try:
        context = create_client_ssl_context(ca_file=settings.dicom_destination_ca_file)
        if settings.dicom_tls_certificate:
            context.load_cert_chain(settings.dicom_tls_certificate, settings.dicom_tls_key)
    except OSError as error:
        raise PacsError(
            f"SFADA_DICOM_DESTINATION_CA_FILE or SFADA_DICOM_TLS_CERTIFICATE cannot be loaded: {error}"
        ) from None
    return context


def require_destinations(session: Session, names: list[str]) -> None:
    """Raise `NotFoundError` unless each of `names` is a destination."""
    for name in names:
        get_row(session, DestinationRow, name)


def _describe_destination(row: DestinationRow) -> DestinationInfo:
    return DestinationInfo(name=row.name, **row.definition.model_dump(exclude={"password", "token"}))


def list_destinations(site: TargetSite, paging: Paging) -> Page[DestinationInfo]:
    """Return one page of the destinations, ordered by name."""
    with site.db.read() as session:
        query = select(DestinationRow).order_by(DestinationRow.name)
        return fetch_page(session, query, paging, _describe_destination)


def set_destination(site: TargetSite, actor: str, name: str, destination: Destination) -> DestinationInfo:
    """Create or replace the destination `name`, and retry its pending deliveries immediately."""
    if destination.protocol == "pacs":
        create_pacs_client(site)
    address = destination.url or f"{destination.ae_title}@{destination.host}:{destination.port}"
    with site.db.write() as session:
        row = session.merge(DestinationRow(name=name, definition=destination))
        for delivery in session.scalars(select(Delivery).filter_by(destination=name, state="pending")):
            delivery.next_attempt = get_utc_now()
        detail = f"{name} {'PACS' if destination.protocol == 'pacs' else address}"
        audit.record_entry(session, actor, "set destination", "site", detail)
        return _describe_destination(row)


def delete_destination(site: TargetSite, actor: str, name: str) -> None:
    """Delete a destination. Raise `ConflictError` if a rule or a pending delivery uses it."""
    with site.db.write() as session:
        row = get_row(session, DestinationRow, name)
        for rule in session.scalars(select(RuleRow)):
            if name in rule.definition.destinations:
                raise ConflictError(f"The rule {rule.name} sends to {name}. Change or delete the rule first.")
        if delivery_id := session.scalar(select(Delivery.id).filter_by(destination=name, state="pending")):
            raise ConflictError(f"{delivery_id} to {name} is pending. Cancel it first.")
        session.delete(row)
        audit.record_entry(session, actor, "deleted destination", "site", name)


def validate_destination_check(site: TargetSite, request: CheckDestination) -> None:
    """Require an existing destination."""
    with site.db.read() as session:
        require_destinations(session, [request.destination])


def run_destination_check_job(site: TargetSite, attempt: Attempt) -> None:
    """Connect to a destination from the worker, which is the process that delivers."""
    name = CheckDestination.model_validate(attempt.request).destination
    with site.db.read() as session:
        destination = get_row(session, DestinationRow, name).definition
    create_destination_client(site, destination).check_connection()
    attempt.commit_result(lambda _: DestinationCheckResult(destination=name))
