from dataclasses import replace

import pytest

from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN, create_phantom


@pytest.fixture(params=["light", "paper"])
def random_model(request):
    return initialise_model(replace(PLAN, architecture=request.param), seed=0)


@pytest.fixture
def guarded_case():
    """A case that claims to be annotated, and fails the test if its labels are loaded."""
    return replace(create_phantom(20), load_labels=lambda: pytest.fail("The target labels were read"))
