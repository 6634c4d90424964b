"""The label-free job: adapt a release to the site's images without annotations."""

from shared.core.identifiers import generate_id
from shared.learning.adaptation.label_free import adapt_label_free
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.learning_cases import create_learning_case
from shared.service.jobs.attempt import Attempt
from target_site.jobs.compare import LoadedModel
from target_site.jobs.model_loader import attach_postprocessor
from target_site.jobs.register_model import COMPARISON_PROGRESS_START, compare_and_register_model
from target_site.registry import models, pool
from target_site.registry.job_validation import resolve_heal_steps
from target_site.schemas import AdaptLabelFree
from target_site.site import TargetSite
from target_site.sources.releases import resolve_release
from target_site.tables import ModelRow


def run_label_free_job(site: TargetSite, attempt: Attempt) -> None:
    """Adapt the source model on the images of the non-hold-out patients, and register the result."""
    request = AdaptLabelFree.model_validate(attempt.request)
    with site.db.read() as session:
        release = resolve_release(session, request.release, request.task)
        source = LoadedModel.from_row(site, session, models.get_source_model(session, release.id))
        rows = pool.build_pool(session, release).cases
        holdout_patients = pool.get_holdout_patients(session, release.task_id)
    rows, damaged_cases = partition_cases(attempt, rows)
    heal_steps = resolve_heal_steps(request, release)
    training_rows = [row for row in rows if row.patient not in holdout_patients]
    context = attempt.create_run_context(request)
    cases = [
        create_learning_case(site, row, source.labels, source.acquisition).drop_labels()
        for row in training_rows
    ]
    adapted = adapt_label_free(
        source.model, cases, context.with_progress_range(0, COMPARISON_PROGRESS_START), request.method
    )
    model = ModelRow(
        id=generate_id("model"),
        release_id=release.id,
        kind="label-free",
        settings={
            **request.model_dump(include={"method", "seed", "steps"}),
            "heal_steps": heal_steps,
            "note": adapted.note,
        },
        annotated_slices=0,
        annotation_versions={} if adapted.model is source.model else {row.id: [] for row in training_rows},
    )
    candidate = LoadedModel(
        model.id,
        attach_postprocessor(site, adapted.model, release, model.settings),
        source.labels,
        source.acquisition,
    )
    holdout_rows = [row for row in rows if row.patient in holdout_patients]
    compare_and_register_model(
        site, attempt, model, candidate, training_rows, holdout_rows, context, damaged_cases
    )
