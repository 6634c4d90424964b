"""The networks that a plan can name. A release has no code, so a target builds only these."""

from collections.abc import Callable

import torch

from shared.learning.config.plan import Architecture, Model, Plan
from shared.learning.networks.base import (
    LOG_EXPONENT_NAME,
    SegmentationNetwork,
    extract_weights,
    load_weights,
)
from shared.learning.networks.resnet import ResNetUNet
from shared.learning.networks.unet import UNet

NETWORKS: dict[Architecture, Callable[[Plan], SegmentationNetwork]] = {
    "paper": UNet,
    "light": UNet,
    "resnet18": ResNetUNet,
}


def initialise_model(plan: Plan, seed: int) -> Model:
    """Return a model with seeded random weights, without changing the global random state."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Model(plan, extract_weights(NETWORKS[plan.architecture](plan)))


def load_network(model: Model, device: torch.device) -> SegmentationNetwork:
    with torch.device("meta"):
        network = NETWORKS[model.plan.architecture](model.plan)
        if LOG_EXPONENT_NAME in model.weights:
            network.log_input_exponent = torch.empty(1)
    return load_weights(network, model.weights, device)
