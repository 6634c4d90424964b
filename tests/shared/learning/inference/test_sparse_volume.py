from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from torch.nn import functional

from shared.learning.config.plan import MAX_CLASSES, PostprocessingRule
from shared.learning.inference.segmenter import Segmenter, resample_to_labels
from shared.learning.inference.sparse_volume import allocate_zeros
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN

SPACING = (5.0, 2.0, 2.0)


def test_refused_allocation_raises_memory_error():
    with pytest.raises(MemoryError):
        allocate_zeros((2**30, 2**30))


def test_31_labels_keep_their_values_and_use_a_fraction_of_the_dense_memory(monkeypatch):
    """Each pixel's intensity is its class, so that the expected labels are known."""
    expected = np.zeros((40, 192, 192), dtype=np.uint8)
    for label in range(1, MAX_CLASSES):
        expected[label : label + 5, 6 * label : 6 * label + 5, 20:60] = label
    rules = (PostprocessingRule(smoothing_mm=2.5),) * (MAX_CLASSES - 1)
    plan = replace(PLAN, classes=MAX_CLASSES, context_mm=0, intensity="z-score", postprocessing=rules)
    segmenter, slices = Segmenter(initialise_model(plan, 0), "cpu"), expected[:, None].astype(np.float16)

    def classify_intensities(images):
        one_hot = functional.one_hot(images[:, 0].long(), MAX_CLASSES).movedim(-1, 1)
        return images, (10 * one_hot).softmax(dim=1, dtype=torch.float32)

    monkeypatch.setattr(segmenter, "forward", classify_intensities)
    probabilities = segmenter.compute_probabilities(slices, SPACING)
    assert np.array_equal(resample_to_labels(probabilities, expected.shape), expected)
    dense_bytes, resident_bytes = probabilities.nbytes, psutil.Process().memory_info().rss
    del probabilities
    freed_bytes = resident_bytes - psutil.Process().memory_info().rss
    assert dense_bytes / MAX_CLASSES / 2 < freed_bytes < dense_bytes / 10
