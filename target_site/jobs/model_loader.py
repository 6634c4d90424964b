"""Loading of stored models for inference and training."""

from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from shared.learning.config import plan
from shared.learning.heal.pipeline import attach_heal_postprocessor
from shared.learning.heal.plan import Generator
from shared.release.manifest import GENERATOR
from shared.service.integrity import get_verified_path
from target_site.site import TargetSite
from target_site.stored_files import get_click_weights_file, get_release_file, get_weights_file
from target_site.tables import ModelRow, Release


def load_model(site: TargetSite, model: ModelRow) -> plan.Model:
    """Load the model's verified weights and its post-processor. The row's session must be open."""
    weights = safetensors.numpy.load_file(get_verified_path(site, get_weights_file(site, model)))
    network = plan.Model(model.release.manifest.plan, weights)
    return attach_postprocessor(site, network, model.release, model.settings)


def load_click_model(site: TargetSite, model: ModelRow) -> plan.Model | None:
    """Load the model's verified click model, or None if its release has none. The session must be open."""
    file = get_click_weights_file(site, model)
    if file is None:
        return None
    return plan.Model(model.release.manifest.plan, safetensors.numpy.load_file(get_verified_path(site, file)))


def attach_postprocessor(
    site: TargetSite, network: plan.Model, release: Release, settings: Mapping[str, Any]
) -> plan.Model:
    """Return `network` with a HEAL post-processor if `settings` has `heal_steps`, or else unchanged."""
    if not (steps := settings.get("heal_steps")):
        return network
    generator = None
    if entry := release.manifest.generator:
        weights = safetensors.numpy.load_file(
            get_verified_path(site, get_release_file(site, release, GENERATOR))
        )
        generator = Generator(entry.plan, weights)
    return attach_heal_postprocessor(network, steps, generator, site.settings.device)
