"""Routes for jobs, models and predictions."""

from typing import Annotated

from fastapi import Query, Request, Response

from shared.core.base_models import Page
from shared.service.api.authorisation import (
    ADMIN,
    OPERATOR,
    VIEWER,
    ActorName,
    authorise_request_body,
    create_api_router,
)
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import (
    FILE_RESPONSES,
    FormatQuery,
    IdempotencyKey,
    PagingQuery,
    PathId,
    SplitNodesQuery,
    TaskFilterQuery,
    TaskQuery,
)
from shared.service.jobs import lifecycle
from shared.service.schemas.jobs import JobDetail
from target_site.registry import candidates, models, predictions
from target_site.routes.parameters import Target
from target_site.schemas import (
    Activate,
    CandidateInfo,
    ModelDetail,
    ModelInfo,
    PredictionFilter,
    PredictionInfo,
    TargetJob,
)

router = create_api_router("models")


@router.post("/jobs", status_code=202, openapi_extra=OPERATOR)
def start_job(
    http_request: Request,
    site: Target,
    actor: ActorName,
    request: TargetJob,
    idempotency_key: IdempotencyKey = None,
) -> JobDetail:
    """Validate a job request and queue the job. An operator may only import, predict and send."""
    authorise_request_body(http_request, request, request.role)
    return lifecycle.start_job(site, actor, request, idempotency_key)


@router.get("/models", openapi_extra=VIEWER)
def list_models(site: Target, filters: TaskFilterQuery) -> Page[ModelInfo]:
    """List the models with their verdicts, newest first."""
    return models.list_models(site, filters, filters.task)


@router.get("/models/{model_id}", openapi_extra=VIEWER)
def get_model(site: Target, model_id: PathId) -> ModelDetail:
    """Return a model with the annotation versions that it was trained on."""
    return models.get_model(site, model_id)


@router.post("/models/{model_id}/activate", openapi_extra=ADMIN)
def activate_model(
    site: Target, actor: ActorName, model_id: PathId, request: Activate | None = None
) -> ModelInfo:
    """Make the model active. A model with an objection needs `override`."""
    return models.activate_model(site, actor, model_id, override=request is not None and request.override)


@router.post("/rollbacks", openapi_extra=ADMIN)
def roll_back(site: Target, actor: ActorName, task: TaskQuery = None) -> ModelInfo:
    """Activate the previously active model or, if there is none, the active model's source model."""
    return models.roll_back_model(site, actor, task=task)


@router.get("/predictions", openapi_extra=VIEWER)
def list_predictions(site: Target, filters: Annotated[PredictionFilter, Query()]) -> Page[PredictionInfo]:
    """List the predictions, newest first."""
    return predictions.list_predictions(site, filters)


@router.get(
    "/predictions/{prediction_id}/contour",
    response_class=Response,
    responses=FILE_RESPONSES,
    openapi_extra=VIEWER,
)
def download_prediction(
    site: Target,
    actor: ActorName,
    prediction_id: PathId,
    file_format: FormatQuery = "auto",
    split_nodes: SplitNodesQuery = False,
) -> Response:
    """Download a prediction as a contour file."""
    return predictions.export_prediction(site, actor, prediction_id, file_format, split_nodes).to_response()


@router.get("/predictions/{prediction_id}/candidates", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def list_prediction_candidates(
    site: Target, prediction_id: PathId, paging: PagingQuery
) -> Page[CandidateInfo]:
    """List the components that post-processing removed from the prediction, largest first."""
    return candidates.list_prediction_candidates(site, prediction_id, paging)
