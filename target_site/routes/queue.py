"""Routes for the annotation queue."""

from typing import Annotated

from fastapi import Form, Query, Response, UploadFile
from pydantic import Field

from shared.core.base_models import Page, RequestModel, SliceIndex
from shared.service.api.authorisation import ANNOTATOR, VIEWER, ActorName, create_api_router, require_role
from shared.service.api.inline_reads import run_inline
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import (
    FILE_RESPONSES,
    FormatQuery,
    PagingQuery,
    PathId,
    TaskFilterQuery,
    TaskQuery,
)
from shared.service.schemas.cases import AnnotationInfo
from target_site.annotation import queue, submissions
from target_site.routes.parameters import Target
from target_site.schemas import (
    CandidateInfo,
    Embedding,
    ItemDetail,
    ItemInfo,
    QueueFilter,
    RoundInfo,
    Skip,
    SkipResult,
)

router = create_api_router("queue")


class ContourSubmissionForm(RequestModel):
    contour: UploadFile
    slices: list[SliceIndex] = Field(
        [], description="Indices of reviewed slices in addition to the requested ones"
    )


@router.get("/queue", openapi_extra=VIEWER)
@run_inline
def list_items(site: Target, filters: Annotated[QueueFilter, Query()]) -> Page[ItemInfo]:
    """List the queue items in queue order."""
    return queue.list_items(site, filters)


@router.post("/claims", openapi_extra=ANNOTATOR)
def claim_next(site: Target, actor: ActorName, task: TaskQuery = None) -> ItemDetail:
    """Claim the next waiting case that has no saved work by another user. Respond 404 if there is none."""
    return queue.claim_next_item(site, actor, task)


@router.get("/queue/{item_id}", openapi_extra=VIEWER)
def get_item(site: Target, item_id: PathId) -> ItemDetail:
    """Return a queue item with its labels and slice positions."""
    return queue.get_item(site, item_id)


@router.post("/queue/{item_id}/claim", openapi_extra=ANNOTATOR)
def claim_item(site: Target, actor: ActorName, item_id: PathId, take_over: bool = False) -> ItemDetail:
    """Claim the item, or renew the claim. A case with another user's saved work needs `take_over`."""
    return queue.claim_item(site, actor, item_id, take_over=take_over)


@router.post("/queue/{item_id}/release", openapi_extra=ANNOTATOR)
def release_item(site: Target, actor: ActorName, item_id: PathId) -> ItemDetail:
    """End the claim on the item."""
    return queue.release_item(site, actor, item_id)


@router.post("/queue/{item_id}/reopen", openapi_extra=ANNOTATOR)
def reopen_item(site: Target, actor: ActorName, item_id: PathId) -> ItemDetail:
    """Reopen and claim an item that is done or skipped."""
    return queue.claim_item(site, actor, item_id, reopen=True)


@router.get("/queue/{item_id}/draft", response_class=Response, responses=FILE_RESPONSES, openapi_extra=VIEWER)
def download_draft(
    site: Target, actor: ActorName, item_id: PathId, file_format: FormatQuery = "auto"
) -> Response:
    """Download the item's draft. The request blocks until the draft has been generated."""
    return queue.export_draft(site, actor, item_id, file_format).to_response()


@router.get("/queue/{item_id}/candidates", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def list_draft_candidates(site: Target, item_id: PathId, paging: PagingQuery) -> Page[CandidateInfo]:
    """List the components that post-processing removed from the item's draft, largest first."""
    return queue.list_draft_candidates(site, item_id, paging)


@router.post(
    "/queue/{item_id}/contour", status_code=201, openapi_extra=require_role("annotator", upload=True)
)
def submit_contour(
    site: Target,
    actor: ActorName,
    item_id: PathId,
    form: Annotated[ContourSubmissionForm, Form(media_type="multipart/form-data")],
) -> AnnotationInfo:
    """Submit a contour file as the annotation of the item's slices."""
    return submissions.submit_file(site, actor, item_id, form.contour, form.slices)


@router.post(
    "/queue/{item_id}/no-tumour", dependencies=[VOLUME_SLOT], status_code=201, openapi_extra=ANNOTATOR
)
def confirm_no_tumour(site: Target, actor: ActorName, item_id: PathId) -> AnnotationInfo:
    """Mark the requested slices as reviewed and empty. Other slices are unaffected."""
    return submissions.confirm_no_tumour(site, actor, item_id)


@router.post("/queue/{item_id}/skip", openapi_extra=ANNOTATOR)
def skip_item(site: Target, actor: ActorName, item_id: PathId, request: Skip) -> SkipResult:
    """Skip the item's case, and select replacement slices from other cases."""
    return submissions.skip_item(site, actor, item_id, request.reason)


@router.get("/rounds", openapi_extra=VIEWER)
def list_rounds(site: Target, filters: TaskFilterQuery) -> Page[RoundInfo]:
    """List the selection rounds, newest first."""
    return queue.list_rounds(site, filters, filters.task)


@router.get("/rounds/{round_id}/embedding", openapi_extra=VIEWER)
def get_embedding(site: Target, round_id: PathId) -> Embedding:
    """Return the 2D embedding of the round's pool slices."""
    return queue.get_embedding(site, round_id)
