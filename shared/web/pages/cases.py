"""Pages for listing, importing and deleting cases, and for their annotation versions."""

from typing import Annotated, Any

from fastapi import Form, Query, Request, Response

from shared.core.errors import InvalidInputError, SfadaError
from shared.service import audit
from shared.service.api.authorisation import (
    ADMIN,
    OPERATOR,
    VIEWER,
    ActorName,
    AnySite,
    authorise_request_body,
    has_role,
    require_role,
)
from shared.service.api.inline_reads import run_inline
from shared.service.api.routes.cases import CaseUpload
from shared.service.api.routes.parameters import PagingQuery, PathId
from shared.service.cases import annotations, case_groups, records
from shared.service.cases.label_edits import list_label_options
from shared.service.imports import uploads
from shared.service.schemas.cases import CaseFilter, ImportChoices
from shared.service.site import Site
from shared.web.pages.labels import apply_alias_fields
from shared.web.rendering import is_htmx_request, redirect_to, render_template
from shared.web.routing import FormFields, create_page_router

router = create_page_router()


@router.get("/cases", openapi_extra=VIEWER)
@run_inline
def show_cases(request: Request, site: AnySite, filters: Annotated[CaseFilter, Query()]) -> Response:
    return render_template(request, "cases.html", cases=records.list_cases(site, filters), filters=filters)


@router.post("/case-search", openapi_extra=VIEWER)
def search_cases(request: Request, site: AnySite, fields: FormFields) -> Response:
    """List the cases that match the posted filters. POST keeps patient IDs out of URLs and proxy logs."""
    filters = CaseFilter.model_validate(fields)
    return render_template(request, "cases.html", cases=records.list_cases(site, filters), filters=filters)


@router.get("/import", openapi_extra=OPERATOR)
def show_import_form(request: Request) -> Response:
    return render_template(request, "import.html")


@router.post("/import", openapi_extra=require_role("operator", upload=True))
def upload_cases(request: Request, site: AnySite, actor: ActorName, fields: FormFields) -> Response:
    """Import an upload. If a series or a structure name is ambiguous, add selection fields to the form."""
    if has_role(request.state.actor, "admin"):
        apply_alias_fields(site, actor, fields)
    form, choices = CaseUpload.model_validate(fields), ImportChoices()
    authorise_request_body(request, form)
    report, error_message = None, None
    try:
        report = uploads.import_upload(site, actor, form.image, form.label, form.name, form, choices)
    except SfadaError as error:
        if choices.is_empty or not is_htmx_request(request):
            raise
        error_message = str(error)
    if choices.is_empty or not is_htmx_request(request):
        return render_template(request, "imported.html", report=report)
    response = render_template(
        request,
        "upload_choices.html",
        report=report,
        error_message=error_message,
        choices=choices,
        label_options=list_label_options(site, form.task),
        options=dict(form),
    )
    target = "#upload-choices"
    response.headers.update({"HX-Retarget": target, "HX-Reselect": target, "HX-Reswap": "outerHTML"})
    return response


@router.get("/cases/{case_id}", openapi_extra=VIEWER)
def show_case(request: Request, site: AnySite, actor: ActorName, case_id: PathId) -> Response:
    return render_template(request, "case.html", **load_case_context(site, actor, case_id))


@router.post("/cases/{case_id}/confirm", openapi_extra=ADMIN)
def confirm_case(request: Request, site: AnySite, actor: ActorName, case_id: PathId) -> Response:
    records.confirm_cases(site, actor, [case_id])
    return redirect_to(request, f"/cases/{case_id}")


@router.get("/case-groups", openapi_extra=VIEWER)
def show_case_groups(request: Request, site: AnySite, paging: PagingQuery) -> Response:
    return render_template(
        request, "case_groups.html", groups=case_groups.list_case_groups(site, paging), paging=paging
    )


@router.post("/case-groups/{case_id}/confirm", openapi_extra=ADMIN)
def confirm_case_group(request: Request, site: AnySite, actor: ActorName, case_id: PathId) -> Response:
    case_groups.confirm_case_groups(site, actor, [case_id])
    return redirect_to(request, "/case-groups")


@router.post("/cases/{case_id}/delete", openapi_extra=ADMIN)
def delete_case(request: Request, site: AnySite, actor: ActorName, case_id: PathId) -> Response:
    """Delete one case, and list the models that were trained on it."""
    return render_template(
        request, "deleted.html", deleted=records.delete_case(site, actor, case_id), subject="case"
    )


@router.post("/cases/{case_id}/delete-patient", openapi_extra=ADMIN)
def delete_patient(
    request: Request, site: AnySite, actor: ActorName, case_id: PathId, patient: Annotated[str, Form()]
) -> Response:
    """Delete all cases of the patient of `case_id`. As confirmation, `patient` must be that patient's ID."""
    if patient.strip() != (expected_patient := records.get_case(site, case_id).patient):
        raise InvalidInputError("That is not this case's patient ID. Nothing was deleted.")
    return render_template(
        request, "deleted.html", deleted=records.delete_patient(site, actor, expected_patient)
    )


@router.post("/annotations/{annotation_id}", openapi_extra=ADMIN)
def set_in_use(
    request: Request, site: AnySite, actor: ActorName, annotation_id: PathId, in_use: Annotated[bool, Form()]
) -> Response:
    return redirect_to(
        request, f"/cases/{annotations.set_annotation_in_use(site, actor, annotation_id, in_use).case_id}"
    )


def load_case_context(site: Site, actor: str, case_id: str) -> dict[str, Any]:
    """Return the case page's template context, and record the access by `actor` in the audit log."""
    case = records.get_case(site, case_id)
    audit.record_access(site, actor, "opened case", case.id)
    return {"case": case, "versions": annotations.list_annotations(site, case_id)}
