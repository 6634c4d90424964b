import numpy as np
import pytest
import torch

from shared.learning.inference.projection import SliceFeatureExtractor, project_features
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import create_phantom


def create_example_inputs():
    """Return 32x32 features with a channel mean of 2, except 6 at (4, 6), and a background map."""
    features = torch.stack([torch.full((32, 32), 1.0), torch.full((32, 32), 3.0)])[None]
    features[0, :, 4, 6] = torch.tensor([4.0, 8.0])
    background = torch.ones(1, 32, 32)
    background[0, 4:6, 6:10] = 0.25
    return features, background


def test_foreground_projection_matches_equation_3():
    expected = np.zeros((16, 16))
    expected[2, 3], expected[2, 4] = 6 / 8, 2 / 8
    np.testing.assert_allclose(project_features(*create_example_inputs(), "foreground")[0], expected.ravel())


def test_background_projection_matches_equation_3():
    expected = np.full((16, 16), 2.0)
    expected[2, 3], expected[2, 4] = 6 * 0.25, 2 * 0.25
    mean_weight = (1016 + 8 * 0.25) / 1024
    vector = project_features(*create_example_inputs(), "background")[0]
    np.testing.assert_allclose(vector, expected.ravel() / mean_weight, rtol=1e-6)


def test_empty_mask_projects_to_zero_vector():
    assert not project_features(create_example_inputs()[0], torch.ones(1, 32, 32), "foreground").any()


def test_slice_features_locate_tumour_and_are_cached_per_model(source, context):
    case = create_phantom(60)
    features = SliceFeatureExtractor(source.model, context).extract_features(case)
    assert features["tumour"][4] == pytest.approx(case.load_labels()[4].mean(), rel=0.3)
    assert features["foreground"][4].any() and not features["foreground"][0].any()
    other = SliceFeatureExtractor(initialise_model(source.model.plan, 0), context).extract_features(case)
    assert not np.array_equal(other["background"], features["background"])
