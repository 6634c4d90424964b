"""Listing, creation, renaming and deletion of tasks."""

import re

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.core.errors import ConflictError, InvalidInputError
from shared.core.identifiers import ID_PATTERN, generate_id
from shared.service import audit
from shared.service.cases.labels import get_site_labels
from shared.service.cases.tasks import get_tasks, resolve_task_id
from shared.service.jobs.lifecycle import UNFINISHED_STATES
from shared.service.storage.database import count_rows, fetch_page, get_row
from shared.service.storage.tables import Base, CaseRow, Job, SiteLabel, TaskRow
from target_site.registry.models import get_active_model
from target_site.site import TargetSite
from target_site.tables import get_latest_release
from target_site.tasks.schemas import TaskInfo

MAX_TASKS = 100


def list_tasks(site: TargetSite, paging: Paging) -> Page[TaskInfo]:
    """Return one page of the tasks, oldest first."""
    with site.db.read() as session:
        query = select(TaskRow).order_by(TaskRow.created, TaskRow.id)
        return fetch_page(session, query, paging, lambda task: _describe_task(session, task))


def create_task(site: TargetSite, actor: str, name: str) -> TaskInfo:
    """Add a task that has no labels, cases or releases yet."""
    with site.db.write() as session:
        if len(get_tasks(session)) >= MAX_TASKS:
            raise ConflictError(f"A site can have at most {MAX_TASKS} tasks.")
        task = TaskRow(id=generate_id("task"), name=name)
        _validate_name(session, task.id, name)
        _pin_unfinished_jobs(site, session)
        session.add(task)
        session.flush()
        audit.record_entry(session, actor, "created task", task.id, name)
        return _describe_task(session, task)


def rename_task(site: TargetSite, actor: str, task_id: str, name: str) -> TaskInfo:
    """Change a task's name. Its ID and its data are unchanged."""
    with site.db.write() as session:
        task = get_row(session, TaskRow, task_id)
        _validate_name(session, task_id, name)
        _pin_unfinished_jobs(site, session)
        task.name = name
        audit.record_entry(session, actor, "renamed task", task_id, name)
        return _describe_task(session, task)


def delete_task(site: TargetSite, actor: str, task_id: str) -> None:
    """Delete a task and its labels. Raise `ConflictError` if it is the only task, or is still in use."""
    with site.db.write() as session:
        task = get_row(session, TaskRow, task_id)
        if len(get_tasks(session)) == 1:
            raise ConflictError(f"'{task.name}' is the site's only task, so it cannot be deleted.")
        _pin_unfinished_jobs(site, session)
        for job in session.scalars(select(Job).where(Job.state.in_(UNFINISHED_STATES))):
            if job.request.get("task") == task_id:
                raise ConflictError(f"The {job.kind} job {job.id} uses '{task.name}'. Cancel it first.")
        session.execute(delete(SiteLabel).filter_by(task_id=task_id))
        for table in Base.metadata.tables.values():
            if "task_id" in table.c and count_rows(session, select(table).filter_by(task_id=task_id)):
                raise ConflictError(
                    f"The task '{task.name}' still has {table.name.replace('_', ' ')}. Delete them first."
                )
        session.delete(task)
        audit.record_entry(session, actor, "deleted task", task_id, task.name)


def _describe_task(session: Session, task: TaskRow) -> TaskInfo:
    release, active_model = get_latest_release(session, task.id), get_active_model(session, task.id)
    return TaskInfo(
        id=task.id,
        created=task.created,
        name=task.name,
        labels=[label.name for label in get_site_labels(session, task.id)],
        case_count=count_rows(session, select(CaseRow.id).filter_by(task_id=task.id)),
        release_id=release.id if release else None,
        active_model_id=active_model.id if active_model else None,
    )


def _validate_name(session: Session, task_id: str, name: str) -> None:
    if re.match(ID_PATTERN, name.casefold()):
        raise InvalidInputError(f"A task's name must not have the form of an ID, as '{name}' does.")
    for other in get_tasks(session):
        if other.id != task_id and other.name.casefold() == name.casefold():
            raise ConflictError(f"There is already a task named '{other.name}'.")


def _pin_unfinished_jobs(site: TargetSite, session: Session) -> None:
    """Store the task's ID in each unfinished job that refers to it by name, or as the site's only task.

    A queued or resumed job then keeps its task when the list of tasks changes.
    """
    has_one_task = len(get_tasks(session)) == 1
    for job in session.scalars(select(Job).where(Job.state.in_(UNFINISHED_STATES))).all():
        task = job.request.get("task")
        if "task" in site.job_classes[job.kind].model_fields and (task or has_one_task):
            job.request = job.request | {"task": resolve_task_id(session, task)}
