"""Membership of a task's commissioning set, whose patients are excluded from training.

Every case of a member is marked, so that deleting one case does not release the patient's others.
"""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.service import audit
from shared.service.storage.tables import CaseRow, get_utc_now


def set_membership(session: Session, actor: str, case: CaseRow, is_member: bool) -> None:
    """Add the patient of `case` to the commissioning set of its task, or remove the patient from it."""
    action = "added to commissioning" if is_member else "removed from commissioning"
    for patient_case in _get_patient_cases(session, case):
        if patient_case.is_commissioning != is_member:
            patient_case.commissioning_time = get_utc_now() if is_member else None
            audit.record_entry(session, actor, action, patient_case.id)


def extend_membership(session: Session, actor: str, case: CaseRow, is_requested: bool) -> None:
    """Mark the cases of an imported case's patient, if `is_requested` or if one of them is marked."""
    if is_requested or any(other.is_commissioning for other in _get_patient_cases(session, case)):
        set_membership(session, actor, case, is_member=True)


def _get_patient_cases(session: Session, case: CaseRow) -> Sequence[CaseRow]:
    return session.scalars(select(CaseRow).filter_by(task_id=case.task_id, patient=case.patient)).all()
