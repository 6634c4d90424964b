"""The files of the spool and of deliveries: their paths, their retention and their deletion."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.service import audit
from shared.service.integrity import StoredFile
from shared.service.maintenance.deletion import begin_deletion
from shared.service.site import Site
from shared.service.storage.tables import CaseRow, get_utc_now
from target_site.spool.tables import Delivery, RoutingRun, SpooledInstance, SpooledSeries

if TYPE_CHECKING:
    from target_site.site import TargetSite

ROUTING_ACTOR = "DICOM routing"


def get_series_directory(site: Site, series_id: str) -> Path:
    """Return the directory of a received series."""
    return site.data / "spool" / series_id


def get_instance_file(site: Site, series_id: str, sha256: str) -> StoredFile:
    """Return the file of a received instance."""
    path = get_series_directory(site, series_id) / f"{sha256}.dcm"
    return StoredFile(path, f"an instance of {series_id}", "Send the series again.", sha256=sha256)


def list_instance_files(site: Site, session: Session, series_id: str) -> list[StoredFile]:
    """Return the current file of each instance of a received series."""
    query = select(SpooledInstance.sha256).filter_by(series_id=series_id).order_by("instance_uid")
    return [get_instance_file(site, series_id, sha256) for sha256 in session.scalars(query)]


def get_delivery_file(site: Site, case_id: str, sha256: str) -> StoredFile:
    """Return the file of a DICOM object that was generated for delivery."""
    path = site.get_case_directory(case_id) / f"outgoing-{sha256}.dcm"
    return StoredFile(path, f"a DICOM object of {case_id}", "Send the contour again.", sha256=sha256)


def iter_routing_files(site: Site, session: Session) -> Iterator[StoredFile]:
    """Yield every file that a received instance or a delivery references."""
    for series_id, sha256 in session.execute(select(SpooledInstance.series_id, SpooledInstance.sha256)).all():
        yield get_instance_file(site, series_id, sha256)
    for case_id, sha256 in session.execute(select(Delivery.case_id, Delivery.sha256).distinct()).all():
        yield get_delivery_file(site, case_id, sha256)


def list_series_directories(site: Site, session: Session) -> list[Path]:
    """Return the directory of every received series."""
    return [get_series_directory(site, series_id) for series_id in session.scalars(select(SpooledSeries.id))]


def delete_series_rows(site: Site, session: Session, condition: ColumnElement[bool]) -> list[Path]:
    """Delete the received series that match `condition`, with their runs, and return their directories."""
    series_ids = session.scalars(select(SpooledSeries.id).where(condition)).all()
    session.execute(delete(SpooledSeries).where(condition).execution_options(synchronize_session=False))
    return [get_series_directory(site, series_id) for series_id in series_ids]


def delete_patient_series(site: Site, session: Session, patient: str, cases: Sequence[CaseRow]) -> list[Path]:
    """Delete the received series of `cases`, and all those of `patient` if no other case remains.

    A series is kept while one of its runs refers to a remaining case, which may be waiting for its CT.
    """
    case_ids = [case.id for case in cases]
    remaining_cases = select(CaseRow.id).where(CaseRow.patient == patient, CaseRow.id.not_in(case_ids))
    routed_ids = session.scalars(select(RoutingRun.series_id).where(RoutingRun.case_id.in_(case_ids))).all()
    condition = SpooledSeries.id.in_(routed_ids) | SpooledSeries.series_uid.in_(
        [case.series_uid for case in cases]
    )
    condition &= ~SpooledSeries.runs.any(RoutingRun.case_id.in_(remaining_cases))
    if session.scalar(remaining_cases) is None:
        condition |= SpooledSeries.patient == patient
    return delete_series_rows(site, session, condition)


def delete_expired_series(site: TargetSite) -> None:
    """Delete the series whose last instance is older than the retention period, unless a job needs them."""
    oldest_time = get_utc_now() - timedelta(days=site.settings.dicom_retention_days)
    is_expired = (
        (SpooledSeries.last_received < oldest_time)
        & (SpooledSeries.state != "receiving")
        & ~SpooledSeries.runs.any(RoutingRun.state.in_(("pending", "running")))
    )
    with site.db.read() as session:
        if session.scalar(select(SpooledSeries.id).where(is_expired).limit(1)) is None:
            return
    # During a backup, the deletion is left to the next maintenance run.
    with suppress(ConflictError), begin_deletion(site) as (session, paths):
        paths += delete_series_rows(site, session, is_expired)
        audit.record_entry(session, ROUTING_ACTOR, "deleted expired series", "site", str(len(paths)))
