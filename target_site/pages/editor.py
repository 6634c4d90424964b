"""The target's editor page, which adds the click tool and a queue item's controls."""

from fastapi import Request, Response

from shared.service.api.authorisation import VIEWER
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.editor import autosave
from shared.web.pages.editor import Editor, render_editor
from shared.web.routing import create_page_router
from target_site.annotation import queue
from target_site.annotation.editor import QueueItemEditor, TargetCaseEditor
from target_site.prompting.inference_client import find_click_model_error
from target_site.routes.parameters import Target
from target_site.tables import Prediction

router = create_page_router()


@router.get("/editor/{view_id}", dependencies=[VOLUME_SLOT], openapi_extra=VIEWER)
def show_editor(request: Request, site: Target, editor: Editor) -> Response:
    assert isinstance(editor, TargetCaseEditor)
    with site.db.read() as session:
        click_tool_error = find_click_model_error(session, editor.get_task_id(session))
        prediction = session.get(Prediction, editor.view_id)
    if not isinstance(editor, QueueItemEditor):
        flags = prediction.flags if prediction else []
        return render_editor(request, editor, click_tool_error=click_tool_error, flags=flags)
    item = queue.get_item(site, editor.view_id)
    with site.db.read() as session:
        started_by = autosave.find_other_authors(session, editor.actor, [item.case_id]).get(item.case_id)
    return render_editor(
        request,
        editor,
        "queue_editor.html",
        click_tool_error=click_tool_error,
        item=item,
        started_by=started_by,
        backlog=queue.get_backlog(site, item.task_id),
    )
