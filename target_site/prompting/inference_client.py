"""The API's side of a prompt: model selection, validation and the call to the inference process."""

import threading

from sqlalchemy.orm import Session

from shared.core.base_models import Problem
from shared.core.errors import ConflictError, InvalidInputError, RateLimitError, get_error_type
from shared.service.editor import rle
from shared.service.editor.viewer_state import require_slice
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.prompting import transport
from target_site.prompting.messages import (
    MAX_CLASS_VALUE,
    InferenceRequest,
    InferenceResponse,
    Prompt,
    PromptResult,
    PropagationPrompt,
)
from target_site.registry.models import get_active_model, get_source_model
from target_site.site import TargetSite
from target_site.sources.withdrawals import is_blocked
from target_site.tables import ModelRow, get_latest_release

# Each pending prompt occupies one of the API's 40 threads. The limit keeps threads free for autosave.
MAX_PENDING_PROMPTS = 10
_pending_semaphore = threading.Semaphore(MAX_PENDING_PROMPTS)


def select_click_model(session: Session, task_id: str) -> ModelRow:
    """Return the task's active model or, if it cannot take clicks, the latest release's source model.

    Raise `ConflictError` with the reason if neither can.
    """
    release = get_latest_release(session, task_id)
    models = get_active_model(session, task_id), get_source_model(session, release.id) if release else None
    usable_models = [model for model in models if model and not is_blocked(model)]
    if not usable_models:
        raise ConflictError(
            "Clicking is unavailable, because no release has been pulled or the source has withdrawn it."
        )
    for model in usable_models:
        if model.release.manifest.has_click_model:
            return model
    raise ConflictError(
        f"Clicking is unavailable, because {usable_models[0].release_id} has no click model. An admin can "
        "pull a newer release."
    )


def find_click_model_error(session: Session, task_id: str) -> str | None:
    """Return why the task has no usable click model, or None if it has one."""
    try:
        select_click_model(session, task_id)
    except ConflictError as error:
        return str(error)
    return None


def run_prompt(site: TargetSite, case_id: str, prompt: Prompt | None) -> PromptResult:
    """Return the click model's proposal for `prompt`. None only loads the model and the case's image."""
    with site.db.read() as session:
        case = get_row(session, CaseRow, case_id)
        model = select_click_model(session, case.task_id)
    if prompt:
        _validate_prompt(case, prompt)
    request = InferenceRequest(case_id=case.id, model_id=model.id, prompt=prompt).model_dump_json()
    if not _pending_semaphore.acquire(blocking=False):
        raise RateLimitError(f"{MAX_PENDING_PROMPTS} clicks are already pending. Try again shortly.")
    try:
        response = transport.exchange_message(site.data, request.encode())
    finally:
        _pending_semaphore.release()
    outcome = InferenceResponse.model_validate_json(response).outcome
    if isinstance(outcome, Problem):
        raise get_error_type(outcome.status, outcome.code)(outcome.detail)
    return outcome


def _validate_prompt(case: CaseRow, prompt: Prompt) -> None:
    require_slice(case, prompt.slice_index)
    shape = case.grid.stack_shape[1:]
    if not isinstance(prompt, PropagationPrompt):
        rle.validate_runs(prompt.runs, shape, MAX_CLASS_VALUE)
        if prompt.protected_runs:
            rle.validate_runs(prompt.protected_runs, shape, label_count=1)
        return
    for index in (*prompt.slices, *prompt.fixed_slices):
        require_slice(case, index)
    for runs in prompt.slices.values():
        rle.validate_runs(runs, shape, MAX_CLASS_VALUE)
    if prompt.seed and (prompt.seed.row >= shape[0] or prompt.seed.column >= shape[1]):
        raise InvalidInputError(f"`seed` is outside the slice of {shape[0]} rows and {shape[1]} columns.")
