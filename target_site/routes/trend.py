"""Routes for the agreement between predictions and approved contours."""

from typing import Annotated

from fastapi import Query

from shared.service.api.authorisation import VIEWER, create_api_router
from shared.service.api.routes.parameters import PathId
from target_site.planning import trend
from target_site.planning.trend import AgreementInfo, TrendFilter, TrendPoint
from target_site.routes.parameters import Target

router = create_api_router("models")


@router.get("/trend", openapi_extra=VIEWER)
def get_trend(site: Target, filters: Annotated[TrendFilter, Query()]) -> list[TrendPoint]:
    """List the agreement of predictions with approved contours, by month and scanner, newest first."""
    return trend.compute_trend(site, filters)


@router.get("/cases/{case_id}/agreements", openapi_extra=VIEWER)
def list_agreements(site: Target, case_id: PathId) -> list[AgreementInfo]:
    """List the scores of the case's prediction against each approved structure set, oldest first."""
    return trend.list_agreements(site, case_id)
