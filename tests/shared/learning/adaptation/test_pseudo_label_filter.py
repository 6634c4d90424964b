from dataclasses import replace

import numpy as np
import pytest

from shared.learning.adaptation.pseudo_label_filter import PseudoLabelFilter
from shared.learning.config.plan import PostprocessingRule
from shared.learning.inference.segmenter import Segmenter
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN, create_phantom, mark_reviewed_slices


@pytest.fixture
def apply_filter(source, context):
    def filter_prediction(tumour, case):
        probabilities = np.stack([1 - tumour, tumour], axis=1)
        ignored = PseudoLabelFilter(source.model, context).filter_lesions(probabilities, case, PLAN)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        return probabilities[:, 1], np.flatnonzero(ignored.any(axis=(1, 2))).tolist()

    return filter_prediction


def test_second_lesion_is_kept_with_source_overlap_and_ignored_otherwise(apply_filter):
    case = mark_reviewed_slices(create_phantom(30), [0])
    tumour = case.load_labels().astype(np.float32)
    case.load_labels()[0, :2, :2] = 1  # in air, where the source model predicts background
    tumour[:2, :2, :2] = 1
    expected = tumour.copy()
    tumour[8:, -3:, -3:] = 1
    kept, unknown_slices = apply_filter(tumour, case)
    assert np.array_equal(kept, expected) and unknown_slices == [8, 9]


def test_second_lesion_of_single_lesion_label_is_ignored_despite_source_overlap(source, context):
    case = mark_reviewed_slices(create_phantom(30), [0])
    second_lesion = case.load_labels() > 0
    case.load_labels()[0, :2, :2] = 1
    tumour = case.load_labels().astype(np.float32)
    probabilities = np.stack([1 - tumour, tumour], axis=1)
    plan = replace(PLAN, postprocessing=(PostprocessingRule(smoothing_mm=2.5),))
    ignored = PseudoLabelFilter(source.model, context).filter_lesions(probabilities, case, plan)
    assert ignored[second_lesion].all() and not probabilities[:, 1][second_lesion].any()


def test_lesion_predicted_only_by_source_is_ignored(apply_filter):
    kept, unknown_slices = apply_filter(np.zeros((10, 32, 32), np.float32), create_phantom(30).drop_labels())
    assert not kept.any() and unknown_slices == [3, 4, 5, 6]


@pytest.mark.parametrize("reviewed", [[], [4]])
def test_tracking_excludes_large_adjacent_structure(apply_filter, reviewed):
    case = mark_reviewed_slices(create_phantom(30), reviewed)
    expected = case.load_labels().astype(np.float32)
    tumour = expected.copy()
    tumour[7, 6:26, 6:26] = 1
    kept, ignored = apply_filter(tumour, case)
    assert np.array_equal(kept, expected) and not ignored


def test_mostly_untracked_contoured_lesion_is_ignored(apply_filter):
    case = mark_reviewed_slices(create_phantom(30), [0])
    case.load_labels()[0, :2, :2] = 1
    tumour = np.zeros(case.shape, dtype=np.float32)
    tumour[0, :2, :2] = tumour[1:3, :20, :20] = 1
    assert apply_filter(tumour, case)[1][:2] == [1, 2]


def test_contour_of_one_label_seeds_whole_lesion(source, context):
    labels, reviewed = np.zeros((10, 32, 32), dtype=np.uint8), np.zeros((10, 2), dtype=bool)
    labels[0, :2, :2], reviewed[0, 1] = 2, True
    case = replace(create_phantom(30), load_labels=lambda: labels, reviewed=reviewed)
    probabilities = np.zeros((10, 3, 32, 32), dtype=np.float32)
    probabilities[:2, 1, :20, :20] = 1
    probabilities[:, 0] = 1 - probabilities[:, 1]
    expected = probabilities.copy()
    PseudoLabelFilter(source.model, context).filter_lesions(probabilities, case, replace(PLAN, classes=3))
    assert np.array_equal(probabilities, expected)


def test_source_overlap_seeds_secondary_lesion_without_contours(apply_filter):
    expected = create_phantom(30).load_labels().astype(np.float32)
    expected[:, :3] = 1
    tumour = expected.copy()
    tumour[:, -1, -1] = 1
    assert np.array_equal(apply_filter(tumour, create_phantom(30).drop_labels())[0], expected)


def test_uncontoured_lesion_on_reviewed_slice_becomes_background(apply_filter):
    case = mark_reviewed_slices(create_phantom(30), [4])
    tumour = case.load_labels().astype(np.float32)
    case.load_labels()[:] = 0
    kept, ignored = apply_filter(tumour, case)
    assert not kept.any() and not ignored


@pytest.mark.parametrize("size", [0, 3])
def test_largest_lesion_is_kept_without_contours_or_source_overlap(apply_filter, size):
    expected = np.zeros(create_phantom(30).shape, dtype=np.float32)
    expected[:, :size, :size] = 1
    tumour = expected.copy()
    tumour[:, -1, -1] = bool(size)
    assert np.array_equal(apply_filter(tumour, create_phantom(30).drop_labels())[0], expected)


def test_agreement_is_one_for_source_and_low_for_untrained_model(source, context):
    lesion_filter, cases = PseudoLabelFilter(source.model, context), [create_phantom(30), create_phantom(31)]
    assert lesion_filter.compute_agreement(source.model, cases, context) == 1
    assert lesion_filter.compute_agreement(initialise_model(PLAN, 0), cases, context) < 0.2


def compute_stubbed_agreement(context, monkeypatch, source_mask, tuned_mask, rule):
    """Return `compute_agreement` for two models that predict the given masks."""
    plan = replace(PLAN, postprocessing=(rule,))
    masks = {32: source_mask, 48: tuned_mask}  # the crop size identifies the model

    def compute_probabilities(segmenter, *_):
        mask = masks[segmenter.plan.crop]
        return np.stack([~mask, mask], axis=1).astype(np.float32)

    monkeypatch.setattr(Segmenter, "compute_case_probabilities", compute_probabilities)
    source, tuned = (initialise_model(replace(plan, crop=crop), 0) for crop in masks)
    return PseudoLabelFilter(source, context).compute_agreement(tuned, [create_phantom(30)], context)


@pytest.mark.parametrize(("smoothing_mm", "precision"), [(0.0, 2 / 3), (2.5, 1)], ids=["multiple", "single"])
def test_agreement_scales_dice_by_source_lesion_precision(context, monkeypatch, smoothing_mm, precision):
    source_mask = np.zeros((10, 32, 32), dtype=bool)
    source_mask[2:6, :10, :10] = source_mask[8, 20:23, 20:23] = True
    tuned_mask = source_mask.copy()
    source_mask[0, 28:31, 28:31] = True  # a false positive of 0.144 ml
    source_mask[9, 0, 0] = True  # a false positive below the minimum lesion volume
    tuned_mask[0, 20:23, :3] = True  # a lesion that the source misses affects only Dice
    rule = PostprocessingRule(smoothing_mm=smoothing_mm)
    agreement = compute_stubbed_agreement(context, monkeypatch, source_mask, tuned_mask, rule)
    assert agreement == pytest.approx(2 * 409 / (419 + 418) * precision)


def test_agreement_is_zero_if_neither_model_predicts_foreground(context, monkeypatch):
    empty = np.zeros((10, 32, 32), dtype=bool)
    assert compute_stubbed_agreement(context, monkeypatch, empty, empty, PostprocessingRule()) == 0
