from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shared.learning.config.channels import COLOUR_CHANNELS
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Plan
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.prompting.click_segmenter import ClickSegmenter
from shared.learning.prompting.prompts import Box, Click
from shared.learning.prompting.simulation import choose_click, iter_corrections
from shared.learning.prompting.training import train_click_model, tune_click_model
from tests.support.learning_cases import PLAN, create_phantom, has_same_weights, mark_reviewed_slices


@pytest.fixture(scope="module")
def click_model(tmp_path_factory):
    context = RunContext(tmp_path_factory.mktemp("clicks"), steps=240, device="cpu")
    return train_click_model(PLAN, [create_phantom(seed) for seed in range(4)], context)


def test_one_click_or_a_box_adds_a_missed_lesion(click_model, context):
    case, segmenter = create_phantom(9), ClickSegmenter(click_model)
    image, truth = segmenter.prepare_case(case, context), case.load_labels()[4]
    empty = np.zeros_like(truth)
    (clicked,) = iter_corrections(partial(segmenter.apply_click, image, 4), empty, truth, 1)
    rows, columns = np.nonzero(truth)
    boxed = segmenter.apply_box(image, 4, empty, 1, Box(rows.min(), columns.min(), rows.max(), columns.max()))
    assert compute_dice(clicked > 0, truth > 0) > 0.8
    assert compute_dice(boxed > 0, truth > 0) > 0.8


def test_propagation_ends_with_the_lesion(click_model, context):
    case, segmenter = create_phantom(9), ClickSegmenter(click_model)
    truth, labels = case.load_labels(), np.zeros(case.shape, dtype=np.uint8)
    labels[4] = truth[4]
    proposals = segmenter.propagate_lesion(segmenter.prepare_case(case, context), 4, labels, 1)
    assert set(proposals) == {3, 5, 6}
    assert compute_dice(proposals[5] > 0, truth[5] > 0) > 0.8


def test_tuning_is_reproducible_and_accepts_an_added_label(click_model, context):
    cases = [mark_reviewed_slices(create_phantom(0, classes=3), [0, 4]), create_phantom(1).drop_labels()]
    first, second = (tune_click_model(click_model, cases, replace(context, steps=4)) for _ in range(2))
    assert first.plan == click_model.plan
    assert has_same_weights(first, second)
    assert not has_same_weights(first, click_model)
    assert not list(context.cache_directory.glob("*/targets-*"))


@pytest.mark.parametrize(
    ("plan", "image_names"),
    [
        (replace(PLAN, channel_names=("T1", "T2", "FLAIR")), ("T2", "T1")),
        (Plan(2, "light", "colour", crop=64, channel_names=COLOUR_CHANNELS), COLOUR_CHANNELS),
        (Plan(2, crop=32), ()),
    ],
)
def test_every_kind_of_plan_trains_and_answers_a_click(plan, image_names, context):
    phantom = create_phantom(0)
    pixels = np.stack([phantom.load_image()] * (len(image_names) or 1))
    case = replace(phantom, load_image=lambda: pixels, channel_names=image_names)
    segmenter = ClickSegmenter(train_click_model(plan, [case], replace(context, steps=4)))
    image = segmenter.prepare_image(pixels, case.spacing, image_names)
    result = segmenter.apply_click(image, 4, np.zeros((32, 32), np.uint8), 1, [Click(9, 20, True)])
    assert result[9, 20] == 1


def test_simulated_click_is_at_the_centre_of_the_thickest_error():
    truth, mask = np.zeros((2, 30, 30), dtype=bool)
    truth[2:5, 2:28], mask[10:17, 20:27] = True, True
    assert choose_click(mask, truth) == Click(13, 23, False)
    assert choose_click(mask & truth, truth).is_positive
    assert choose_click(truth, truth) is None
