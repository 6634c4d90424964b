"""Comparison of a model with its baselines on commissioning, hold-out or cross-validated patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.core.identifiers import generate_id
from shared.imaging.model.labels import Label
from shared.learning.config import plan
from shared.learning.config.context import RunContext
from shared.learning.evaluation.holdout import MIN_PATIENTS, MIN_TUMOUR_SLICES, is_sufficient_holdout
from shared.learning.evaluation.scoring import ReviewedScore, score_reviewed_slices
from shared.release.manifest import Acquisition
from shared.service.cases.acquisitions import describe_channel_mismatch
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.labels import find_label_index
from shared.service.cases.learning_cases import create_learning_case
from shared.service.jobs.attempt import Attempt
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow, get_utc_now
from target_site.jobs.model_loader import load_model
from target_site.registry import commissioning, models, pool
from target_site.schemas import Compare, ModelJobResult
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import Comparison, ModelRow


@dataclass(frozen=True)
class LoadedModel:
    """A model with its ID, its labels in class order and the acquisition that it expects."""

    id: str
    model: plan.Model
    labels: list[Label]
    acquisition: Acquisition

    @classmethod
    def from_row(cls, site: TargetSite, session: Session, row: ModelRow) -> LoadedModel:
        """Load the weights and labels of a stored model."""
        return cls(
            row.id,
            load_model(site, row),
            get_release_labels(session, row.release),
            row.release.manifest.acquisition,
        )


def run_compare_job(site: TargetSite, attempt: Attempt) -> None:
    """Compare a stored model with its baselines, and store the comparisons."""
    request = Compare.model_validate(attempt.request)
    with site.db.read() as session:
        row = get_row(session, ModelRow, request.model)
        baseline_rows = models.get_baselines(session, row)
        if request.baseline not in (None, row.id, *(baseline_row.id for baseline_row in baseline_rows)):
            baseline_rows.append(get_row(session, ModelRow, str(request.baseline)))
        if not baseline_rows:
            raise ConflictError(
                f"{row.id} is its release's source model and no other model is active, so there is no "
                "baseline to compare it with."
            )
        candidate, *baselines = (
            LoadedModel.from_row(site, session, model_row) for model_row in (row, *baseline_rows)
        )
        commissioning_pool = commissioning.build_comparison_pool(session, row.release, [row, *baseline_rows])
        case_pool = commissioning_pool or _build_holdout_pool(session, row)
    cases, damaged_cases = partition_cases(attempt, case_pool.cases)
    comparisons = compare_with_baselines(site, candidate, baselines, cases, attempt.create_run_context())
    if not comparisons:
        cohort_name, trained_models, remedy = (
            ("commissioning", "the compared models", "Add more patients to the commissioning set.")
            if commissioning_pool
            else ("hold-out", "this model", "Annotate more patients and adapt again.")
        )
        raise ConflictError(
            f"Nothing was compared. A comparison needs at least {MIN_PATIENTS} {cohort_name} patients with "
            f"{MIN_TUMOUR_SLICES} tumour-bearing slices in total, in labels that both models have; the site "
            f"has {len({case.patient for case in cases})} that {trained_models} did not train on. {remedy}"
        )

    def store_result(session: Session) -> ModelJobResult:
        session.add_all(comparisons)
        model_info = models.describe_model(session, get_row(session, ModelRow, request.model))
        return ModelJobResult(left_out=case_pool.left_out + damaged_cases, **dict(model_info))

    attempt.commit_result(store_result)


def _build_holdout_pool(session: Session, model: ModelRow) -> pool.Pool:
    patients = pool.get_holdout_patients(session, model.task_id)
    patients -= pool.get_training_patients(session, model.task_id, model.id)
    return pool.Pool(
        [case for case in pool.build_pool(session, model.release).cases if case.patient in patients], []
    )


def compare_with_baselines(
    site: TargetSite,
    candidate: LoadedModel,
    baselines: Sequence[LoadedModel],
    cases: Sequence[CaseRow],
    context: RunContext,
) -> list[Comparison]:
    """Return an unsaved comparison for each baseline whose common labels have enough contours in `cases`."""
    start_time = get_utc_now()  # a later change to the commissioning set invalidates the comparisons
    comparisons = []
    for baseline_number, baseline in enumerate(baselines):
        start, middle, end = ((baseline_number + fraction) / len(baselines) for fraction in (0, 0.5, 1))
        # A baseline of another release may have none of a case's channels.
        common_cases = [case for case in cases if not describe_channel_mismatch(case, baseline.acquisition)]
        candidate_score = _score_on_common_labels(
            site, candidate, baseline.labels, common_cases, context.with_progress_range(start, middle)
        )
        baseline_score = _score_on_common_labels(
            site, baseline, candidate.labels, common_cases, context.with_progress_range(middle, end)
        )
        if candidate_score and baseline_score:
            comparisons.append(
                _create_comparison(candidate, baseline, candidate_score, baseline_score, cases, start_time)
            )
    return comparisons


def compare_cross_validated_score(
    site: TargetSite,
    candidate: LoadedModel,
    score: ReviewedScore,
    baselines: Sequence[LoadedModel],
    cases: Sequence[CaseRow],
    context: RunContext,
) -> list[Comparison]:
    """Return an unsaved comparison of the cross-validated `score` on `cases` with each baseline.

    The baselines must be of the candidate's release, and must not have trained on annotations.
    """
    learning_cases = [
        create_learning_case(site, case, candidate.labels, candidate.acquisition) for case in cases
    ]
    return [
        _create_comparison(
            candidate,
            baseline,
            score,
            score_reviewed_slices(baseline.model, learning_cases, baseline_context),
            cases,
            get_utc_now(),
        )
        for baseline, baseline_context in zip(
            baselines, context.split_progress(*[1] * len(baselines)), strict=True
        )
    ]


def _create_comparison(
    candidate: LoadedModel,
    baseline: LoadedModel,
    candidate_score: ReviewedScore,
    baseline_score: ReviewedScore,
    cases: Sequence[CaseRow],
    start_time: datetime,
) -> Comparison:
    case_id_by_patient = {case.patient: case.id for case in cases if case.annotations}
    common_labels = [
        (label.name, index, baseline_index)
        for index, label in enumerate(candidate.labels)
        if (baseline_index := find_label_index(label.name, baseline.labels)) is not None
    ]
    return Comparison(
        id=generate_id("comparison"),
        created=start_time,
        model_id=candidate.id,
        baseline_id=baseline.id,
        dice=candidate_score.dice,
        baseline_dice=baseline_score.dice,
        by_case={
            case_id_by_patient[patient]: dice for patient, dice in candidate_score.dice_by_patient.items()
        },
        baseline_by_case={
            case_id_by_patient[patient]: dice for patient, dice in baseline_score.dice_by_patient.items()
        },
        label_counts={
            case_id_by_patient[patient]: {
                name: [counts[index], baseline_score.patient_counts[patient][baseline_index]]
                for name, index, baseline_index in common_labels
            }
            for patient, counts in candidate_score.patient_counts.items()
        },
    )


def _score_on_common_labels(
    site: TargetSite,
    candidate: LoadedModel,
    other_labels: Sequence[Label],
    cases: Sequence[CaseRow],
    context: RunContext,
) -> ReviewedScore | None:
    """Score `candidate` on the labels shared with `other_labels`. Return None for too few contours."""
    is_common_label = np.array(
        [find_label_index(label.name, other_labels) is not None for label in candidate.labels]
    )
    learning_cases = (
        create_learning_case(site, case, candidate.labels, candidate.acquisition) for case in cases
    )
    scored_cases = [
        replace(case, reviewed=case.reviewed & is_common_label)
        for case in learning_cases
        if case.reviewed is not None
    ]
    return (
        score_reviewed_slices(candidate.model, scored_cases, context)
        if is_sufficient_holdout(scored_cases)
        else None
    )
