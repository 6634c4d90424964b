"""The worker's threads that send the queued deliveries, and retry them.

Every attempt sends the same bytes. If an attempt is repeated after a crash, the destination therefore
receives a SOP Instance UID that it already holds, and keeps one object.
"""

import logging
import threading
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import ColumnElement, select, update

from shared.core.errors import SfadaError
from shared.service import audit
from shared.service.integrity import get_verified_path
from shared.service.storage import locks
from shared.service.storage.database import DatabaseUnavailableError, get_row
from shared.service.storage.tables import get_utc_now
from target_site.routing.deliveries import mark_cancelled, require_sendable_contour
from target_site.routing.destinations import create_destination_client
from target_site.site import TargetSite
from target_site.spool.storage import get_delivery_file
from target_site.spool.tables import Delivery, DestinationRow, RoutingRun

MAX_RETRY_DELAY_SECONDS = 300

log = logging.getLogger(__name__)


def _build_due_condition() -> ColumnElement[bool]:
    return Delivery.next_attempt <= get_utc_now()


def start_senders(site: TargetSite) -> None:
    """Start a thread for each destination with a due delivery, so that an outage delays no other."""
    with site.db.read() as session:
        destinations = session.scalars(
            select(Delivery.destination).where(_build_due_condition()).distinct()
        ).all()
    for destination in destinations:
        threading.Thread(target=send_due_deliveries, args=(site, destination), daemon=True).start()


def send_due_deliveries(site: TargetSite, destination: str) -> None:
    """Attempt the due deliveries of `destination`. Return at once if another thread or worker does so."""
    query = select(Delivery).filter_by(destination=destination).order_by(Delivery.next_attempt).limit(1)
    with (
        # The delivery remains due after these errors, so the next thread repeats the attempt.
        suppress(DatabaseUnavailableError, OSError),
        locks.try_exclusive_lock(site.data / f"destination-{destination}.lock") as is_acquired,
    ):
        while is_acquired:
            with site.db.read() as session:
                if (delivery := session.scalar(query.where(_build_due_condition()))) is None:
                    return
            _attempt_delivery(site, delivery)


def _attempt_delivery(site: TargetSite, delivery: Delivery) -> None:
    try:
        with site.db.read() as session:
            require_sendable_contour(session, delivery.contour_id)
            destination = get_row(session, DestinationRow, delivery.destination).definition
    except SfadaError as error:
        with site.db.write() as session:
            if row := session.get(Delivery, delivery.id):
                mark_cancelled(row, str(error))
                # Nobody chose this cancellation, so the run must appear as unfinished.
                finished_run = update(RoutingRun).filter_by(id=row.run_id, state="done")
                session.execute(finished_run.values(state="failed", detail=str(error)))
        return
    cause = None
    try:
        path = get_verified_path(site, get_delivery_file(site, delivery.case_id, delivery.sha256))
        create_destination_client(site, destination).store_instance(path.read_bytes())
    except SfadaError as error:
        log.warning("%s to %s failed: %s", delivery.id, delivery.destination, error)
        cause = str(error)
    except Exception as error:
        log.exception("%s to %s failed", delivery.id, delivery.destination)
        cause = f"Sending failed unexpectedly ({type(error).__name__}). The worker's log has the details."
    with site.db.write() as session:
        if cause is None:
            detail = f"{delivery.modality} of {delivery.contour_id} to {delivery.destination}"
            audit.record_entry(session, delivery.author, "sent", delivery.case_id, detail)
        if row := session.get(Delivery, delivery.id):
            _record_attempt(row, cause)


def _record_attempt(delivery: Delivery, cause: str | None) -> None:
    delivery.attempt_count += 1
    if cause is None:
        delivery.state, delivery.sent = "sent", get_utc_now()
        delivery.next_attempt = delivery.error = None
    elif delivery.state == "pending":
        delay_seconds = min(2 ** min(delivery.attempt_count - 1, 20), MAX_RETRY_DELAY_SECONDS)
        delivery.next_attempt, delivery.error = get_utc_now() + timedelta(seconds=delay_seconds), cause
