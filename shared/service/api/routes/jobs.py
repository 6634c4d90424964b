"""Routes to list, poll and cancel jobs. Each site defines its own route to start a job."""

import time
from typing import Annotated

from fastapi import APIRouter, Query

from shared.core.base_models import Page
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName, AnySite, create_api_router
from shared.service.api.inline_reads import run_read_query
from shared.service.api.routes.parameters import PagingQuery, PathId
from shared.service.jobs import lifecycle, notifications
from shared.service.schemas.job_kinds import JobClasses, build_job_union
from shared.service.schemas.jobs import JobDetail, JobInfo

router = create_api_router("jobs")


@router.get("/jobs", openapi_extra=VIEWER)
def list_jobs(site: AnySite, paging: PagingQuery) -> Page[JobInfo]:
    return lifecycle.list_jobs(site, paging)


def create_detail_router(job_classes: JobClasses) -> APIRouter:
    """Create the router of `get_job`, whose schema has the result of each kind in `job_classes`."""
    detail_router = create_api_router("jobs")
    # Responses are not validated against the schema, because an earlier version may have stored the result.
    detail_router.add_api_route(
        "/jobs/{job_id}",
        get_job,
        response_model=None,
        responses={200: {"model": build_job_union(job_classes)}},
        openapi_extra=VIEWER,
    )
    return detail_router


async def get_job(site: AnySite, job_id: PathId, wait: Annotated[float, Query(ge=0, le=5)] = 0) -> JobDetail:
    """Return a job. With `wait`, block until the job finishes, for at most that many seconds."""
    notification_path, deadline = site.data / notifications.JOB_FINISHED_FILE, time.monotonic() + wait
    while True:
        notification_time = notifications.get_notification_time(notification_path)
        job = await run_read_query(site, lambda: lifecycle.get_job(site, job_id))
        if job.is_finished or time.monotonic() >= deadline:
            return job
        await notifications.wait_for_notification(notification_path, notification_time, deadline)


@router.post("/jobs/{job_id}/cancel", openapi_extra=ADMIN)
def cancel_job(site: AnySite, actor: ActorName, job_id: PathId) -> JobDetail:
    return lifecycle.cancel_job(site, actor, job_id)
