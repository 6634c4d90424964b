"""Queries and commands for what the listener received and what was sent."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from shared.core.base_models import Page
from shared.core.errors import ConflictError
from shared.service import audit
from shared.service.maintenance.deletion import begin_deletion
from shared.service.schemas.cases import AuditInfo
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import AuditEntry, get_utc_now
from target_site.routing.scheduler import complete_series, resume_runs
from target_site.site import TargetSite
from target_site.spool.schemas import DeliveryFilter, DeliveryInfo, ReceivedSeriesInfo, SeriesFilter
from target_site.spool.storage import delete_series_rows
from target_site.spool.tables import Delivery, RoutingRun, SpooledSeries

REJECTION_ACTION = "rejected DICOM input"
REJECTION_DISPLAY_PERIOD = timedelta(days=1)
MAX_DISPLAYED_REJECTIONS = 10

_UNROUTED_DETAILS = {
    "CT": "Kept as a possible planning CT.",
    "REG": "Kept as a possible registration to the planning CT.",
    "other": "Objects of this type are not used.",
}


def _describe_series(series: SpooledSeries) -> ReceivedSeriesInfo:
    fields = {name: getattr(series, name) for name in ReceivedSeriesInfo.model_fields if name != "detail"}
    return ReceivedSeriesInfo.model_validate(fields | {"detail": _describe_series_state(series)})


def _describe_series_state(series: SpooledSeries) -> str | None:
    if series.state == "incomplete":
        cause = (
            f"Only {series.instance_count} of {series.expected_count} images have arrived."
            if series.expected_count
            else "The transfer did not finish, so slices may be missing."
        )
        return f"{cause} Send the series again or, if it is complete, process it as it is."
    if series.state == "receiving":
        return f"Waiting for further instances until {series.due:%H:%M:%S} UTC."
    if not series.runs:
        return _UNROUTED_DETAILS.get(series.modality, "No rule's first description matches this series.")
    return None


def list_received_series(site: TargetSite, filters: SeriesFilter) -> Page[ReceivedSeriesInfo]:
    """Return one page of the series in the spool with their runs and deliveries, most recent first."""
    deliveries = selectinload(SpooledSeries.runs).selectinload(RoutingRun.deliveries)
    query = select(SpooledSeries).order_by(SpooledSeries.last_received.desc())
    if filters.unfinished:
        is_unfinished = (RoutingRun.state != "done") | RoutingRun.deliveries.any(Delivery.state == "pending")
        query = query.where((SpooledSeries.state != "complete") | SpooledSeries.runs.any(is_unfinished))
    with site.db.read() as session:
        return fetch_page(
            session, query.options(deliveries.selectinload(Delivery.case)), filters, _describe_series
        )


def list_deliveries(site: TargetSite, filters: DeliveryFilter) -> Page[DeliveryInfo]:
    """Return one page of the deliveries that match `filters`, newest first."""
    query = select(Delivery).options(selectinload(Delivery.case)).order_by(Delivery.created.desc())
    if filters.state:
        query = query.filter_by(state=filters.state)
    if filters.case:
        query = query.filter_by(case_id=filters.case)
    with site.db.read() as session:
        return fetch_page(session, query, filters, DeliveryInfo.model_validate)


def list_recent_rejections(site: TargetSite) -> list[AuditInfo]:
    """Return the latest audit entries about connections and instances that the listener rejected."""
    query = (
        select(AuditEntry)
        .filter_by(subject="site", action=REJECTION_ACTION)
        .where(AuditEntry.time > get_utc_now() - REJECTION_DISPLAY_PERIOD)
        .order_by(*audit.NEWEST_FIRST)
    )
    with site.db.read() as session:
        return [
            AuditInfo.model_validate(row) for row in session.scalars(query.limit(MAX_DISPLAYED_REJECTIONS))
        ]


def process_series(site: TargetSite, actor: str, series_id: str) -> ReceivedSeriesInfo:
    """Treat a series as complete, and apply the current rules to it. Nothing is sent a second time."""
    with site.db.write() as session:
        series = get_row(session, SpooledSeries, series_id)
        if series.instance_count == 0:
            raise ConflictError(f"No instance of {series_id} was stored. Send the series again.")
        complete_series(session, series)
        audit.record_entry(session, actor, "processed series", series_id)
        session.flush()
        return _describe_series(series)


def delete_series(site: TargetSite, actor: str, series_id: str) -> None:
    """Delete a series from the spool. A case that was imported from it remains."""
    with begin_deletion(site) as (session, paths):
        patient = get_row(session, SpooledSeries, series_id).patient
        paths += delete_series_rows(site, session, SpooledSeries.id == series_id)
        resume_runs(session, patient)  # they may have been blocked by an ambiguous planning CT
        audit.record_entry(session, actor, "deleted series", series_id)
