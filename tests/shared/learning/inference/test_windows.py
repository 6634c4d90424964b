from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.learning.config.plan import STRIDE
from shared.learning.inference.segmenter import Segmenter
from shared.learning.inference.windows import find_window
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN


@given(st.integers(1, 200), st.integers(1, 200), st.data())
def test_window_is_aligned_and_contains_the_mask_with_its_margin(row_count, column_count, data):
    mask, points = np.zeros((row_count, column_count), dtype=bool), []
    for _ in range(2):
        points.append([data.draw(st.integers(0, size - 1)) for size in mask.shape])
        mask[tuple(points[-1])] = True
    for axis, size, indices in zip(find_window(mask, 5, 48), mask.shape, np.transpose(points), strict=True):
        assert axis.start % STRIDE == 0 and axis.stop - axis.start >= min(48, size)
        assert 0 <= axis.start <= max(indices.min() - 5, 0)
        assert min(indices.max() + 6, size) <= axis.stop <= size


@pytest.mark.parametrize("lesion_slice", [0, 21, 22])
def test_skipping_air_loses_no_voxel_of_a_lesion_on_one_thin_slice(monkeypatch, lesion_slice):
    """A threshold replaces the network, so that the expected mask is known."""
    slices = np.zeros((60, 1, 192, 192), dtype=np.float16)
    slices[..., 70:130, 60:140] = 1
    slices[lesion_slice, :, 70:73, 60:63] = 2
    slices[45:55, :, 120:130, 125:140] = 2
    segmenter, pixel_counts = Segmenter(initialise_model(replace(PLAN, context_mm=0), 0), "cpu"), []

    def apply_threshold(images):
        pixel_counts.append(images.numel())
        return images, torch.cat([images <= 1.5, images > 1.5], dim=1).float()

    monkeypatch.setattr(segmenter, "forward", apply_threshold)
    probabilities = segmenter.compute_raw_probabilities(slices, (0.5, 2.0, 2.0))
    assert np.array_equal(probabilities[:, 1:], slices > 1.5)
    assert sum(pixel_counts) < slices.size * 0.6
