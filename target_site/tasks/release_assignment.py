"""The task that a pulled release joins, and the source that a pull contacts."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.release.manifest import Manifest
from shared.service.cases.labels import find_label_index, get_site_labels
from shared.service.cases.tasks import resolve_task, resolve_task_id
from target_site.schemas import Pull
from target_site.site import TargetSite
from target_site.sources.connections import Source, get_source
from target_site.tables import Release


def validate_pull(site: TargetSite, request: Pull) -> None:
    """Require a connected source and an unambiguous task."""
    with site.db.read() as session:
        resolve_pull_source(site, session, request)


def resolve_pull_source(site: TargetSite, session: Session, request: Pull) -> Source:
    """Return the source to pull from. Raise `ConflictError` if the release's task would be ambiguous.

    The default is the source of `request.release`, else that of `request.task`, else the one connected last.
    """
    task_id = resolve_task_id(session, request.task) if request.task else None
    source_ids = select(Release.source_id).order_by(Release.created.desc())
    release_source_id = session.scalar(source_ids.filter_by(id=request.release))
    task_source_id = session.scalar(source_ids.filter_by(task_id=task_id))
    source = get_source(site, request.source or release_source_id or task_source_id)
    if not (task_id or release_source_id or (request.source and _find_source_task_id(session, source.id))):
        resolve_task(session, None)
    return source


def choose_release_task(session: Session, manifest: Manifest, source_id: str, task: str | None) -> str:
    """Return the ID of the task for a new release: `task`, else that of its source, else the only task.

    Without `task`, a new source's release must share a label with the task that it would join.
    """
    if task:
        return resolve_task_id(session, task)
    if task_id := _find_source_task_id(session, source_id):
        return task_id
    only_task = resolve_task(session, None)
    task_labels = get_site_labels(session, only_task.id)
    names = [name for label in manifest.labels for name in (label.name, *label.aliases)]
    if task_labels and all(find_label_index(name, task_labels) is None for name in names):
        raise ConflictError(
            f"{manifest.id} contours {', '.join(label.name for label in manifest.labels)}, but the task "
            f"'{only_task.name}' has the labels {', '.join(label.name for label in task_labels)}. "
            "Add a task for the release, and pull it with --task (task)."
        )
    return only_task.id


def _find_source_task_id(session: Session, source_id: str) -> str | None:
    """Return the task of the source's releases, or None unless they all belong to one task."""
    task_ids = session.scalars(select(Release.task_id).filter_by(source_id=source_id).distinct()).all()
    return task_ids[0] if len(task_ids) == 1 else None
