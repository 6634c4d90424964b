"""The commissioning set: patients who never train, and on whom models are compared and evaluated."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from shared.learning.evaluation.holdout import MIN_PATIENTS
from shared.service.cases.annotations import get_annotations_in_use
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.tables import Annotation, CaseRow
from target_site.registry.pool import Pool, get_case_exclusion_reason
from target_site.tables import ModelRow, Release

# A case's ID is "case-", six digits of its image's digest and six random digits.
_IMAGE_PREFIX_LENGTH = len("case-") + 6


def select_commissioning_cases(task_id: str | None) -> Select[CaseRow]:
    """Build the query for the commissioning cases of a task, or of all tasks, ordered by name."""
    query = select(CaseRow).where(CaseRow.commissioning_time.is_not(None)).order_by(CaseRow.name)
    return query.filter_by(task_id=task_id) if task_id else query


def get_last_change_time(session: Session, task_id: str) -> datetime | None:
    """Return when the set last gained a contour, or None if too few patients have one to give a verdict."""
    patient_count, last_addition, last_annotation = session.execute(
        select(
            func.count(CaseRow.patient.distinct()),
            func.max(CaseRow.commissioning_time),
            func.max(Annotation.created),
        )
        .join(CaseRow.annotations)
        .where(CaseRow.task_id == task_id, CaseRow.commissioning_time.is_not(None), Annotation.in_use)
    ).one()
    return max(last_addition, last_annotation) if last_addition and patient_count >= MIN_PATIENTS else None


def is_in_effect(session: Session, task_id: str) -> bool:
    """Return whether the task's commissioning set replaces its hold-out patients in verdicts."""
    return get_last_change_time(session, task_id) is not None


def find_trained_models(session: Session, models: Sequence[ModelRow]) -> dict[tuple[str, str], list[str]]:
    """Map (task ID, patient) to those of `models` that the commissioning patient trained.

    An image that was deleted after training and imported again is recognised by the digest in its ID.
    """
    cases = session.execute(
        select_commissioning_cases(None).with_only_columns(CaseRow.id, CaseRow.task_id, CaseRow.patient)
    ).all()
    model_ids: dict[tuple[str, str], list[str]] = {}
    for model in models:
        image_prefixes = {case_id[:_IMAGE_PREFIX_LENGTH] for case_id in model.annotation_versions}
        for key in {
            (task_id, patient)
            for case_id, task_id, patient in cases
            if task_id == model.task_id and case_id[:_IMAGE_PREFIX_LENGTH] in image_prefixes
        }:
            model_ids.setdefault(key, []).append(model.id)
    return model_ids


def get_exclusion_reasons(
    session: Session, models: Sequence[ModelRow], releases: Sequence[Release]
) -> dict[CaseRow, str | None]:
    """Map each commissioning case of the releases' task to the reason why it cannot be scored, or to None.

    A case must have a contour and suit all `releases`, and its patient must have trained none of `models`.
    """
    trained_models = find_trained_models(session, models)

    def get_reason(case: CaseRow) -> str | None:
        if model_ids := trained_models.get((case.task_id, case.patient)):
            return f"The patient trained {' and '.join(model_ids)}."
        if not get_annotations_in_use(case):
            return "It has no contour."
        reasons = (get_case_exclusion_reason(case, release.manifest) for release in releases)
        return next(filter(None, reasons), None)

    return {
        case: get_reason(case) for case in session.scalars(select_commissioning_cases(releases[0].task_id))
    }


def build_comparison_pool(session: Session, release: Release, models: Sequence[ModelRow]) -> Pool | None:
    """Return the cases on which a model of `release` is compared, or None if the hold-out patients apply.

    `models` are the stored models that take part in the comparison.
    """
    if not is_in_effect(session, release.task_id):
        return None
    reasons = get_exclusion_reasons(session, models, [release])
    return Pool(
        [case for case, reason in reasons.items() if not reason],
        [RejectedCase(name=case.name, cause=reason) for case, reason in reasons.items() if reason],
    )
