"""Fixtures shared by the tests of the learning package and of the study's baselines."""

from dataclasses import replace

import pytest
from threadpoolctl import threadpool_limits

from shared.learning.config.context import RunContext
from shared.learning.source.pipeline import train_source
from tests.support.learning_cases import create_phantom


@pytest.fixture(autouse=True, scope="module")
def single_thread():
    """Limit computation to one thread, because a second one slows small networks on a loaded machine."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def context(tmp_path):
    return RunContext(tmp_path / "cache", device="cpu")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Train a source model on eight phantoms."""
    context = RunContext(tmp_path_factory.mktemp("source"), steps=120, device="cpu")
    with threadpool_limits(1):
        return train_source([create_phantom(seed) for seed in range(8)], 2, context)


@pytest.fixture
def organ_source(source):
    """`source`, with a plan that declares fixed anatomy."""
    return replace(source, model=replace(source.model, plan=replace(source.model.plan, fixed_anatomy=True)))
