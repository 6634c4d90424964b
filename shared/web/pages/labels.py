"""The page for a site's labels and the structure names that map to them."""

from typing import Annotated, Any

from fastapi import Form, Request, Response
from pydantic import Json, TypeAdapter

from shared.core.base_models import Name
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName, AnySite
from shared.service.api.routes.parameters import TaskQuery
from shared.service.cases import label_edits, labels
from shared.service.schemas.cases import TaskReference
from shared.service.site import Site
from shared.web.rendering import redirect_to, redirect_to_task, render_template
from shared.web.routing import FormTask, create_page_router
from shared.web.task_selection import resolve_page_task

FormName = Annotated[Name, Form()]
_ALIAS_PAIRS = TypeAdapter[list[tuple[str, str] | None]](list[Json[tuple[Name, Name] | None]])
_TASK = TypeAdapter[str | None](TaskReference)

router = create_page_router()


@router.get("/labels", openapi_extra=VIEWER)
def show_labels(request: Request, site: AnySite, task: TaskQuery = None) -> Response:
    task_id = resolve_page_task(site, task)
    return render_template(
        request,
        "labels.html",
        task_id=task_id,
        labels=labels.list_labels(site, task_id),
        can_add_label=site.imports_define_labels,
    )


@router.post("/labels", openapi_extra=ADMIN)
def add_label(request: Request, site: AnySite, actor: ActorName, name: FormName) -> Response:
    label_edits.add_label(site, actor, name)
    return redirect_to(request, "/labels")


@router.post("/labels/aliases", openapi_extra=ADMIN)
def add_alias(
    request: Request, site: AnySite, actor: ActorName, label: FormName, alias: FormName, task: FormTask = None
) -> Response:
    label_edits.add_aliases(site, actor, [(label, alias)], task)
    return redirect_to_task(request, "/labels", task)


@router.post("/labels/alias-removals", openapi_extra=ADMIN)
def remove_alias(
    request: Request, site: AnySite, actor: ActorName, alias: FormName, task: FormTask = None
) -> Response:
    label_edits.remove_alias(site, actor, alias, task)
    return redirect_to_task(request, "/labels", task)


def apply_alias_fields(site: Site, actor: str, fields: dict[str, Any]) -> None:
    """Remove an import form's `alias` field from `fields`, and store the aliases that it maps."""
    if pairs := [pair for pair in _ALIAS_PAIRS.validate_python(fields.pop("alias", [])) if pair]:
        label_edits.add_aliases(site, actor, pairs, _TASK.validate_python(fields.get("task")))
