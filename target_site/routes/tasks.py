"""Routes for tasks."""

from shared.core.base_models import Page
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName, create_api_router
from shared.service.api.routes.parameters import PagingQuery, PathId
from target_site.routes.parameters import Target
from target_site.tasks import administration
from target_site.tasks.schemas import TaskInfo, TaskName

router = create_api_router("tasks")


@router.get("/tasks", openapi_extra=VIEWER)
def list_tasks(site: Target, paging: PagingQuery) -> Page[TaskInfo]:
    """List the tasks, oldest first."""
    return administration.list_tasks(site, paging)


@router.post("/tasks", status_code=201, openapi_extra=ADMIN)
def create_task(site: Target, actor: ActorName, request: TaskName) -> TaskInfo:
    """Add a task, which has its own labels, cases, queue, hold-out set and active model."""
    return administration.create_task(site, actor, request.name)


@router.patch("/tasks/{task_id}", openapi_extra=ADMIN)
def rename_task(site: Target, actor: ActorName, task_id: PathId, request: TaskName) -> TaskInfo:
    """Change a task's name."""
    return administration.rename_task(site, actor, task_id, request.name)


@router.delete("/tasks/{task_id}", status_code=204, openapi_extra=ADMIN)
def delete_task(site: Target, actor: ActorName, task_id: PathId) -> None:
    """Delete a task that has no cases and no releases."""
    administration.delete_task(site, actor, task_id)
