"""Pages for the commissioning set and evaluation reports."""

from typing import Annotated

from fastapi import Form, Request, Response

from shared.service.api.authorisation import ADMIN, VIEWER, ActorName
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import PathId, TaskFilterQuery
from shared.service.cases.records import get_case
from shared.service.schemas.cases import TaskFilter
from shared.web.rendering import redirect_to, render_template
from shared.web.routing import create_page_router
from shared.web.task_selection import resolve_page_task
from target_site.quality import commissioning_cases, evaluations, report
from target_site.registry import models
from target_site.routes.parameters import Target

router = create_page_router()


@router.get("/commissioning", openapi_extra=VIEWER)
def show_commissioning(request: Request, site: Target, filters: TaskFilterQuery) -> Response:
    task_id = resolve_page_task(site, filters.task)
    first_page = TaskFilter(task=task_id)
    return render_template(
        request,
        "commissioning.html",
        cases=commissioning_cases.list_cases(site, filters.model_copy(update={"task": task_id})),
        task_id=task_id,
        paging=filters,
        evaluations=evaluations.list_evaluations(site, first_page).items,
        models=models.list_models(site, first_page, task_id).items,
    )


@router.post("/cases/{case_id}/commissioning", openapi_extra=ADMIN)
def set_commissioning_membership(
    request: Request, site: Target, actor: ActorName, case_id: PathId, is_member: Annotated[bool, Form()]
) -> Response:
    change = commissioning_cases.add_patients if is_member else commissioning_cases.remove_patients
    change(site, actor, [case_id])
    return redirect_to(request, f"/commissioning?task={get_case(site, case_id).task_id}")


@router.get("/commissioning/{evaluation_id}", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def show_evaluation(request: Request, site: Target, actor: ActorName, evaluation_id: PathId) -> Response:
    return render_template(
        request, "evaluation.html", **report.load_report_context(site, actor, evaluation_id)
    )


@router.post("/commissioning/{evaluation_id}/delete", openapi_extra=ADMIN)
def delete_evaluation(request: Request, site: Target, actor: ActorName, evaluation_id: PathId) -> Response:
    evaluations.delete_evaluation(site, actor, evaluation_id)
    return redirect_to(request, "/commissioning")
