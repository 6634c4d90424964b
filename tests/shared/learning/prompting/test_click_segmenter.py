"""The editing rules, which hold for any network output."""

import numpy as np
import pytest

from shared.core.errors import InvalidInputError
from shared.learning.config.plan import Model
from shared.learning.prompting.click_segmenter import ClickSegmenter
from shared.learning.prompting.network import HEAD_GAIN, initialise_click_model
from shared.learning.prompting.prompts import Box, Click
from shared.learning.prompting.windows import Window
from tests.support.learning_cases import PLAN

SHAPE = (5, 60, 80)
FIRST_LESION, SECOND_LESION, OTHER_LABEL = np.s_[10:20, 10:20], np.s_[10:20, 24:30], np.s_[20:26, 10:20]


def create_constant_segmenter(logit):
    """Return a segmenter whose network outputs `logit` at every pixel, and its prepared image."""
    weights = initialise_click_model(PLAN, 0).weights
    weights["head.weight"][:], weights["head.bias"][:] = 0, logit / HEAD_GAIN
    segmenter = ClickSegmenter(Model(PLAN, weights))
    return segmenter, segmenter.prepare_image(np.zeros(SHAPE), (4.0, 0.7, 0.5))


@pytest.fixture
def labels():
    labels = np.zeros(SHAPE[1:], dtype=np.uint8)
    labels[FIRST_LESION], labels[SECOND_LESION], labels[OTHER_LABEL] = 1, 1, 2
    labels.flags.writeable = False
    return labels


def test_negative_click_removes_only_its_own_lesion(labels):
    segmenter, image = create_constant_segmenter(-9)
    expected = labels.copy()
    expected[FIRST_LESION] = 0
    assert np.array_equal(segmenter.apply_click(image, 2, labels, 1, [Click(15, 15, False)]), expected)


def test_positive_click_keeps_other_labels_protected_pixels_and_earlier_clicks(labels):
    segmenter, image = create_constant_segmenter(9)
    protected = np.zeros(labels.shape, dtype=bool)
    protected[5:8] = True
    clicks = [Click(15, 22, False), Click(12, 21, True)]
    result = segmenter.apply_click(image, 2, labels, 1, clicks, protected)
    assert result[12, 21] == result[30, 15] == 1
    assert result[15, 22] == 0
    assert not result[:8].any()  # the protected rows also disconnect those above them
    assert np.array_equal(result[labels > 0], labels[labels > 0])


def test_positive_click_on_another_label_takes_only_its_unprotected_pixels(labels):
    segmenter, image = create_constant_segmenter(9)
    protected = np.zeros(labels.shape, dtype=bool)
    protected[24:] = True
    result = segmenter.apply_click(image, 2, labels, 1, [Click(21, 15, True)], protected)
    assert (result[20:24, 10:20] == 1).all()
    assert (result[24:26, 10:20] == 2).all()


@pytest.mark.parametrize(
    ("logit", "click"),
    [
        (-30, Click(0, 79, True)),
        (-9, Click(40, 40, True)),
        (9, Click(15, 15, False)),
        (30, Click(10, 10, False)),
    ],
)
def test_click_that_network_contradicts_changes_its_own_pixel(labels, logit, click):
    segmenter, image = create_constant_segmenter(logit)
    result = segmenter.apply_click(image, 0, labels, 1, [click])
    assert np.argwhere(result != labels).tolist() == [list(click.pixel)]


def test_negative_click_outside_the_label_changes_nothing(labels):
    segmenter, image = create_constant_segmenter(-9)
    assert np.array_equal(segmenter.apply_click(image, 2, labels, 1, [Click(22, 15, False)]), labels)


def test_box_replaces_only_the_lesion_that_it_encloses(labels):
    segmenter, image = create_constant_segmenter(9)
    expected = labels.copy()
    expected[FIRST_LESION] = 0
    expected[12:20, 8:25] = 1
    assert np.array_equal(segmenter.apply_box(image, 2, labels, 1, Box(12, 8, 19, 24)), expected)


def test_propagation_stops_at_fixed_slices_and_keeps_protected_pixels(labels):
    segmenter, image = create_constant_segmenter(9)
    stack = np.zeros(SHAPE, dtype=np.uint8)
    stack[2], stack[4, 12, 12] = labels, 2
    protected = np.zeros(SHAPE, dtype=bool)
    protected[3, 15, 15] = True
    proposals = segmenter.propagate_lesion(image, 2, stack, 1, (15, 15), protected, fixed_slices={1})
    assert set(proposals) == {3, 4}
    assert (proposals[3][14, 14], proposals[3][15, 15], proposals[4][12, 12]) == (1, 0, 2)


def test_propagation_keeps_the_draft_where_it_finds_no_continuation(labels):
    segmenter, image = create_constant_segmenter(-9)
    assert segmenter.propagate_lesion(image, 2, np.stack([labels] * 5), 1) == {}


def test_invalid_prompts_are_rejected(labels):
    segmenter, image = create_constant_segmenter(0)
    with pytest.raises(InvalidInputError, match="outside the slice"):
        segmenter.apply_click(image, 2, labels, 1, [Click(-1, 3, True)])
    with pytest.raises(InvalidInputError, match="slice index"):
        segmenter.apply_click(image, 5, labels, 1, [Click(1, 3, True)])
    with pytest.raises(InvalidInputError, match="edited by hand"):
        segmenter.apply_click(image, 2, labels, 1, [Click(15, 15, False)], labels > 0)
    with pytest.raises(InvalidInputError, match="top <= bottom"):
        segmenter.apply_box(image, 2, labels, 1, Box(9, 1, 2, 3))
    with pytest.raises(InvalidInputError, match="no contour"):
        segmenter.propagate_lesion(image, 2, np.stack([labels] * 5), 1, (0, 0))


@pytest.mark.parametrize("grid", [(60, 80), (42, 40), (150, 200)])
@pytest.mark.parametrize("region", [np.s_[0:9, 0:14], np.s_[20:55, 41:80]])
def test_window_round_trip_preserves_position(grid, region):
    mask = np.zeros(SHAPE[1:], dtype=bool)
    mask[region] = True
    window = Window.from_mask(grid, mask)
    assert np.array_equal(window.paste_pixels(window.extract_pixels(mask), mask.shape) > 0.4, mask)
