"""Routes that correct a contour from clicks. They return proposals, and store nothing."""

from shared.service.api.authorisation import ANNOTATOR, create_api_router
from shared.service.api.routes.parameters import PathId
from target_site.prompting.inference_client import run_prompt
from target_site.prompting.messages import BoxPrompt, ClickPrompt, PromptResult, PropagationPrompt
from target_site.routes.parameters import Target

router = create_api_router("prompts")


@router.post("/cases/{case_id}/prompts/preload", openapi_extra=ANNOTATOR)
def preload_case(site: Target, case_id: PathId) -> PromptResult:
    """Load the click model and the case's image, so that the first click is fast."""
    return run_prompt(site, case_id, None)


@router.post("/cases/{case_id}/prompts/click", openapi_extra=ANNOTATOR)
def apply_click(site: Target, case_id: PathId, prompt: ClickPrompt) -> PromptResult:
    """Return a slice after a click. Respond 409 if the site has no click model."""
    return run_prompt(site, case_id, prompt)


@router.post("/cases/{case_id}/prompts/box", openapi_extra=ANNOTATOR)
def apply_box(site: Target, case_id: PathId, prompt: BoxPrompt) -> PromptResult:
    """Return a slice with the lesion in a box contoured."""
    return run_prompt(site, case_id, prompt)


@router.post("/cases/{case_id}/prompts/propagation", openapi_extra=ANNOTATOR)
def propagate_lesion(site: Target, case_id: PathId, prompt: PropagationPrompt) -> PromptResult:
    """Return proposals for the other slices of the lesion on a corrected slice."""
    return run_prompt(site, case_id, prompt)
