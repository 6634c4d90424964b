"""Pages for models and predictions."""

from typing import Annotated

from fastapi import Form, Query, Request, Response

from shared.service.api.authorisation import ADMIN, VIEWER, ActorName
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import PathId, TaskFilterQuery
from shared.web.pages.cases import load_case_context
from shared.web.rendering import is_htmx_request, redirect_to_task, render_template
from shared.web.routing import FormTask, create_page_router
from shared.web.task_selection import load_task_names, resolve_page_task
from target_site.registry import models, overlays, predictions
from target_site.routes.parameters import Target
from target_site.schemas import PredictionFilter
from target_site.site import TargetSite

router = create_page_router()


@router.get("/models", openapi_extra=VIEWER)
def show_models(request: Request, site: Target, paging: TaskFilterQuery) -> Response:
    task_id = resolve_page_task(site, paging.task)
    with site.db.read() as session:
        active_model = models.get_active_model(session, task_id)
        rollback_model = models.get_rollback_model(session, task_id)
    return render_template(
        request,
        "models.html",
        task_id=task_id,
        models=models.list_models(site, paging, task_id),
        paging=paging,
        active_model=active_model,
        rollback_model=rollback_model,
    )


@router.get("/models/{model_id}", openapi_extra=VIEWER)
def show_model(request: Request, site: Target, model_id: PathId) -> Response:
    # Query the job before the predictions, so that a job finishing in between is not reported as failed.
    is_predicting = overlays.is_predicting(site)
    model = models.get_model(site, model_id)
    return render_template(
        request,
        "model.html",
        model=model,
        is_predicting=is_predicting,
        has_overlays=not overlays.list_missing_predictions(site, model),
        is_initial_load=not is_htmx_request(request),
    )


@router.post("/models/{model_id}/overlays", openapi_extra=ADMIN)
def start_overlay_predictions(request: Request, site: Target, actor: ActorName, model_id: PathId) -> Response:
    overlays.start_missing_predictions(site, actor, model_id)
    return show_model(request, site, model_id)


@router.get("/models/{model_id}/overlays/{case_id}", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def get_overlay_image(site: Target, actor: ActorName, model_id: PathId, case_id: PathId) -> Response:
    return Response(overlays.render_overlay(site, actor, model_id, case_id), media_type="image/png")


@router.post("/models/{model_id}/activate", openapi_extra=ADMIN)
def activate_model(
    request: Request,
    site: Target,
    actor: ActorName,
    model_id: PathId,
    override: Annotated[bool, Form()] = False,
) -> Response:
    return _redirect_to_models(request, site, models.activate_model(site, actor, model_id, override).task_id)


@router.post("/rollbacks", openapi_extra=ADMIN)
def roll_back_model(
    request: Request,
    site: Target,
    actor: ActorName,
    active_id: Annotated[str | None, Form()] = None,
    task: FormTask = None,
) -> Response:
    return _redirect_to_models(request, site, models.roll_back_model(site, actor, active_id, task).task_id)


@router.get("/predictions", openapi_extra=VIEWER)
def show_predictions(
    request: Request, site: Target, filters: Annotated[PredictionFilter, Query()]
) -> Response:
    prediction_page = predictions.list_predictions(site, filters)
    return render_template(
        request,
        "predictions.html",
        predictions=prediction_page,
        active_ids=_get_active_model_ids(site),
        paging=filters,
    )


@router.get("/cases/{case_id}", openapi_extra=VIEWER)
def show_case(request: Request, site: Target, actor: ActorName, case_id: PathId) -> Response:
    prediction_page = predictions.list_predictions(site, PredictionFilter(case=case_id))
    return render_template(
        request,
        "target_case.html",
        predictions=prediction_page.items,
        active_ids=_get_active_model_ids(site),
        **load_case_context(site, actor, case_id),
    )


def _get_active_model_ids(site: TargetSite) -> set[str]:
    with site.db.read() as session:
        return {model.id for model in models.get_active_models(session)}


def _redirect_to_models(request: Request, site: TargetSite, task_id: str) -> Response:
    return redirect_to_task(request, "/models", task_id if load_task_names(site) else None)
