"""The filtered query for the list of cases."""

from sqlalchemy import Select, or_, select
from sqlalchemy.orm import Session

from shared.service.cases.tasks import resolve_task_id
from shared.service.schemas.cases import CaseFilter
from shared.service.storage.tables import Annotation, AuditEntry, CaseRow

IMPORT_ACTION = "imported case"


def select_cases(session: Session, filters: CaseFilter) -> Select[CaseRow]:
    """Return a query for the cases that match every filter, ordered by name."""
    query = select(CaseRow).order_by(CaseRow.name)
    if filters.task:
        query = query.where(CaseRow.task_id == resolve_task_id(session, filters.task))
    if filters.patient:
        query = query.where(CaseRow.patient == filters.patient)
    if filters.search:
        columns = CaseRow.name, CaseRow.patient, CaseRow.description, CaseRow.sequence
        query = query.where(or_(*(column.icontains(filters.search, autoescape=True) for column in columns)))
    if filters.annotated is not None:
        is_annotated = CaseRow.annotations.any(Annotation.in_use.is_(True))
        query = query.where(is_annotated if filters.annotated else ~is_annotated)
    if filters.job:
        imported_ids = select(AuditEntry.subject).filter_by(action=IMPORT_ACTION, detail=filters.job)
        query = query.where(CaseRow.id.in_(imported_ids))
    return query
