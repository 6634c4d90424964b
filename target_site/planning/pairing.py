"""Find the case and the prediction that a returned structure set belongs to."""

from dataclasses import dataclass

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.imaging.model.contours import Contours
from shared.imaging.model.grid import apply_affine
from shared.imaging.planning.link import PlanningLink
from shared.service.cases.tasks import match_task
from shared.service.storage.tables import CaseRow
from target_site.planning.links import list_planning_links
from target_site.tables import Agreement, Prediction

_MAX_REGISTRATION_DIFFERENCE_MM = 1.0


@dataclass(frozen=True)
class CaseMatch:
    """A case that a structure set was drawn for."""

    case: CaseRow
    link: PlanningLink | None  # set if the structure set is on a CT that the case's contours were sent on


def find_matching_case(
    session: Session, contours: Contours, case_id: str | None, task: str | None
) -> CaseMatch | None:
    """Return the patient's predicted case that `contours` was drawn for, or None if there is none.

    `case_id`, `task` and the case ID in the file restrict the search. Raise `ConflictError` if several match.
    """
    query = select(CaseRow).where(
        CaseRow.patient == (contours.patient_id or ""),
        match_task(session, CaseRow.task_id, task),
        CaseRow.id.in_(select(Prediction.case_id)),
        *(CaseRow.id == expected_id for expected_id in (case_id, contours.case_id) if expected_id),
    )
    matches = []
    for case in session.scalars(query.order_by(CaseRow.id)).all():
        links = [link for link in list_planning_links(session, case.id) if _is_on_ct(contours, link)]
        if case.series_uid in contours.series_uids:
            matches.append(CaseMatch(case, None))
        elif len(links) == 1:
            matches.append(CaseMatch(case, links[0]))
        elif case.id == contours.case_id and _is_aligned(contours, case):
            matches.append(CaseMatch(case, None))
    if len(matches) > 1:
        raise ConflictError(
            f"The structure set could belong to {' or '.join(match.case.id for match in matches)}. "
            "Upload it as an annotation of the case that it was drawn for."
        )
    return matches[0] if matches else None


def _is_on_ct(contours: Contours, link: PlanningLink) -> bool:
    refers_to_ct = link.ct_series_uid in contours.series_uids or not contours.series_uids
    return refers_to_ct and contours.frame_of_reference == link.ct_frame_of_reference


def _is_aligned(contours: Contours, case: CaseRow) -> bool:
    """Return whether `contours` shares the case's frame of reference, or has a registration to it."""
    source, target = contours.frame_of_reference, case.frame_of_reference
    is_registered = any(item.compute_transform(source, target) is not None for item in contours.registrations)
    return source is not None and (source == target or is_registered)


def require_same_registration(contours: Contours, case: CaseRow, link: PlanningLink) -> None:
    """Raise `ConflictError` if a registration that came with `contours` contradicts `link`."""
    expected_corners = apply_affine(link.mr_to_ct, case.grid.corners)
    for registration in contours.registrations:
        matrix = registration.compute_transform(case.frame_of_reference, link.ct_frame_of_reference)
        if matrix is None or registration.is_automatic:
            continue
        distance = np.linalg.norm(apply_affine(matrix, case.grid.corners) - expected_corners, axis=1).max()
        if distance > _MAX_REGISTRATION_DIFFERENCE_MM:
            raise ConflictError(
                f"The registration that came with the structure set differs by {distance:.1f} mm from the "
                f"one that placed the contours of {case.id}. To use it, import the MR, the structure set and "
                "that registration together, with contours."
            )


def select_prediction(session: Session, case_id: str, model_id: str | None) -> Prediction:
    """Return the case's prediction that a structure set derives from. The case must have one.

    The order of preference is the model `model_id` that the file names, the prediction that an earlier
    structure set was paired with, and the newest by a model that was not trained on the case.
    """
    paired_ids = set(session.scalars(select(Agreement.prediction_id).filter_by(case_id=case_id)))
    return max(
        session.scalars(select(Prediction).filter_by(case_id=case_id)).all(),
        key=lambda row: (
            row.model_id == model_id,
            row.id in paired_ids,
            case_id not in row.model.annotation_versions,
            row.created,
        ),
    )
