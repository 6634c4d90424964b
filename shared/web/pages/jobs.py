"""Pages for job status and cancellation. Each site defines its own route for starting jobs."""

import re
from datetime import timedelta
from typing import Any

from fastapi import Request, Response
from pydantic import TypeAdapter
from sqlalchemy import func, select

from shared.core.errors import InvalidInputError
from shared.service.api.authorisation import (
    ADMIN,
    VIEWER,
    ActorName,
    AnySite,
    authorise_request_body,
    has_role,
)
from shared.service.api.inline_reads import run_inline
from shared.service.api.routes.parameters import PagingQuery, PathId
from shared.service.cases import records
from shared.service.cases.label_edits import list_label_options
from shared.service.jobs import lifecycle
from shared.service.schemas.cases import CaseFilter, ImportChoices
from shared.service.schemas.job_kinds import build_request_union
from shared.service.schemas.jobs import JobInfo
from shared.service.site import Site
from shared.service.storage.tables import Job, get_utc_now
from shared.web.pages.labels import apply_alias_fields
from shared.web.rendering import redirect_to, render_template
from shared.web.routing import create_page_router
from shared.web.task_selection import resolve_page_task

FAILURE_DISPLAY_PERIOD = timedelta(days=7)

router = create_page_router()


@router.get("/jobs", openapi_extra=VIEWER)
def show_jobs(request: Request, site: AnySite, paging: PagingQuery) -> Response:
    return render_template(request, "jobs.html", jobs=lifecycle.list_jobs(site, paging), paging=paging)


@router.get("/jobs/{job_id}", openapi_extra=VIEWER)
@run_inline
def show_job(request: Request, site: AnySite, job_id: PathId) -> Response:
    job = lifecycle.get_job(site, job_id)
    if not (job.is_finished and job.kind in ("import", "pacs-import")):
        return render_template(request, "job.html", job=job)
    return render_template(
        request,
        "job.html",
        job=job,
        imported_cases=records.list_cases(site, CaseFilter(job=job.id)),
        choices=ImportChoices.model_validate((job.result or {}).get("choices", {})),
        label_options=list_label_options(site, resolve_page_task(site, job.request.get("task"))),
    )


@router.post("/jobs/{job_id}/cancel", openapi_extra=ADMIN)
def cancel_job(request: Request, site: AnySite, actor: ActorName, job_id: PathId) -> Response:
    return redirect_to(request, f"/jobs/{lifecycle.cancel_job(site, actor, job_id).id}")


def start_job_from_form(
    request: Request,
    site: Site,
    actor: str,
    fields: dict[str, Any],
) -> Response:
    """Validate the form `fields` as a job request, start the job, and redirect to its page."""
    if has_role(request.state.actor, "admin"):
        apply_alias_fields(site, actor, fields)
    if "study_date" in fields:  # the pages display ISO dates, so the form accepts them too
        fields["study_date"] = re.sub(r"\b(\d{4})-(\d\d)-(\d\d)\b|\s", r"\1\2\3", str(fields["study_date"]))
    if fields.get("kind") == "pacs-import":
        if "series" not in fields:
            raise InvalidInputError("Select at least one series to import.")
        selected_uids = (str(value).partition("/") for value in fields.get("series", []))
        fields["series"] = [{"study_uid": study, "series_uid": series} for study, _, series in selected_uids]
    job_request = TypeAdapter(build_request_union(site.job_classes)).validate_python(fields)
    authorise_request_body(request, job_request, job_request.role)
    job = lifecycle.start_job(site, actor, job_request, reuse_unfinished=True)
    return redirect_to(request, f"/jobs/{job.id}")


def list_active_and_failed_jobs(site: Site) -> list[JobInfo]:
    """Return the queued and running jobs, and each recent failure that is the latest job of its kind."""
    latest_times = select(func.max(Job.created)).group_by(Job.kind).correlate(None)
    is_recent_failure = (Job.state == "failed") & (Job.finished > get_utc_now() - FAILURE_DISPLAY_PERIOD)
    query = select(Job).where(
        Job.state.in_(lifecycle.UNFINISHED_STATES) | (is_recent_failure & Job.created.in_(latest_times))
    )
    with site.db.read() as session:
        return [JobInfo.model_validate(job) for job in session.scalars(query.order_by(Job.created.desc()))]
