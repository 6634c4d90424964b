"""The adapt job: fine-tune a release on the annotations, and compare it with its baselines."""

from sqlalchemy import select

from shared.core.identifiers import generate_id
from shared.learning.adaptation.adapt import adapt_model
from shared.learning.adaptation.cross_validation import cross_validate
from shared.learning.config.cases import Case
from shared.learning.config.context import Progress
from shared.learning.evaluation.holdout import select_holdout_patients, split_holdout
from shared.learning.prompting.training import tune_click_model
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.learning_cases import create_learning_case, get_annotation_versions
from shared.service.jobs.attempt import Attempt
from shared.service.storage.tables import CaseRow
from target_site.jobs.compare import LoadedModel
from target_site.jobs.model_loader import load_click_model
from target_site.jobs.register_model import COMPARISON_PROGRESS_START, compare_and_register_model
from target_site.registry import commissioning, models, pool
from target_site.schemas import Adapt
from target_site.site import TargetSite
from target_site.sources.releases import resolve_release
from target_site.tables import HoldoutCase, ModelRow


def run_adapt_job(site: TargetSite, attempt: Attempt) -> None:
    """Assign hold-out patients, adapt the source model on the other patients, and register the result."""
    request = Adapt.model_validate(attempt.request)
    attempt.report_progress(Progress("Selecting hold-out patients", 0))
    with site.db.read() as session:
        release = resolve_release(session, request.release, request.task)
        source_row = models.get_source_model(session, release.id)
        source = LoadedModel.from_row(site, session, source_row)
        click_model = load_click_model(site, source_row)
        rows = pool.build_pool(session, release).cases
        has_commissioning = commissioning.is_in_effect(session, release.task_id)
    rows, damaged_cases = partition_cases(attempt, rows)
    cases = [create_learning_case(site, row, source.labels, source.acquisition) for row in rows]
    # The commissioning set gives the verdict, so no further patient is withheld from training.
    holdout_candidates = [] if has_commissioning else cases
    split = split_holdout(cases, _assign_holdout_patients(site, attempt, release.task_id, holdout_candidates))
    training_rows = [row for row in rows if row.patient not in split.patients]
    holdout_rows = [row for row in rows if row.patient in split.patients]
    with site.db.read() as session:
        pool.require_contours(session, release, training_rows)

    context = attempt.create_run_context(request)
    training_context = context.with_progress_range(0, COMPARISON_PROGRESS_START)
    has_holdout = split.is_sufficient or has_commissioning
    # Short runs cannot reveal harm from the paper's unfiltered pseudo-labels.
    is_cross_validated = not has_holdout and request.method == "default"
    segmenter_context, validation_context, click_context = training_context.split_progress(
        92, 14 * is_cross_validated, 8
    )
    adapted = adapt_model(
        source.model, split.training_cases, segmenter_context, request.method, has_holdout=has_holdout
    )
    cross_validated_score = (
        cross_validate(source.model, adapted, split.training_cases, validation_context)
        if is_cross_validated
        else None
    )
    if click_model:
        click_model = tune_click_model(click_model, split.training_cases, click_context)
    model = ModelRow(
        id=generate_id("model"),
        release_id=release.id,
        kind="adapted",
        settings={
            **request.model_dump(include={"method", "seed", "steps"}),
            "recipe": adapted.recipe,
            "source_share": adapted.source_weight,
            "shift": adapted.shift,
        },
        annotated_slices=sum(int(case.get_reviewed_slices().sum()) for case in split.training_cases),
        annotation_versions=get_annotation_versions(training_rows),
    )
    candidate = LoadedModel(model.id, adapted.model, source.labels, source.acquisition)
    compare_and_register_model(
        site,
        attempt,
        model,
        candidate,
        training_rows,
        holdout_rows,
        context,
        damaged_cases,
        click_model,
        cross_validated_score,
    )


def _assign_holdout_patients(site: TargetSite, attempt: Attempt, task_id: str, cases: list[Case]) -> set[str]:
    """Extend the stored hold-out set if it is too small, and return all of its patients."""
    with site.db.read() as session:
        existing_patients, training_patients = (
            pool.get_holdout_patients(session, task_id),
            pool.get_training_patients(session, task_id),
        )
    selected_patients = select_holdout_patients(cases, existing_patients, training_patients)
    with attempt.begin_write() as (session, _):
        for case_id in session.scalars(
            select(CaseRow.id).where(CaseRow.task_id == task_id, CaseRow.patient.in_(selected_patients))
        ).all():
            session.merge(HoldoutCase(case_id=case_id))
        return pool.get_holdout_patients(session, task_id)
