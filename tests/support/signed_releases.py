"""Valid, signed releases of untrained networks."""

from typing import get_args

import numpy as np

from shared.core.identifiers import generate_id
from shared.learning.config.options import Projection
from shared.learning.config.plan import Plan
from shared.learning.networks.registry import initialise_model
from shared.release.bundle import create_bundle
from source_site.publishing import releases
from source_site.tables import Release
from tests.shared.release.test_bundle import create_description


def publish_untrained_release(
    site, labels=({"name": "GTV", "value": 1},), release_id=None, plan=None, **fields
):
    """Sign and publish a randomly initialised network, and return its bundle."""
    plan = plan or Plan(classes=len(labels) + 1)
    description = create_description(
        id=release_id or generate_id("release"), plan=plan, labels=labels, **fields
    )
    references = {projection: np.ones((1, 256), np.float32) for projection in get_args(Projection)}
    weights = initialise_model(plan, int(description.id[-6:], 16)).weights
    bundle = create_bundle(description, weights, references, site.signing_key_file.read_bytes())
    bundle.save(site.get_release_directory(description.id))
    with site.db.write() as session:
        session.add(Release(id=description.id, manifest=bundle.manifest, seed=0, annotation_versions={}))
    releases.publish_release(site, "admin", description.id)
    return bundle
