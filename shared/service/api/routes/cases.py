"""Routes for cases, their annotations and the site's labels."""

from typing import Annotated

from fastapi import Body, Form, Query, Request, Response, UploadFile
from pydantic import Field

from shared.core.base_models import Name, Page, RequestModel, SliceIndex
from shared.release.manifest import LabelEntry
from shared.service.api.authorisation import (
    ADMIN,
    VIEWER,
    ActorName,
    AnySite,
    authorise_request_body,
    create_api_router,
    require_role,
)
from shared.service.api.inline_reads import run_inline
from shared.service.api.routes.parameters import (
    FILE_RESPONSES,
    FormatQuery,
    PagingQuery,
    PathId,
    SplitNodesQuery,
    TaskQuery,
)
from shared.service.cases import annotations, case_groups, downloads, labels, records
from shared.service.imports import uploads
from shared.service.schemas.cases import (
    AnnotationInfo,
    CaseFilter,
    CaseGroup,
    CaseIds,
    CaseInfo,
    DeletedPatient,
    ImportOptions,
    ImportReport,
    PatientName,
)

router = create_api_router("cases")


class CaseUpload(ImportOptions):
    image: UploadFile
    label: UploadFile | None = None
    name: Name | None = None


class ContourUpload(RequestModel):
    contour: UploadFile
    slices: list[SliceIndex] = Field([], description="Default: the whole case was reviewed")
    accept: bool = False


@router.post("/cases", status_code=201, openapi_extra=require_role("operator", upload=True))
def upload_cases(
    request: Request,
    site: AnySite,
    actor: ActorName,
    form: Annotated[CaseUpload, Form(media_type="multipart/form-data")],
) -> ImportReport:
    """Import `image`, which is one image file, or a zip of a DICOM export or of a data directory."""
    authorise_request_body(request, form)
    return uploads.import_upload(site, actor, form.image, form.label, form.name, form)


@router.get("/cases", openapi_extra=VIEWER)
@run_inline
def list_cases(site: AnySite, filters: Annotated[CaseFilter, Query()]) -> Page[CaseInfo]:
    return records.list_cases(site, filters)


@router.post("/case-confirmations", status_code=204, openapi_extra=ADMIN)
def confirm_cases(site: AnySite, actor: ActorName, request: CaseIds) -> None:
    """Allow models to use these cases although their acquisition differs from the model's."""
    confirm_selection = case_groups.confirm_case_groups if request.whole_group else records.confirm_cases
    confirm_selection(site, actor, request.cases)


@router.get("/case-groups", openapi_extra=VIEWER)
def list_case_groups(site: AnySite, paging: PagingQuery) -> Page[CaseGroup]:
    """List the groups of cases that are excluded for an acquisition mismatch, largest first."""
    return case_groups.list_case_groups(site, paging)


@router.get("/cases/{case_id}", openapi_extra=VIEWER)
def get_case(site: AnySite, case_id: PathId) -> CaseInfo:
    return records.get_case(site, case_id)


@router.get("/cases/{case_id}/image", response_class=Response, responses=FILE_RESPONSES, openapi_extra=VIEWER)
def download_image(
    site: AnySite, actor: ActorName, case_id: PathId, compress: bool = True, channel_index: int = 0
) -> Response:
    return downloads.export_image(site, actor, case_id, compress, channel_index).to_response()


@router.get("/cases/{case_id}/annotations", openapi_extra=VIEWER)
def list_annotations(site: AnySite, case_id: PathId) -> list[AnnotationInfo]:
    return annotations.list_annotations(site, case_id)


@router.post(
    "/cases/{case_id}/annotations", status_code=201, openapi_extra=require_role("annotator", upload=True)
)
def add_annotation(
    site: AnySite,
    actor: ActorName,
    case_id: PathId,
    form: Annotated[ContourUpload, Form(media_type="multipart/form-data")],
) -> AnnotationInfo:
    """Add an annotation version for `slices`, or for the whole case. Unedited model output needs `accept`."""
    return uploads.import_annotation(site, actor, case_id, form.contour, form.slices, form.accept)


@router.get(
    "/annotations/{annotation_id}/contour",
    response_class=Response,
    responses=FILE_RESPONSES,
    openapi_extra=VIEWER,
)
def download_annotation(
    site: AnySite,
    actor: ActorName,
    annotation_id: PathId,
    file_format: FormatQuery = "auto",
    split_nodes: SplitNodesQuery = False,
) -> Response:
    """Download the case's merged annotations up to and including this version."""
    return downloads.export_annotation(site, actor, annotation_id, file_format, split_nodes).to_response()


@router.patch("/annotations/{annotation_id}", openapi_extra=ADMIN)
def set_annotation_in_use(
    site: AnySite, actor: ActorName, annotation_id: PathId, in_use: Annotated[bool, Body(embed=True)]
) -> AnnotationInfo:
    """Include or exclude an annotation version from the case's merged annotations."""
    return annotations.set_annotation_in_use(site, actor, annotation_id, in_use)


@router.delete("/cases/{case_id}", openapi_extra=ADMIN)
def delete_case(site: AnySite, actor: ActorName, case_id: PathId) -> DeletedPatient:
    """Delete one case with its annotations, predictions and caches. The patient's other cases remain."""
    return records.delete_case(site, actor, case_id)


@router.post("/patient-deletions", openapi_extra=ADMIN)
def delete_patient(site: AnySite, actor: ActorName, request: PatientName) -> DeletedPatient:
    """Delete a patient's images, annotations and caches. The ID is in the body, to keep it out of URLs."""
    return records.delete_patient(site, actor, request.patient)


@router.get("/labels", openapi_extra=VIEWER)
def list_labels(site: AnySite, task: TaskQuery = None) -> list[LabelEntry]:
    return labels.list_labels(site, task)


@router.put("/labels", openapi_extra=ADMIN)
def set_labels(
    site: AnySite,
    actor: ActorName,
    entries: Annotated[list[LabelEntry], Body(max_length=255)],
    task: TaskQuery = None,
) -> list[LabelEntry]:
    """Replace the task's labels. Where structures overlap, the later label takes precedence."""
    return labels.set_labels(site, actor, entries, task)
