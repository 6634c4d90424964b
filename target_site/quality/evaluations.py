"""Stored evaluations. Results are aggregated on each request, so they never include a deleted patient."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Page
from shared.core.errors import ConflictError, InvalidInputError
from shared.service import audit
from shared.service.cases.annotations import compute_reviewed_mask, get_annotations_in_use
from shared.service.cases.tasks import match_task, resolve_task_id
from shared.service.maintenance.deletion import begin_deletion
from shared.service.schemas.cases import RejectedCase, TaskFilter
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import CaseRow
from target_site.quality.schemas import EvaluationDetail, EvaluationInfo
from target_site.quality.statistics import PatientScore, summarise_scores
from target_site.registry.commissioning import get_exclusion_reasons
from target_site.registry.models import get_active_model
from target_site.schemas import Evaluate
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.stored_files import get_overlay_files
from target_site.tables import EvaluatedCase, Evaluation, ModelRow


def resolve_models(session: Session, request: Evaluate) -> list[ModelRow]:
    """Return the distinct requested models, or by default the task's active model."""
    if not request.models:
        if active_model := get_active_model(session, resolve_task_id(session, request.task)):
            return [active_model]
        raise ConflictError("No model is active. Name the models to evaluate.")
    models = [get_row(session, ModelRow, model_id) for model_id in dict.fromkeys(request.models)]
    task_id = resolve_task_id(session, request.task) if request.task else models[0].task_id
    if other_ids := [model.id for model in models if model.task_id != task_id]:
        raise InvalidInputError(f"All models must belong to {task_id}, but {other_ids[0]} does not.")
    return models


def resolve_cases(session: Session, models: Sequence[ModelRow]) -> dict[CaseRow, str | None]:
    """Map each commissioning case to why it is not scored, or to None. Raise if no case can be scored."""
    labels_by_model = [get_release_labels(session, model.release) for model in models]
    reasons = get_exclusion_reasons(session, models, [model.release for model in models])
    for case, reason in reasons.items():
        versions = get_annotations_in_use(case)
        if not reason and not all(
            compute_reviewed_mask(case, versions, labels).all(axis=0).any() for labels in labels_by_model
        ):
            reasons[case] = "None of the model's labels is reviewed on every slice."
    if all(reasons.values()):
        detail = (
            f"All {len(reasons)} are excluded. {next(iter(reasons.values()))}"
            if reasons
            else "Import contoured patients with the option `commissioning`, or add stored ones."
        )
        raise ConflictError(f"The commissioning set has no case to score. {detail}")
    return reasons


def validate_evaluate(site: TargetSite, request: Evaluate) -> None:
    """Require existing models of one task, and a commissioning case that can score them all."""
    with site.db.read() as session:
        resolve_cases(session, resolve_models(session, request))


def list_evaluations(site: TargetSite, filters: TaskFilter) -> Page[EvaluationInfo]:
    """Return one page of the evaluations, newest first."""
    with site.db.read() as session:
        query = select(Evaluation).where(match_task(session, Evaluation.task_id, filters.task))
        query = query.order_by(Evaluation.created.desc())
        return fetch_page(session, query, filters, EvaluationInfo.model_validate)


def load_evaluation(site: TargetSite, evaluation_id: str) -> tuple[Evaluation, list[EvaluatedCase]]:
    """Return an evaluation and its remaining cases, ordered by name."""
    with site.db.read() as session:
        rows = session.scalars(select(EvaluatedCase).filter_by(evaluation_id=evaluation_id))
        return get_row(session, Evaluation, evaluation_id), sorted(rows, key=lambda row: row.case.name)


def describe_evaluation(evaluation: Evaluation, rows: Sequence[EvaluatedCase]) -> EvaluationDetail:
    """Aggregate the scores of `rows` by label and model."""
    scored_rows = [row for row in rows if not row.left_out]
    scores = [
        PatientScore(row.case.patient, model_id, label, score)
        for row in scored_rows
        for model_id, label_scores in row.scores.items()
        for label, score in label_scores.items()
    ]
    return EvaluationDetail(
        **dict(EvaluationInfo.model_validate(evaluation)),
        patient_count=len({row.case.patient for row in scored_rows}),
        case_count=len(scored_rows),
        deleted_case_count=evaluation.scored_case_count - len(scored_rows),
        results=summarise_scores(scores, [model.id for model in evaluation.models]),
        left_out=[RejectedCase(name=row.case.name, cause=row.left_out) for row in rows if row.left_out],
    )


def delete_evaluation(site: TargetSite, actor: str, evaluation_id: str) -> None:
    """Delete an evaluation with its scores and overlays."""
    with begin_deletion(site) as (session, paths):
        for row in session.scalars(select(EvaluatedCase).filter_by(evaluation_id=evaluation_id)):
            paths += [file.path for file in get_overlay_files(site, row)]
        session.delete(get_row(session, Evaluation, evaluation_id))
        audit.record_entry(session, actor, "deleted evaluation", evaluation_id)
