"""Routes for the commissioning set and evaluations."""

from fastapi import Request, Response

from shared.core.base_models import Page
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName, create_api_router
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import FILE_RESPONSES, PathId, TaskFilterQuery
from target_site.quality import commissioning_cases, evaluations, report
from target_site.quality.schemas import (
    CommissioningCase,
    CommissioningCases,
    CommissioningChange,
    EvaluationDetail,
    EvaluationInfo,
)
from target_site.routes.parameters import Target

router = create_api_router("commissioning")


@router.get("/commissioning/cases", openapi_extra=VIEWER)
def list_commissioning_cases(site: Target, filters: TaskFilterQuery) -> Page[CommissioningCase]:
    """List the cases of the patients who never train."""
    return commissioning_cases.list_cases(site, filters)


@router.post("/commissioning/cases", openapi_extra=ADMIN)
def add_commissioning_patients(
    site: Target, actor: ActorName, request: CommissioningChange
) -> CommissioningCases:
    """Add the cases' patients to the commissioning set. A patient cannot score a model that it trained."""
    return CommissioningCases(cases=commissioning_cases.add_patients(site, actor, request.cases))


@router.post("/commissioning/removals", status_code=204, openapi_extra=ADMIN)
def remove_commissioning_patients(site: Target, actor: ActorName, request: CommissioningChange) -> None:
    """Remove the cases' patients from the commissioning set, so that later models may train on them."""
    commissioning_cases.remove_patients(site, actor, request.cases)


@router.get("/evaluations", openapi_extra=VIEWER)
def list_evaluations(site: Target, filters: TaskFilterQuery) -> Page[EvaluationInfo]:
    """List the results of evaluate jobs, newest first."""
    return evaluations.list_evaluations(site, filters)


@router.get("/evaluations/{evaluation_id}", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def get_evaluation(site: Target, evaluation_id: PathId) -> EvaluationDetail:
    """Return each model's mean metrics and paired differences, by label."""
    return evaluations.describe_evaluation(*evaluations.load_evaluation(site, evaluation_id))


@router.get(
    "/evaluations/{evaluation_id}/report",
    response_class=Response,
    responses=FILE_RESPONSES,
    openapi_extra=VIEWER,
)
def download_evaluation_report(
    request: Request, site: Target, actor: ActorName, evaluation_id: PathId
) -> Response:
    """Download the printable report as one HTML file."""
    return report.export_report(site, actor, evaluation_id, request.app.state.templates).to_response()


@router.get(
    "/evaluations/{evaluation_id}/scores",
    response_class=Response,
    responses=FILE_RESPONSES,
    openapi_extra=VIEWER,
)
def download_evaluation_scores(site: Target, actor: ActorName, evaluation_id: PathId) -> Response:
    """Download a CSV file with one row per case, model and label."""
    return report.export_scores(site, actor, evaluation_id).to_response()


@router.delete("/evaluations/{evaluation_id}", status_code=204, openapi_extra=ADMIN)
def delete_evaluation(site: Target, actor: ActorName, evaluation_id: PathId) -> None:
    """Delete an evaluation with its scores and overlays."""
    evaluations.delete_evaluation(site, actor, evaluation_id)
