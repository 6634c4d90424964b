"""The page that lists and manages tasks."""

from fastapi import Request, Response

from shared.core.base_models import Paging
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName
from shared.service.api.routes.parameters import PathId
from shared.web.rendering import redirect_to, render_template
from shared.web.routing import FormFields, create_page_router
from target_site.routes.parameters import Target
from target_site.tasks import administration
from target_site.tasks.schemas import TaskName

router = create_page_router()


@router.get("/tasks", openapi_extra=VIEWER)
def show_tasks(request: Request, site: Target) -> Response:
    tasks = administration.list_tasks(site, Paging(limit=administration.MAX_TASKS))
    return render_template(request, "tasks.html", tasks=tasks.items)


@router.post("/tasks", openapi_extra=ADMIN)
def create_task(request: Request, site: Target, actor: ActorName, fields: FormFields) -> Response:
    task = administration.create_task(site, actor, TaskName.model_validate(fields).name)
    return redirect_to(request, f"/?task={task.id}")


@router.post("/tasks/{task_id}/rename", openapi_extra=ADMIN)
def rename_task(
    request: Request, site: Target, actor: ActorName, task_id: PathId, fields: FormFields
) -> Response:
    administration.rename_task(site, actor, task_id, TaskName.model_validate(fields).name)
    return redirect_to(request, "/tasks")


@router.post("/tasks/{task_id}/delete", openapi_extra=ADMIN)
def delete_task(request: Request, site: Target, actor: ActorName, task_id: PathId) -> Response:
    administration.delete_task(site, actor, task_id)
    return redirect_to(request, "/tasks")
