"""The page for the trend of predictions against approved contours."""

from typing import Annotated

from fastapi import Query, Request, Response

from shared.service.api.authorisation import VIEWER
from shared.web.rendering import render_template
from shared.web.routing import create_page_router
from target_site.planning.trend import TrendFilter, compute_trend
from target_site.routes.parameters import Target

router = create_page_router()


@router.get("/trend", openapi_extra=VIEWER)
def show_trend(request: Request, site: Target, filters: Annotated[TrendFilter, Query()]) -> Response:
    return render_template(request, "trend.html", points=compute_trend(site, filters), filters=filters)
