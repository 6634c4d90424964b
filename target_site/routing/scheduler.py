"""Completion of received series, and submission of the jobs that process them."""

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session, aliased

from shared.core.identifiers import generate_id
from shared.imaging.dicom.references import MODALITY_BY_SOP_CLASS
from shared.service.jobs import lifecycle
from shared.service.storage.tables import Job, get_utc_now
from target_site.routing.rules import match_series
from target_site.schemas import RouteSeries
from target_site.site import TargetSite
from target_site.spool.storage import ROUTING_ACTOR
from target_site.spool.tables import RoutingRun, RuleRow, SpooledSeries


def schedule_runs(site: TargetSite) -> None:
    """Complete the series that are due, record the runs whose job failed, and submit the pending runs."""
    with site.db.read() as session:
        queries = _select_due_series(), _select_abandoned_runs(), _select_ready_runs()
        if not any(session.execute(query.limit(1)).first() for query in queries):
            return
    with site.db.write() as session:
        for series in session.scalars(_select_due_series()).all():
            if _has_all_instances(series):
                complete_series(session, series)
            else:
                series.state = "incomplete"
        for run, job in session.execute(_select_abandoned_runs()).all():
            run.state, run.detail = "failed", job.error or "The job was cancelled."
        for run in session.scalars(_select_ready_runs()).all():
            job_id = lifecycle.submit_job(site, session, ROUTING_ACTOR, RouteSeries(run=run.id)).id
            run.state, run.detail, run.job_id = "running", None, job_id


def _has_all_instances(series: SpooledSeries) -> bool:
    """Return whether `series` has its declared instance count or, without one, a finished transfer."""
    if series.expected_count:
        return series.instance_count >= series.expected_count
    is_image_series = series.modality in MODALITY_BY_SOP_CLASS.values()
    return series.instance_count > 0 and not (is_image_series and series.is_interrupted)


def _select_due_series() -> Select[SpooledSeries]:
    return select(SpooledSeries).where(SpooledSeries.state == "receiving", SpooledSeries.due <= get_utc_now())


def _select_abandoned_runs() -> Select[RoutingRun, Job]:
    return (
        select(RoutingRun, Job)
        .join(Job, Job.id == RoutingRun.job_id)
        .where(RoutingRun.state == "running", Job.state.not_in(lifecycle.UNFINISHED_STATES))
    )


def _select_ready_runs() -> Select[RoutingRun]:
    """Select the pending runs of patients with no series in transfer, which may be their CT or REG."""
    other = aliased(SpooledSeries)
    transfers = select(other.id).where(other.patient == SpooledSeries.patient, other.state == "receiving")
    return (
        select(RoutingRun)
        .join(RoutingRun.series)
        .where(RoutingRun.state == "pending", ~transfers.exists())
        .order_by(RoutingRun.created)
    )


def complete_series(session: Session, series: SpooledSeries) -> None:
    """Mark `series` as complete, and make every run that may depend on it pending."""
    series.state = "complete"
    resume_runs(session, series.patient)
    if series.modality == "RTSTRUCT":
        _request_run(session, series.id, None)
    for row in session.scalars(select(RuleRow)).all():
        rule = row.definition
        if not rule.enabled:
            continue
        if match_series(rule, series, rule.descriptions[0]):
            _request_run(session, series.id, row.name)
        if any(match_series(rule, series, pattern) for pattern in rule.descriptions[1:]):
            study = select(SpooledSeries.id).filter_by(patient=series.patient, study_uid=series.study_uid)
            is_dependent = RoutingRun.series_id.in_(study) & (RoutingRun.rule == row.name)
            session.execute(update(RoutingRun).where(is_dependent).values(state="pending"))


def resume_runs(session: Session, patient: str) -> None:
    """Make the patient's unfinished runs pending. The result of a job that is running is discarded."""
    patient_series = select(SpooledSeries.id).filter_by(patient=patient)
    is_unfinished = RoutingRun.series_id.in_(patient_series) & (RoutingRun.state != "done")
    session.execute(update(RoutingRun).where(is_unfinished).values(state="pending"))


def _request_run(session: Session, series_id: str, rule_name: str | None) -> None:
    run = session.scalar(select(RoutingRun).filter_by(series_id=series_id, rule=rule_name))
    if run is None:
        session.add(run := RoutingRun(id=generate_id("run"), series_id=series_id, rule=rule_name))
    run.state = "pending"
