"""Per-slice features from one forward pass of a frozen model, cached by the model's digest."""

from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.options import Projection
from shared.learning.config.plan import Model
from shared.learning.data.cache import cache_array, cache_slices, compute_digest, load_memmap
from shared.learning.inference.segmenter import Segmenter

POOLED_SIDE = 16
VECTOR_LENGTH = POOLED_SIDE**2

# One record per slice. Areas are fractions of the field of view.
SliceFeatures = NDArray[Any]
SLICE_FEATURES_DTYPE = np.dtype(
    [
        *((projection, np.float32, VECTOR_LENGTH) for projection in get_args(Projection)),
        ("tumour", np.float32),  # predicted area
        ("entropy", np.float32),  # mean over the pixels
        ("tissue", np.float32),  # area brighter than the volume's mean
    ]
)


def project_features(features: Tensor, background: Tensor, projection: Projection) -> Tensor:
    """Return (samples, VECTOR_LENGTH) projections (equation 3).

    The channel mean of `features` is multiplied by a weight map derived from the `background` probability,
    max-pooled, and divided by the map's size.
    """
    if projection == "foreground":
        weight = (background < 0.5).float()
        size = weight.sum(dim=(1, 2)).clamp(min=1)
    else:
        weight = background
        size = weight.mean(dim=(1, 2)).clamp(min=1e-6)
    weighted = features.mean(dim=1, dtype=torch.float32) * weight
    return functional.adaptive_max_pool2d(weighted, (POOLED_SIDE, POOLED_SIDE)).flatten(1) / size[:, None]


class SliceFeatureExtractor:
    def __init__(self, model: Model, context: RunContext) -> None:
        self._model, self._digest, self._context = model, model.compute_digest(), context

    @cached_property
    def _segmenter(self) -> Segmenter:
        """Build the segmenter lazily, on the first cache miss."""
        return Segmenter(self._model, self._context.device)

    def extract_features(self, case: Case) -> SliceFeatures:
        """Return one SLICE_FEATURES_DTYPE record per slice of `case`."""
        name = f"survey-{compute_digest(self._digest, case.spacing)}"
        return load_memmap(cache_array(self._context, case, name, lambda: self._compute_features(case)))

    def _compute_features(self, case: Case) -> SliceFeatures:
        slices = load_memmap(cache_slices(case, self._segmenter.plan, self._context))
        records = np.zeros(len(slices), dtype=SLICE_FEATURES_DTYPE)
        means = slices.mean(axis=(0, 2, 3), dtype=np.float32, keepdims=True).astype(slices.dtype)
        records["tissue"] = (slices > means).any(axis=1).mean(axis=(1, 2))
        for indices, images in self._segmenter.iter_batches(slices, case.spacing):
            features, probabilities = self._segmenter.forward(images)
            background = probabilities[:, 0]
            mean = features.mean(dim=1, keepdim=True, dtype=torch.float32)  # shared by both projections
            columns: dict[str, Tensor] = {
                projection: project_features(mean, background, projection)
                for projection in get_args(Projection)
            }
            columns["tumour"] = (background < 0.5).float().mean(dim=(1, 2))
            columns["entropy"] = torch.special.entr(probabilities).sum(dim=1).mean(dim=(1, 2))
            for name, column in columns.items():
                records[name][indices] = column.cpu().numpy()
            self._context.send_heartbeat()
        return records
