import numpy as np
import torch

from shared.learning.adaptation.batch_norm import recalibrate_batch_norm
from shared.learning.config.plan import Plan
from shared.learning.data.preprocess import prepare_image
from shared.learning.networks.registry import initialise_model, load_network
from tests.support.learning_cases import create_case


def test_2d_images_are_measured_as_one_batch(context):
    model = initialise_model(Plan(2, "light", "tissue", crop=32), seed=0)
    random = np.random.default_rng(0)
    cases = [create_case(random.random((1, 32, 32)) ** (1 + n / 4), key=str(n)) for n in range(16)]
    network = load_network(model, torch.device("cpu")).train()
    for module in network.modules():
        module.momentum = 1.0
    images = np.concatenate([prepare_image(case.load_image(), case.spacing, model.plan) for case in cases])
    network(torch.from_numpy(images).float())
    weights = recalibrate_batch_norm(model, cases, context).weights
    for name, expected in network.state_dict().items():
        if "running" in name:
            assert np.allclose(weights[name], expected, atol=1e-3), name
