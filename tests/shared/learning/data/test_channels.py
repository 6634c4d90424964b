from dataclasses import replace

import numpy as np
import pytest
import torch

from shared.core.errors import InvalidInputError
from shared.learning.config.channels import COLOUR_CHANNELS, match_channels
from shared.learning.config.context import RunContext
from shared.learning.data.augment import augment_batch
from shared.learning.data.preprocess import gather_inputs, prepare_image
from shared.learning.data.sampler import Batch
from shared.learning.inference.segmenter import Segmenter
from shared.learning.source.pipeline import train_source
from shared.learning.source.planning import collect_channel_names
from tests.support.learning_cases import PLAN, SPACING, create_phantom

SEQUENCE_PLAN = replace(PLAN, channel_names=("T1", "T1c", "T2"))


def create_multi_channel_phantom(seed, channel_names):
    case = create_phantom(seed)
    image = np.stack([case.load_image() ** (1 + index / 4) for index in range(len(channel_names))])
    return replace(case, load_image=lambda: image, channel_names=channel_names)


def test_channels_match_by_name_and_a_missing_one_is_zero():
    image = create_multi_channel_phantom(0, SEQUENCE_PLAN.channel_names).load_image()
    complete = prepare_image(image, SPACING, SEQUENCE_PLAN, SEQUENCE_PLAN.channel_names)
    partial = prepare_image(image[[2, 0]], SPACING, SEQUENCE_PLAN, ("t2", "T1"))
    assert np.array_equal(partial[:, [0, 2]], complete[:, [0, 2]]) and not partial[:, 1].any()
    assert np.array_equal(complete[:, 2:], prepare_image(image[2], SPACING, PLAN))


@pytest.mark.parametrize(
    ("image_names", "plan"), [((), SEQUENCE_PLAN), (("FLAIR",), SEQUENCE_PLAN), (COLOUR_CHANNELS, PLAN)]
)
def test_image_without_a_matching_channel_is_rejected(image_names, plan):
    with pytest.raises(InvalidInputError, match="The model reads"):
        match_channels(image_names, plan)


def test_one_channel_model_accepts_another_sequence():
    assert match_channels(("FLAIR",), replace(PLAN, channel_names=("T1c",))) == [0]


def test_network_input_groups_context_slices_by_channel():
    slices = np.arange(15).reshape(5, 3, 1, 1)
    inputs = gather_inputs(slices, np.array([2]), (5.0, 1, 1), SEQUENCE_PLAN)
    assert inputs.ravel().tolist() == [3, 6, 9, 4, 7, 10, 5, 8, 11]


def test_channel_dropout_keeps_one_present_channel_and_never_fills_a_missing_one():
    torch.manual_seed(0)
    images, masks = torch.ones(200, 9, 40, 40), torch.zeros(200, 1, 40, 40, dtype=torch.uint8)
    images[:, 3:6] = 0
    windows = Batch(images, masks, torch.ones(200, 1, dtype=torch.bool), masks)
    is_present = augment_batch(windows, SEQUENCE_PLAN, "any-tumour").images.reshape(200, 3, -1).any(dim=2)
    assert is_present.any(dim=1).all() and not is_present[:, 1].any()
    assert 0.7 < is_present[:, [0, 2]].float().mean() < 0.9


@pytest.mark.parametrize(
    ("names_by_case", "expected"),
    [([("T2",), ("T1", "t2")], ("T1", "t2")), ([("T1",), ("T2",)], ()), ([("T1",), ()], ("T1",))],
)
def test_plan_collects_the_channels_of_all_cases(names_by_case, expected):
    cases = [replace(create_phantom(0), channel_names=names) for names in names_by_case]
    assert collect_channel_names(cases) == expected


@pytest.mark.parametrize(
    ("channel_names", "intensity", "scored_channels"),
    [(("T1", "T2"), "tissue", {"T1", "T2"}), (COLOUR_CHANNELS, "colour", set())],
)
def test_source_trains_on_several_channels(tmp_path, channel_names, intensity, scored_channels):
    cases = [create_multi_channel_phantom(seed, channel_names) for seed in range(6)]
    context = RunContext(tmp_path, steps=1, network="light", device="cpu")
    result = train_source(cases, 2, context)
    assert (result.model.plan.channel_names, result.model.plan.intensity) == (channel_names, intensity)
    assert set(result.missing_channel_dice) == scored_channels
    assert Segmenter(result.model, "cpu").predict_case(cases[0], context).shape == cases[0].shape
