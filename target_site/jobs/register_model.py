"""The final step of the jobs that create a model: compare it with its baselines, then store it."""

import safetensors.numpy
from sqlalchemy.orm import Session

from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.evaluation.scoring import ReviewedScore
from shared.service.cases.intact_cases import partition_cases
from shared.service.integrity import store_file
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.jobs.compare import LoadedModel, compare_cross_validated_score, compare_with_baselines
from target_site.registry import commissioning, models, pool
from target_site.schemas import ModelJobResult
from target_site.site import TargetSite
from target_site.stored_files import get_click_weights_file
from target_site.tables import ModelRow, Release

COMPARISON_PROGRESS_START = 0.96


def compare_and_register_model(
    site: TargetSite,
    attempt: Attempt,
    model: ModelRow,
    candidate: LoadedModel,
    training_rows: list[CaseRow],
    holdout_rows: list[CaseRow],
    context: RunContext,
    damaged_cases: list[RejectedCase],
    click_model: Model | None = None,
    cross_validated_score: ReviewedScore | None = None,
) -> None:
    """Score `candidate`, then commit `model`, its weights and its comparisons.

    The commissioning set replaces `holdout_rows` where it is in effect. Otherwise a
    `cross_validated_score` on `training_rows` replaces them.
    """
    with site.db.read() as session:
        baseline_rows = models.get_baselines(session, model)
        baselines = [LoadedModel.from_row(site, session, baseline_row) for baseline_row in baseline_rows]
        release = get_row(session, Release, model.release_id)
        commissioning_pool = commissioning.build_comparison_pool(session, release, baseline_rows)
    left_out = damaged_cases
    if commissioning_pool:
        holdout_rows, damaged_rows = partition_cases(attempt, commissioning_pool.cases)
        left_out = damaged_cases + commissioning_pool.left_out + damaged_rows
    context = context.with_progress_range(COMPARISON_PROGRESS_START, 1)
    if cross_validated_score and not commissioning_pool:
        # An adapted baseline has trained on these annotations, and another release may have other labels.
        baselines = [
            baseline
            for baseline, row in zip(baselines, baseline_rows, strict=True)
            if row.kind != "adapted" and row.release_id == model.release_id
        ]
        comparisons = compare_cross_validated_score(
            site, candidate, cross_validated_score, baselines, training_rows, context
        )
    else:
        comparisons = compare_with_baselines(site, candidate, baselines, holdout_rows, context)

    def store_result(session: Session) -> ModelJobResult:
        pool.require_disjoint_holdout(session, release.task_id, training_rows)
        store_file(
            site, session, site.get_weights_path(model), safetensors.numpy.save(candidate.model.weights)
        )
        session.add(model)
        session.flush()
        if click_model and (click_file := get_click_weights_file(site, model)):
            store_file(site, session, click_file.path, safetensors.numpy.save(click_model.weights))
        session.add_all(comparisons)
        return ModelJobResult(left_out=left_out, **dict(models.describe_model(session, model)))

    attempt.commit_result(store_result)
