"""The tasks that pages list, and the task that a page shows."""

from shared.service.cases.tasks import get_tasks, resolve_task_id
from shared.service.site import Site


def load_task_names(site: Site) -> dict[str, str]:
    """Return the tasks' names by ID, or `{}` at a site with one task, whose pages do not mention tasks."""
    with site.db.read() as session:
        tasks = get_tasks(session)
    return {task.id: task.name for task in tasks} if len(tasks) > 1 else {}


def resolve_page_task(site: Site, task: str | None) -> str:
    """Return the ID of `task`, or by default of the oldest task. The page's tabs show which one it is."""
    with site.db.read() as session:
        return resolve_task_id(session, task) if task else get_tasks(session)[0].id
