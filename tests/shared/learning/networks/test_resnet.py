import numpy as np
import pytest
import timm
from safetensors.torch import save_file

from shared.core.errors import InvalidInputError
from shared.learning.config.channels import COLOUR_CHANNELS
from shared.learning.config.plan import Plan
from shared.learning.inference.segmenter import Segmenter
from shared.learning.networks.registry import initialise_model
from shared.learning.networks.resnet import ENCODER_FILE, ENCODER_NAME, load_pretrained_encoder

PLAN = Plan(2, "resnet18", "colour", crop=48, channel_names=COLOUR_CHANNELS)


def test_encoder_from_a_directory_fits_the_network(tmp_path):
    expected = timm.create_model(ENCODER_NAME).state_dict()
    save_file(expected, tmp_path / ENCODER_FILE)
    model, encoder = initialise_model(PLAN, 0), load_pretrained_encoder(PLAN, tmp_path)
    assert set(encoder) == {name for name in model.weights if name.startswith("encoder.")}
    assert np.array_equal(encoder["encoder.layer4.1.conv2.weight"], expected["layer4.1.conv2.weight"])
    model.weights.update(encoder)
    labels = Segmenter(model, "cpu").predict_labels(
        np.ones((3, 1, 30, 40), dtype=np.uint8), (1, 1, 1), channel_names=COLOUR_CHANNELS
    )
    assert labels.shape == (1, 30, 40)


@pytest.mark.parametrize("content", [None, b"not a safetensors file"])
def test_unreadable_encoder_names_the_setting(tmp_path, content):
    if content:
        (tmp_path / ENCODER_FILE).write_bytes(content)
    with pytest.raises(InvalidInputError, match="SFADA_ENCODER_DIRECTORY"):
        load_pretrained_encoder(PLAN, tmp_path)
