"""The target site's pages for the overview, selection rounds and annotation effort."""

from fastapi import Request, Response, UploadFile

from shared.release.invitation import read_invitation
from shared.service.api.authorisation import ADMIN, OPERATOR, VIEWER, ActorName, has_role, require_role
from shared.service.api.routes.parameters import PathId, TaskFilterQuery, TaskQuery
from shared.web.pages.jobs import list_active_and_failed_jobs, start_job_from_form
from shared.web.rendering import redirect_to, redirect_to_task, render_template
from shared.web.routing import FormFields, FormTask, create_page_router
from shared.web.task_selection import resolve_page_task
from target_site.annotation import effort, queue
from target_site.overview import build_overview
from target_site.routes.parameters import Target
from target_site.sources import connections, releases

router = create_page_router()


@router.get("/", openapi_extra=VIEWER)
def show_overview(request: Request, site: Target, task: TaskQuery = None) -> Response:
    if not has_role(request.state.actor, "admin"):
        return redirect_to(request, "/routing" if has_role(request.state.actor, "operator") else "/worklist")
    return render_template(
        request,
        "overview.html",
        site=build_overview(site, resolve_page_task(site, task)),
        jobs=list_active_and_failed_jobs(site),
    )


@router.post("/source", openapi_extra=ADMIN)
def connect_source(
    request: Request, site: Target, actor: ActorName, invitation: UploadFile, task: FormTask = None
) -> Response:
    connections.connect_source(site, actor, read_invitation(invitation.file.read()))
    return redirect_to_task(request, "/", task)


@router.post("/releases", openapi_extra=require_role("admin", upload=True))
def upload_release(
    request: Request, site: Target, actor: ActorName, release: UploadFile, task: FormTask = None
) -> Response:
    return redirect_to(request, f"/jobs/{releases.receive_release_file(site, actor, release, task).id}")


@router.post("/jobs", openapi_extra=OPERATOR)
def start_job(request: Request, site: Target, actor: ActorName, fields: FormFields) -> Response:
    return start_job_from_form(request, site, actor, fields)


@router.get("/rounds", openapi_extra=VIEWER)
def show_rounds(request: Request, site: Target, paging: TaskFilterQuery) -> Response:
    return render_template(
        request, "rounds.html", rounds=queue.list_rounds(site, paging, paging.task), paging=paging
    )


@router.get("/rounds/{round_id}/map.png", openapi_extra=VIEWER)
def get_embedding_map(site: Target, round_id: PathId) -> Response:
    from shared.plotting import render_embedding_png  # imported lazily, because matplotlib slows startup

    view = queue.get_embedding(site, round_id)
    return Response(render_embedding_png(view.points, view.references, view.reasons), media_type="image/png")


@router.get("/effort", openapi_extra=VIEWER)
def show_effort(request: Request, site: Target) -> Response:
    return render_template(request, "effort.html", rows=effort.summarise_effort(site))
