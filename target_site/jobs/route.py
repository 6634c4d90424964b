"""The route job: import a received series, contour it, and queue the result for the rule's destinations.

Each step reuses what an earlier attempt stored, and the deliveries are committed with the job's result.
"""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError, SfadaError
from shared.imaging.dicom.pairing import PairingOptions
from shared.imaging.ingest.discovery import discover_cases
from shared.learning.config.context import Progress
from shared.service.cases.acquisitions import is_colour
from shared.service.cases.tasks import resolve_task_id
from shared.service.imports.importer import require_cases
from shared.service.imports.returned_contours import import_discovery
from shared.service.integrity import verify_files
from shared.service.jobs import lifecycle
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import ImportOptions, ImportReport
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.jobs.predict import predict_case
from target_site.registry.models import get_active_model, resolve_model
from target_site.registry.pool import get_case_exclusion_reason
from target_site.routing import inputs
from target_site.routing.deliveries import mark_cancelled, require_sendable_model
from target_site.routing.outputs import Output, generate_output
from target_site.routing.rules import match_series
from target_site.schemas import RouteSeries
from target_site.site import TargetSite
from target_site.spool.schemas import RouteResult, Rule, RunState
from target_site.spool.tables import Delivery, RoutingRun, RuleRow, SpooledSeries
from target_site.stored_files import get_weights_file


def run_route_job(site: TargetSite, attempt: Attempt) -> None:
    """Execute one routing run, and store its outcome in the run's row."""
    with site.db.read() as session:
        run = _find_owned_run(session, attempt)
        series = run.series if run else None
    if run is None or series is None:
        return attempt.commit_result(lambda _: RouteResult(state=None))
    try:
        if run.rule is None:
            _import_structure_set(site, attempt, series)
        else:
            _apply_rule(site, attempt, run.rule, series)
    except inputs.MissingInputError as error:
        _finish_run(site, attempt, "waiting", str(error))
    except SfadaError as error:
        # The cause may name the patient, so it is stored only in the run, which is deleted with the patient.
        with attempt.begin_write() as (session, job):
            if run := _find_owned_run(session, attempt):
                run.state, run.detail = "failed", str(error)
            lifecycle.finish_job(
                job, "failed", f"{series.id} was not routed. The Routing page has the cause."
            )
    return None


def _find_owned_run(session: Session, attempt: Attempt) -> RoutingRun | None:
    """Return the job's run, or None if it was deleted or has been superseded by newly received data."""
    run_id = RouteSeries.model_validate(attempt.request).run
    return session.scalar(select(RoutingRun).filter_by(id=run_id, job_id=attempt.job_id, state="running"))


def _finish_run(
    site: TargetSite, attempt: Attempt, state: RunState, detail: str | None, output: Output | None = None
) -> None:
    def store_result(session: Session) -> RouteResult:
        if (run := _find_owned_run(session, attempt)) is None:
            return RouteResult(state=None)
        transfers = select(SpooledSeries.id).filter_by(patient=run.series.patient, state="receiving")
        if session.scalar(transfers):  # the output may lack slices that have arrived since
            run.state = "pending"
            return RouteResult(state="pending")
        run.state, run.detail = state, detail
        if output:
            output.queue_deliveries(site, session, attempt.author, run)
        return RouteResult(state=state)

    attempt.commit_result(store_result)


def _apply_rule(site: TargetSite, attempt: Attempt, rule_name: str, series: SpooledSeries) -> None:
    with site.db.read() as session:
        row = session.get(RuleRow, rule_name)
        rule = row.definition if row else None
        if rule is None or not rule.enabled or not match_series(rule, series, rule.descriptions[0]):
            raise ConflictError(f"The rule {rule_name} is deleted, disabled or no longer matches the series.")
        if series.state != "complete":
            raise inputs.MissingInputError("The series is incomplete.")
        case_series = inputs.select_case_series(session, rule, get_row(session, SpooledSeries, series.id))
    case_id = _import_case(site, attempt, rule, case_series)
    with site.db.read() as session:
        # This also covers a series that is sent again after the spool expired, or after a model change.
        earlier_delivery = select(Delivery.id).filter_by(case_id=case_id, rule=rule_name)
        if session.scalar(earlier_delivery.where(Delivery.state != "cancelled", Delivery.modality != "REG")):
            return _finish_run(site, attempt, "done", "The rule has already routed this image.")
        has_earlier_output = any(
            item.state == "sent" for item in _list_other_deliveries(session, attempt, case_id)
        )
    prediction_id = _predict_contour(site, attempt, case_id)
    attempt.report_progress(Progress("Generating the DICOM objects", 0.8))
    output = generate_output(site, prediction_id, rule)
    detail = "The images changed after an earlier result was sent. Delete that result at its destination."
    return _finish_run(site, attempt, "done", detail if has_earlier_output else None, output)


def _list_other_deliveries(session: Session, attempt: Attempt, case_id: str) -> list[Delivery]:
    run = _find_owned_run(session, attempt)
    return [delivery for delivery in run.deliveries if delivery.case_id != case_id] if run else []


def _import_series(
    site: TargetSite,
    attempt: Attempt,
    series: Sequence[SpooledSeries],
    options: ImportOptions,
    is_routed: bool,
) -> ImportReport:
    with (
        inputs.link_series_files(site, series) as directory,
        discover_cases(directory, site.data, PairingOptions(allows_missing_images=True)) as discovery,
    ):
        if discovery.has_unreadable_files:  # the remaining slices could still form a regular grid
            raise InvalidInputError("An instance of the series is damaged or truncated. Send it again.")
        for candidate in discovery.candidates:
            candidate.is_routed = is_routed
        return require_cases(import_discovery(site, attempt.author, discovery, options, attempt=attempt))


def _import_case(site: TargetSite, attempt: Attempt, rule: Rule, series: Sequence[SpooledSeries]) -> str:
    """Import `series` as one case, link it to the run, and return its ID."""
    series_uids = [item.series_uid for item in series]
    options = ImportOptions(
        task=rule.task,
        series=series_uids,
        channels=_get_active_channel_names(site, rule),
        description=rule.volume,
        contours=False,
    )
    report = _import_series(site, attempt, series, options, is_routed=not rule.add_to_pool)
    if len(report.cases) > 1 or report.refused:
        causes = " ".join([*(case.cause for case in report.refused), *report.notes])
        raise InvalidInputError(f"The rule's series do not form one case of the task's sequences. {causes}")
    with attempt.begin_write() as (session, _):
        case = get_row(session, CaseRow, report.cases[0].id)
        if case.series_uid not in series_uids:
            raise ConflictError(
                f"The same image is already {case.id}, from another series or file format, to which its "
                "contours would refer. Delete that case, and process the series again."
            )
        for delivery in _list_other_deliveries(session, attempt, case.id):
            if delivery.state == "pending":
                mark_cancelled(delivery, "The images changed before it was sent.")
        if run := _find_owned_run(session, attempt):
            run.case_id = case.id
        return case.id


def _get_active_channel_names(site: TargetSite, rule: Rule) -> list[str]:
    """Return the active model's channels. An import defaults to the latest release's, which may differ."""
    with site.db.read() as session:
        model = get_active_model(session, resolve_task_id(session, rule.task))
        if model is None or is_colour(acquisition := model.release.manifest.acquisition):
            return []
    return list(acquisition.channel_names)


def _predict_contour(site: TargetSite, attempt: Attempt, case_id: str) -> str:
    """Contour the case with its task's active model, and return the prediction's ID."""
    with site.db.read() as session:
        case = get_row(session, CaseRow, case_id)
        model = resolve_model(session, None, case.task_id)
        require_sendable_model(model)
        if reason := get_case_exclusion_reason(case, model.release.manifest):
            raise ConflictError(reason)
        verify_files(site, [get_weights_file(site, model)])
    context = attempt.create_run_context()
    attempt.report_progress(Progress("Contouring", 0.3))
    if prediction_id := predict_case(site, attempt, model, case, context.send_heartbeat):
        return prediction_id
    raise ConflictError(f"{case_id} was deleted while it was being contoured.")


def _import_structure_set(site: TargetSite, attempt: Attempt, series: SpooledSeries) -> None:
    """Record a returned, approved structure set as a correction of its case."""
    with site.db.read() as session:
        # A registration that the clinician has corrected contradicts the stored planning link.
        registration_series = inputs.list_complete_series(session, series.patient, "REG")
    report = _import_series(site, attempt, [series, *registration_series], ImportOptions(), is_routed=True)
    case_ids = ", ".join(case.id for case in report.cases)
    notes = [
        *(note for case in report.cases for note in case.notes),
        *(case.cause for case in report.refused),
    ]
    _finish_run(site, attempt, "done", " ".join([f"Recorded as a correction of {case_ids}.", *notes]))
