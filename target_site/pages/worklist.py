"""The clinician's worklist."""

from typing import Annotated

from fastapi import Form, Query, Request, Response

from shared.core.errors import NotFoundError
from shared.service.api.authorisation import ANNOTATOR, VIEWER, ActorName
from shared.service.api.inline_reads import run_inline
from shared.service.api.routes.parameters import PathId
from shared.service.editor import autosave
from shared.web.rendering import redirect_to, redirect_to_task, render_template
from shared.web.routing import FormFields, FormTask, create_page_router
from shared.web.task_selection import load_task_names
from target_site.annotation import queue, submissions
from target_site.routes.parameters import Target
from target_site.schemas import QueueFilter, Skip

router = create_page_router()


@router.get("/worklist", openapi_extra=VIEWER)
@run_inline
def show_worklist(
    request: Request, site: Target, actor: ActorName, filters: Annotated[QueueFilter, Query()]
) -> Response:
    items, backlog = queue.list_items(site, filters), queue.get_backlog(site, filters.task)
    with site.db.read() as session:
        edited_item_ids = autosave.find_edited_view_ids(session, actor)
        started_by = autosave.find_other_authors(session, actor, [item.case_id for item in items.items])
    return render_template(
        request,
        "worklist.html",
        items=items,
        paging=filters,
        backlog=backlog,
        edited_item_ids=edited_item_ids,
        started_by=started_by,
    )


@router.post("/worklist/next", openapi_extra=ANNOTATOR)
def open_next_item(request: Request, site: Target, actor: ActorName, task: FormTask = None) -> Response:
    """Claim the actor's next item and redirect to its editor, or to the worklist if there is none."""
    try:
        return redirect_to(request, f"/editor/{queue.resume_or_claim_next_item(site, actor, task).id}")
    except queue.TakeoverRequiredError as error:
        return redirect_to(request, f"/editor/{error.item_id}")  # opens read-only, with a takeover button
    except NotFoundError:
        return redirect_to_task(request, "/worklist", task)


@router.post("/worklist/{item_id}/open", openapi_extra=ANNOTATOR)
def open_item(
    request: Request,
    site: Target,
    actor: ActorName,
    item_id: PathId,
    reopen: Annotated[bool, Form()] = False,
    take_over: Annotated[bool, Form()] = False,
) -> Response:
    return redirect_to(request, f"/editor/{queue.claim_item(site, actor, item_id, reopen, take_over).id}")


@router.post("/worklist/{item_id}/release", openapi_extra=ANNOTATOR)
def release_item(request: Request, site: Target, actor: ActorName, item_id: PathId) -> Response:
    queue.release_item(site, actor, item_id)
    return redirect_to(request, "/worklist")


@router.post("/worklist/{item_id}/skip", openapi_extra=ANNOTATOR)
def skip_item(
    request: Request, site: Target, actor: ActorName, item_id: PathId, fields: FormFields
) -> Response:
    submissions.skip_item(site, actor, item_id, Skip.model_validate(fields).reason)
    task_id = queue.get_item(site, item_id).task_id if load_task_names(site) else None
    return open_next_item(request, site, actor, task_id)
