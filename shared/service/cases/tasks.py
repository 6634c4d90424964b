"""Lookup of tasks. A task has its own labels and cases and, at a target, its own releases and models."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from shared.core.errors import ConflictError, NotFoundError
from shared.service.storage.tables import TaskRow


def get_tasks(session: Session) -> Sequence[TaskRow]:
    """Return every task, oldest first. A site always has at least one."""
    return session.scalars(select(TaskRow).order_by(TaskRow.created, TaskRow.id)).all()


def resolve_task(session: Session, task: str | None) -> TaskRow:
    """Return the task whose ID or case-insensitive name is `task`, or by default the site's only task."""
    rows = get_tasks(session)
    names = ", ".join(f"'{row.name}'" for row in rows)
    if task is None:
        if len(rows) > 1:
            raise ConflictError(f"This site has several tasks: {names}. Choose one with --task (task).")
        return rows[0]
    for row in rows:
        if task.casefold() in (row.id, row.name.casefold()):
            return row
    raise NotFoundError(f"There is no task '{task}' at this site. Its tasks are: {names}.")


def resolve_task_id(session: Session, task: str | None) -> str:
    """Return the ID of the task that `resolve_task` returns."""
    return resolve_task(session, task).id


def require_task(session: Session, subject_id: str, actual_task_id: str, expected_task: str | None) -> None:
    """Raise `ConflictError` if `expected_task` is given and the row `subject_id` belongs to another task."""
    if expected_task is None:
        return
    actual, expected = resolve_task(session, actual_task_id), resolve_task(session, expected_task)
    if actual is not expected:
        raise ConflictError(f"{subject_id} belongs to the task '{actual.name}', not to '{expected.name}'.")


def match_task(session: Session, column: InstrumentedAttribute[str], task: str | None) -> ColumnElement[bool]:
    """Return the SQL condition that the task ID in `column` is that of `task`. None matches every task."""
    return true() if task is None else column == resolve_task_id(session, task)
