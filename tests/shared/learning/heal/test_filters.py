import numpy as np
import pytest

from shared.learning.heal.filters import (
    apply_entropy_filter,
    apply_nig_filter,
    compute_nig_variance,
    compute_regional_entropy,
)


def create_square(start, end, label=1):
    labels = np.zeros((1, 16, 16), dtype=np.uint8)
    labels[:, start:end, start:end] = label
    return labels


def test_entropy_filter_threshold_is_0_2_nats():
    tumour = np.array([0.999, 0.95, 0.94, 0.6], dtype=np.float32)  # H: 0.008, 0.199, 0.227, 0.673
    probabilities = np.stack([1 - tumour, tumour])[None, :, None]
    assert apply_entropy_filter(np.ones((1, 1, 4), np.uint8), probabilities).ravel().tolist() == [1, 1, 0, 0]


def test_nested_labels_use_the_entropy_of_their_regions():
    # -p ln p is 0.194 for a region with p = 0.78, and 0.209 for p = 0.76.
    probabilities = np.array([[0.22, 0.24, 0], [0.78, 0.76, 0.5], [0, 0, 0.5]], np.float32)[None, :, None]
    labels = np.ones((1, 1, 3), np.uint8)
    assert apply_entropy_filter(labels, probabilities, [[1, 2], [2]]).ravel().tolist() == [1, 0, 0]
    assert not apply_entropy_filter(labels, probabilities, [[1], [2]]).any()


def test_regional_entropy_is_in_bits_and_per_slice():
    mask = np.concatenate([create_square(4, 12), create_square(0, 0)]) > 0
    entropy = compute_regional_entropy(mask)
    assert entropy[0, 8, [1, 3, 4, 8]] == pytest.approx([0, 0.9183, 0.9183, 0], abs=1e-4)
    assert not entropy[1].any()


def test_nig_variance_matches_published_constants():
    def compute_unscaled_variance(entropy):
        return (0.8 * (1 - entropy) + 0.01) * (0.5 * entropy + 0.01) / 0.01

    mask = create_square(4, 12) > 0
    edge_variance = (compute_unscaled_variance(0.9183) - compute_unscaled_variance(0)) / (
        compute_unscaled_variance(0.5033) - compute_unscaled_variance(0)
    )  # 3 and 1 pixels of 9
    assert compute_nig_variance(mask, mask)[0, [8, 8, 3], [8, 4, 3]] == pytest.approx(
        [0, edge_variance, 1], abs=1e-3
    )


def test_nig_filter_keeps_confident_interiors_of_adjacent_labels():
    labels = create_square(1, 15)
    labels[:, :, 8:], labels[:, 8:, 8:] = 2 * labels[:, :, 8:], 3 * labels[:, 8:, 8:]
    kept = apply_nig_filter(labels, labels)
    assert kept[0, [8, 4, 11], [4, 11, 11]].tolist() == [1, 2, 3]
    assert kept[0, 4, 7] == 0 and np.all((kept == labels) | (kept == 0))


def test_nig_filter_keeps_slice_without_confident_voxels():
    assert np.array_equal(apply_nig_filter(create_square(4, 12), create_square(0, 0)), create_square(4, 12))
