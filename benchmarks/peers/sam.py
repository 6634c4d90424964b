"""SAM 2.1 tiny as a click method, for comparison only. It needs `transformers` and `torchvision`."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from transformers import Sam2Model, Sam2Processor

from shared.learning.config.cases import Case, Labels
from shared.learning.prompting.editing import find_click_change
from shared.learning.prompting.prompts import Click
from shared.learning.prompting.simulation import ClickFunction

MODEL_NAME = "facebook/sam2.1-hiera-tiny"
IMAGE_SIZE, MASK_SIZE = 1024, 256
MASK_LOGIT = 10.0


class SamPeer:
    """Prompts SAM with the clicks and the current mask. Each slice is encoded once, before its clicks."""

    def __init__(self) -> None:
        self._model = Sam2Model.from_pretrained(MODEL_NAME).eval()
        self._processor = Sam2Processor.from_pretrained(MODEL_NAME)
        self._embeddings: dict[tuple[str, int], list[torch.Tensor]] = {}
        self.encoding_seconds: list[float] = []

    @torch.inference_mode()
    def open_slice(self, case: Case, index: int, is_local: bool) -> ClickFunction:
        """Return the slice's click function. With `is_local`, sfada's rule limits what a click changes."""
        if (case.key, index) not in self._embeddings:
            image = case.load_image().reshape(-1, *case.shape)[0, index].astype(np.float32)
            grey = np.interp(image, np.percentile(image, (0.5, 99.5)), (0, 255)).astype(np.uint8)
            start_time = time.perf_counter()
            pixels = self._processor(images=np.dstack([grey] * 3), return_tensors="pt")["pixel_values"]
            self._embeddings[case.key, index] = self._model.get_image_embeddings(pixels)
            self.encoding_seconds.append(time.perf_counter() - start_time)
        return partial(self._apply_click, self._embeddings[case.key, index], is_local)

    @torch.inference_mode()
    def _apply_click(
        self,
        embeddings: list[torch.Tensor],
        is_local: bool,
        labels: Labels,
        label: int,
        clicks: Sequence[Click],
    ) -> Labels:
        mask = labels == label
        points = (np.array([click.pixel for click in clicks]) + 0.5) / mask.shape * IMAGE_SIZE
        mask_logits = torch.from_numpy(np.where(mask, MASK_LOGIT, -MASK_LOGIT)).float()[None, None]
        output = self._model(
            image_embeddings=embeddings,
            input_points=torch.from_numpy(points).float().flip(1)[None, None],
            input_labels=torch.tensor([[[int(click.is_positive) for click in clicks]]]),
            input_masks=functional.interpolate(mask_logits, MASK_SIZE, mode="bilinear")
            if mask.any()
            else None,
            multimask_output=False,
        )
        logits = functional.interpolate(output.pred_masks[0], mask.shape, mode="bilinear")[0, 0]
        probabilities = logits.sigmoid().numpy()
        editable = mask | (labels == 0) | (labels == labels[clicks[-1].pixel])
        if is_local:
            change = find_click_change(mask, probabilities, clicks[-1], editable)
        else:
            change = editable & (mask != (probabilities > 0.5))
        return np.where(change, np.uint8(label) * ~mask, labels)
