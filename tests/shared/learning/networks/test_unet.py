import numpy as np
import pytest
import torch
from torch import nn

from shared.core.errors import SfadaError
from shared.learning.config.plan import Model, Plan
from shared.learning.networks.base import fold_batch_norm
from shared.learning.networks.registry import initialise_model, load_network
from shared.learning.networks.unet import UNet
from tests.support.learning_cases import PLAN, has_same_weights

CPU = torch.device("cpu")


def test_paper_network_has_published_parameter_count_and_dropout():
    network = UNet(Plan(2))
    assert sum(parameter.numel() for parameter in network.parameters()) == 1_944_034
    rates = [module.p for module in network.modules() if isinstance(module, nn.Dropout) and module.p]
    assert rates == [0.05, 0.1, 0.2, 0.3, 0.5]


@pytest.mark.parametrize("plan", [Plan(3), PLAN])
def test_folding_batch_norm_preserves_output(plan):
    network = load_network(initialise_model(plan, 0), CPU)
    images = torch.randn(4, plan.input_channel_count, 32, 48, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        network.train()(3 * images + 1)  # updates the running statistics
        expected = network.eval()(images)
        assert [level.shape[1] for level in network.encode_levels(images)] == [16, 32, 64, 128, 256]
    folded = fold_batch_norm(network)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), expected, atol=1e-4, rtol=1e-4)


def test_initial_weights_depend_only_on_seed():
    assert has_same_weights(initialise_model(PLAN, 1), initialise_model(PLAN, 1))
    assert not has_same_weights(initialise_model(PLAN, 1), initialise_model(PLAN, 2))


def test_load_network_rejects_mismatched_or_non_finite_weights():
    weights = initialise_model(Plan(2), 0).weights
    with pytest.raises(SfadaError, match=r"head\.bias"):
        load_network(Model(Plan(3), weights), CPU)
    with pytest.raises(SfadaError, match="not finite"):
        load_network(Model(Plan(2), weights | {"head.bias": np.full(2, np.nan, dtype=np.float32)}), CPU)
