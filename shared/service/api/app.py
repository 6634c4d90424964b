"""The factory of a site's REST application."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from sqlalchemy import exc

from shared.net.problems import create_problem_response, register_problem_handlers
from shared.service.api.authorisation import VIEWER, create_api_router
from shared.service.api.memory_limits import MemoryLimitMiddleware
from shared.service.api.routes import access, accounts, cases, jobs, monitoring
from shared.service.site import Site
from shared.service.storage.database import DatabaseUnavailableError

RETRY_AFTER_SECONDS = 5

log = logging.getLogger(__name__)


def _handle_database_outage(_: Request, error: Exception) -> Response:
    log.error("The database does not answer: %s", getattr(error, "orig", error))
    detail = "The site's database does not answer. Try again shortly."
    return create_problem_response(
        HTTPStatus.SERVICE_UNAVAILABLE, detail, {"Retry-After": str(RETRY_AFTER_SECONDS)}
    )


def create_app(site: Site, routers: Sequence[APIRouter]) -> FastAPI:
    """Create an application with the shared REST routes and the site-specific `routers`."""
    # FastAPI's documentation pages load external scripts, and its schema route has no authorisation.
    app = FastAPI(title=f"sfada {site.kind} site", version=version("sfada"), openapi_url=None)
    app.state.site = site
    app.add_middleware(MemoryLimitMiddleware)
    register_problem_handlers(app)
    for error_type in DatabaseUnavailableError, exc.TimeoutError:
        app.add_exception_handler(error_type, _handle_database_outage)
    app.include_router(monitoring.router)

    schema_router = create_api_router("site")

    @schema_router.get("/openapi.json", openapi_extra=VIEWER)
    def get_openapi_schema() -> dict[str, Any]:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document

    app.include_router(jobs.create_detail_router(site.job_classes))
    for router in (schema_router, access.router, accounts.router, cases.router, jobs.router, *routers):
        app.include_router(router)
    return app
