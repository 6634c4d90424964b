"""The editor page, and the routes that its scripts call.

A site that includes them sets `app.state.create_editor(site, actor, view_id)`.
"""

from typing import Annotated, Any

from fastapi import Body, Depends, Request, Response, UploadFile

from shared.service.api.authorisation import ANNOTATOR, VIEWER, ActorName, AnySite, has_role, require_role
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.api.routes.parameters import FormatQuery, PathId
from shared.service.editor.autosave import EditorState, SubmissionResult
from shared.service.editor.editing import CaseEditor, SaveResult
from shared.service.editor.upload_preview import UploadPreview
from shared.web.pages.viewer import build_viewer_context
from shared.web.rendering import render_template
from shared.web.routing import create_data_router, create_page_router

router, data_router = create_page_router(), create_data_router()


def _create_editor(request: Request, site: AnySite, actor: ActorName, view_id: PathId) -> CaseEditor:
    editor: CaseEditor = request.app.state.create_editor(site, actor, view_id)
    return editor


Editor = Annotated[CaseEditor, Depends(_create_editor)]


def render_editor(
    request: Request, editor: CaseEditor, template: str | None = None, **context: Any
) -> Response:
    """Render the editor, or the viewer if the actor cannot edit. `template` must extend `base_template`."""
    load_result = editor.load_state()
    editable = load_result.editable and has_role(request.state.actor, "annotator")
    base_template = "editor.html" if editable else "viewer.html"
    context |= build_viewer_context(editor.site, editor.load_viewer_state())
    return render_template(
        request,
        template or base_template,
        base_template=base_template,
        editable=editable,
        editor_state=load_result.state,
        warning=load_result.warning,
        **context,
    )


@router.get("/editor/{view_id}", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def show_editor(request: Request, editor: Editor) -> Response:
    return render_editor(request, editor)


@data_router.put("/editor/{view_id}/work", openapi_extra=ANNOTATOR)
def save_editor_state(editor: Editor, state: EditorState) -> SaveResult:
    return editor.save_state(state)


@data_router.post("/editor/{view_id}/hand-in", dependencies=[VOLUME_SLOT], openapi_extra=ANNOTATOR)
def submit_edits(editor: Editor, revision: Annotated[int, Body(embed=True)]) -> SubmissionResult:
    return editor.submit_edits(revision)


@data_router.post("/editor/{view_id}/preview", openapi_extra=require_role("annotator", upload=True))
def preview_upload(editor: Editor, contour: UploadFile) -> UploadPreview:
    return editor.preview_upload(contour)


@data_router.get("/editor/{view_id}/contour", dependencies=[VOLUME_SLOT], openapi_extra=ANNOTATOR)
def export_contour(editor: Editor, file_format: FormatQuery = "auto") -> Response:
    return editor.export_contour(file_format).to_response()
