"""The cases and slices that are eligible for selection and training, and the hold-out patients."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, SfadaError
from shared.learning.config.cases import Mask
from shared.learning.config.input_grid import compute_input_grid
from shared.release.manifest import Manifest
from shared.service.cases import annotations
from shared.service.cases.labels import find_label_index
from shared.service.cases.records import get_exclusion_reason, get_task_cases
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.tables import CaseRow
from target_site.sources.releases import get_release_labels
from target_site.tables import HoldoutCase, ModelRow, QueueItem, Release


@dataclass(frozen=True)
class Pool:
    """The eligible cases, and the excluded cases with their reasons."""

    cases: list[CaseRow]
    left_out: list[RejectedCase]


def build_pool(session: Session, release: Release) -> Pool:
    """Partition the cases of `release`'s task by eligibility. Raise `ConflictError` if none is eligible.

    The commissioning set, and routed cases without an annotation, are in neither part.
    """
    skipped_case_ids = _get_skipped_case_ids(session)
    cases, excluded_cases = [], []
    for case in get_task_cases(session, release.task_id):
        if case.is_commissioning or (case.is_routed and not annotations.get_annotations_in_use(case)):
            continue
        if reason := get_case_exclusion_reason(case, release.manifest):
            excluded_cases.append(RejectedCase(name=case.name, cause=reason))
        elif case.id in skipped_case_ids and not annotations.get_annotations_in_use(case):
            excluded_cases.append(RejectedCase(name=case.name, cause="An annotator skipped it."))
        else:
            cases.append(case)
    if not cases:
        detail = (
            f"all {len(excluded_cases)} are excluded. {excluded_cases[0].cause}"
            if excluded_cases
            else "import some first. Commissioning patients never train, and a routed case needs an "
            "annotation or a rule with add_to_pool."
        )
        raise ConflictError(f"The site has no case to use: {detail}")
    return Pool(cases, excluded_cases)


def get_case_exclusion_reason(case: CaseRow, manifest: Manifest) -> str | None:
    """Return why the case's grid or acquisition is incompatible with `manifest`, or None."""
    try:
        compute_input_grid(case.grid.stack_shape, case.grid.stack_spacing, manifest.plan)
    except SfadaError as error:
        return str(error)
    return get_exclusion_reason(case, manifest.acquisition)


def get_available_slices(session: Session, cases: list[CaseRow]) -> dict[str, Mask]:
    """Return, by case ID, a (slice,) mask of the slices that are neither reviewed nor queued.

    The mask of a skipped case is all false, because the reason for a skip applies to the whole case.
    """
    skipped_case_ids = _get_skipped_case_ids(session)
    queued_slices = defaultdict[str, list[int]](list)
    for case_id, requested_slices in session.execute(
        select(QueueItem.case_id, QueueItem.wanted).filter_by(state="open")
    ):
        queued_slices[case_id] += [index for slices in requested_slices.values() for index in slices]
    available = {}
    for case in cases:
        available[case.id] = is_available = np.full(case.grid.slice_count, case.id not in skipped_case_ids)
        is_available[[*annotations.get_reviewed_slices(case), *queued_slices[case.id]]] = False
    return available


def require_available_slices(available: dict[str, Mask]) -> int:
    """Return the number of available slices. Raise `ConflictError` if it is zero."""
    slice_count = sum(int(is_available.sum()) for is_available in available.values())
    if not slice_count:
        raise ConflictError("Every slice is already reviewed, queued or skipped. Import more cases.")
    return slice_count


def require_contours(session: Session, release: Release, cases: list[CaseRow]) -> None:
    """Raise `ConflictError` unless an annotation of `cases` contains one of the release's labels."""
    labels = get_release_labels(session, release)
    contoured_names = {
        name
        for case in cases
        for annotation in annotations.get_annotations_in_use(case)
        for name in annotation.drawn
    }
    if all(find_label_index(name, labels) is None for name in contoured_names):
        names = ", ".join(label.name for label in labels)
        raise ConflictError(f"No training annotation contains {names} yet. Annotate more of the queue first.")


def get_holdout_patients(session: Session, task_id: str) -> set[str]:
    """Return the patients who are permanently excluded from the task's training."""
    query = select(CaseRow.patient).join(HoldoutCase, HoldoutCase.case_id == CaseRow.id)
    return set(session.scalars(query.where(CaseRow.task_id == task_id)))


def require_disjoint_holdout(session: Session, task_id: str, training_rows: list[CaseRow]) -> None:
    """Raise `ConflictError` if a patient of `training_rows` has since been excluded from training."""
    query = select(CaseRow.id).where(CaseRow.commissioning_time.is_not(None))
    if set(session.scalars(query)) & {case.id for case in training_rows}:
        raise ConflictError(
            "Patients that this job trained on have since joined the commissioning set. Start it again."
        )
    if get_holdout_patients(session, task_id) & {case.patient for case in training_rows}:
        raise ConflictError(
            "An adapt job has since held out patients that this job trained on. Start it again."
        )


def get_training_patients(session: Session, task_id: str, model_id: str | None = None) -> set[str]:
    """Return the patients whose images or annotations trained the model `model_id`.

    Without `model_id`, return the patients whose annotations trained any model of the task.
    """
    query = select(ModelRow.annotation_versions)
    version_maps = session.scalars(query.filter_by(id=model_id) if model_id else query)
    trained_case_ids = {
        case_id
        for version_map in version_maps
        for case_id, versions in version_map.items()
        if versions or model_id
    }
    return {
        patient
        for case_id, patient in session.execute(
            select(CaseRow.id, CaseRow.patient).filter_by(task_id=task_id)
        )
        if case_id in trained_case_ids
    }


def _get_skipped_case_ids(session: Session) -> set[str]:
    return set(session.scalars(select(QueueItem.case_id).filter_by(state="skipped")))
