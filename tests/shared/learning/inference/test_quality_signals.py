import numpy as np
import pytest

from shared.learning.adaptation.batch_norm import recalibrate_batch_norm
from shared.learning.config.context import RunContext
from shared.learning.data.preprocess import prepare_image
from shared.learning.inference.quality_signals import FeatureDistanceMeter, estimate_stability
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN, SPACING, create_phantom


def create_probabilities(*label_rows):
    """Return (1, classes, 1, columns) probabilities from one row per label."""
    return np.float32([1 - np.sum(label_rows, axis=0), *label_rows])[None, :, None]


def test_stability_is_soft_dice_of_each_label():
    raw = create_probabilities([1, 1, 0, 0, 0, 0.05], [0, 0, 0.6, 0.4, 0.4, 0], [0] * 6)
    assert estimate_stability(raw, raw) == pytest.approx([1, 2 * 0.6 / (1 + 1.4), 1])


def test_removed_component_lowers_stability_only_on_contoured_slice():
    raw, processed = create_probabilities([1, 0, 0.8]), create_probabilities([1, 0, 0])
    assert estimate_stability(raw, processed) == pytest.approx([2 / 2.8])
    other_raw, other_processed = create_probabilities([0, 0, 0.8]), create_probabilities([0, 0, 0])
    stacks = np.concatenate([raw, other_raw]), np.concatenate([processed, other_processed])
    assert estimate_stability(*stacks) == pytest.approx([2 / 2.8])


def test_image_without_foreground_has_defined_stability():
    raw = create_probabilities([0, 0.01])
    assert estimate_stability(raw, raw) == [1]


def test_feature_distance_is_larger_for_other_kind_of_image(tmp_path):
    model, cases = initialise_model(PLAN, 0), [create_phantom(seed) for seed in range(3)]
    meter = FeatureDistanceMeter(recalibrate_batch_norm(model, cases, RunContext(tmp_path)))
    stripes = 1000 * (np.indices((10, 32, 32))[2] % 2)
    phantom_distance, stripe_distance = (
        meter.measure_distance(prepare_image(image, SPACING, PLAN), SPACING)
        for image in (create_phantom(5).load_image(), stripes)
    )
    assert stripe_distance > 2 * phantom_distance


@pytest.mark.parametrize("shape", [(1, 9, 70), (3, 40, 40)])
def test_feature_distance_of_blank_image_is_finite(shape):
    meter = FeatureDistanceMeter(initialise_model(PLAN, 0))
    assert np.isfinite(meter.measure_distance(prepare_image(np.zeros(shape), SPACING, PLAN), SPACING))
