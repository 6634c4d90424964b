"""The inference process's request handler, with its caches of models and preprocessed images."""

import logging
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np
import torch

from shared.core.base_models import Problem
from shared.core.errors import ConflictError, SfadaError
from shared.learning.config.cases import Labels
from shared.learning.prompting.click_segmenter import ClickSegmenter, PreparedImage
from shared.learning.prompting.prompts import Box, Click
from shared.service.cases.learning_cases import load_model_input
from shared.service.editor import rle
from shared.service.storage.database import DatabaseUnavailableError, get_row
from shared.service.storage.tables import CaseRow
from target_site.jobs.model_loader import load_click_model
from target_site.prompting.expiring_cache import ExpiringCache
from target_site.prompting.messages import (
    BoxPrompt,
    InferenceRequest,
    InferenceResponse,
    Prompt,
    PromptResult,
    PropagationPrompt,
)
from target_site.site import TargetSite
from target_site.sources.withdrawals import is_blocked
from target_site.tables import ModelRow

MAX_CACHED_MODELS, MAX_CACHED_IMAGES = 4, 6
IDLE_TIMEOUT_SECONDS = 30 * 60
EVICTION_INTERVAL_SECONDS = 2
MAX_TORCH_THREADS = 4  # one slice is too small to divide further

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedCase:
    """A case's image, preprocessed for `segmenter`. `shape` is (slices, rows, columns) of the case."""

    segmenter: ClickSegmenter
    image: PreparedImage
    shape: tuple[int, int, int]

    def apply_prompt(self, prompt: Prompt) -> dict[int, Labels]:
        """Return the proposed (rows, columns) class values by slice index."""
        index, plane_shape = prompt.slice_index, self.shape[1:]
        if isinstance(prompt, PropagationPrompt):
            stack = np.zeros(self.shape, dtype=np.uint8)
            for slice_index, runs in prompt.slices.items():
                stack[slice_index] = rle.decode_slice(runs, plane_shape)
            seed = (prompt.seed.row, prompt.seed.column) if prompt.seed else None
            return self.segmenter.propagate_lesion(
                self.image, index, stack, prompt.label, seed, fixed_slices=prompt.fixed_slices
            )
        plane = rle.decode_slice(prompt.runs, plane_shape)
        protected = (
            rle.decode_slice(prompt.protected_runs, plane_shape) > 0 if prompt.protected_runs else None
        )
        if isinstance(prompt, BoxPrompt):
            box = Box(prompt.top, prompt.left, prompt.bottom, prompt.right)
            return {index: self.segmenter.apply_box(self.image, index, plane, prompt.label, box, protected)}
        clicks = [Click(click.row, click.column, click.is_positive) for click in prompt.clicks]
        return {index: self.segmenter.apply_click(self.image, index, plane, prompt.label, clicks, protected)}


class InferenceEngine:
    """Answers `InferenceRequest`s on the CPU, so that a click never waits for a training job's GPU."""

    def __init__(self, site: TargetSite) -> None:
        self._site = site
        self.segmenters = ExpiringCache[str, ClickSegmenter](MAX_CACHED_MODELS, IDLE_TIMEOUT_SECONDS)
        # The key is (case ID, model ID).
        self.cases = ExpiringCache[tuple[str, str], LoadedCase](MAX_CACHED_IMAGES, IDLE_TIMEOUT_SECONDS)

    def handle_message(self, message: bytes) -> bytes:
        """Return the JSON `InferenceResponse` to the JSON `InferenceRequest` in `message`."""
        outcome: PromptResult | Problem
        try:
            outcome = self._run_request(InferenceRequest.model_validate_json(message))
        except SfadaError as error:
            outcome = _describe_error(error)
        except Exception:
            log.exception("A prompt failed")
            outcome = _describe_error(SfadaError("The click model failed. The site's log has the details."))
        return InferenceResponse(outcome=outcome).model_dump_json().encode()

    def evict_stale_entries(self) -> None:
        """Evict the expired entries, and those of a deleted case or of a deleted or blocked model."""
        case_keys, model_ids = self.cases.list_keys(), self.segmenters.list_keys()
        if not (case_keys or model_ids):
            return
        with self._site.db.read() as session:

            def is_model_stale(model_id: str) -> bool:
                model = session.get(ModelRow, model_id)
                return model is None or is_blocked(model)

            for model_id in filter(is_model_stale, model_ids):
                self.segmenters.pop_value(model_id)
            for case_id, model_id in case_keys:
                if is_model_stale(model_id) or session.get(CaseRow, case_id) is None:
                    self.cases.pop_value((case_id, model_id))

    def _run_request(self, request: InferenceRequest) -> PromptResult:
        key = request.case_id, request.model_id
        case = self.cases.get_or_create(key, lambda: self._load_case(*key))
        planes = case.apply_prompt(request.prompt) if request.prompt else {}
        slices = {int(index): rle.encode_slice(plane) for index, plane in planes.items()}
        return PromptResult(model_id=request.model_id, slices=slices)

    def _load_case(self, case_id: str, model_id: str) -> LoadedCase:
        segmenter = self.segmenters.get_or_create(model_id, lambda: self._load_segmenter(model_id))
        with self._site.db.read() as session:
            case = get_row(session, CaseRow, case_id)
            acquisition = get_row(session, ModelRow, model_id).release.manifest.acquisition
        image, channel_names = load_model_input(self._site, case, acquisition)
        prepared_image = segmenter.prepare_image(image, case.grid.stack_spacing, channel_names)
        return LoadedCase(segmenter, prepared_image, case.grid.stack_shape)

    def _load_segmenter(self, model_id: str) -> ClickSegmenter:
        with self._site.db.read() as session:
            click_model = load_click_model(self._site, get_row(session, ModelRow, model_id))
        if click_model is None:
            raise ConflictError(f"Clicking is unavailable, because {model_id} has no click model.")
        return ClickSegmenter(click_model)


def _describe_error(error: SfadaError) -> Problem:
    title = HTTPStatus(error.status).phrase
    return Problem(title=title, status=error.status, detail=str(error), code=error.code)


def start_engine(site: TargetSite) -> InferenceEngine:
    """Create an engine, and start the thread that evicts its stale cache entries."""
    torch.set_num_threads(min(torch.get_num_threads(), MAX_TORCH_THREADS))
    engine = InferenceEngine(site)

    def run_eviction_loop() -> None:
        while True:
            time.sleep(EVICTION_INTERVAL_SECONDS)
            try:
                engine.evict_stale_entries()
            except DatabaseUnavailableError as error:
                log.warning("The database is unavailable: %s", error.orig)
            except Exception:
                log.exception("Cache eviction failed, and will be retried")

    threading.Thread(target=run_eviction_loop, daemon=True).start()
    return engine
