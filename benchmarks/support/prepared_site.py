"""A running target site with an active model, for benchmarks that use the REST API."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from benchmarks.arrays import create_case
from sfada.demo.phantoms import write_phantoms
from shared.core.identifiers import generate_id
from shared.imaging.files.nifti import write_nifti
from shared.imaging.ingest.datasets import read_dataset
from shared.imaging.ingest.readers import read_scan
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model, Plan
from shared.learning.config.recipe import RECIPES
from shared.learning.data.cache import TargetStore
from shared.learning.data.sampler import SliceSampler
from shared.learning.networks.registry import initialise_model
from shared.learning.source.pipeline import SOURCE_STAGE, project_cases
from shared.learning.source.planning import CONTEXT_MM
from shared.learning.source.references import compute_references
from shared.learning.training.loop import train_model
from shared.learning.training.loss import compute_supervised_loss
from shared.release import signing
from shared.release.bundle import Bundle, create_bundle
from shared.release.invitation import Invitation
from shared.release.manifest import ReleaseDescription
from tests.support.running_site import RunningSite, start_site

PATIENT_COUNT, STEP_COUNT = 6, 200


@contextmanager
def start_target_with_model(pixel_mm: float) -> Iterator[tuple[RunningSite, Path]]:
    """Yield a running target site with an active model, and a temporary directory."""
    _, archive, public_key = build_trained_release(pixel_mm)
    with tempfile.TemporaryDirectory() as name, start_site("target", Path(name), threads=None) as target:
        directory = Path(name)
        (directory / "release.zip").write_bytes(archive)
        unused_url = f"http://127.0.0.1:{target.site.publisher_port}"
        target.admin.connect_source(Invitation(url=unused_url, token="unused", public_key=public_key))
        pull_result = target.admin.wait_for_job(
            target.admin.upload_release(directory / "release.zip").id
        ).result
        target.admin.activate_model(pull_result["model_id"])
        yield target, directory


def merge_labels(phantom_directory: Path) -> None:
    """Rewrite the label files with one label, as the benchmark model has."""
    for file in phantom_directory.glob("labels/*"):
        label_map = read_scan(file)
        file.write_bytes(write_nifti(label_map.voxels.clip(max=1), label_map.grid, "", "", compress=True))


@cache
def build_trained_release(pixel_mm: float) -> tuple[Model, bytes, str]:
    """Return a trained model, its release archive and the public key that verifies the archive."""
    key = signing.generate_signing_key()
    with tempfile.TemporaryDirectory() as directory:
        model, bundle = _train_and_bundle(Path(directory), pixel_mm, key)
    return model, bundle.to_archive(), signing.derive_public_key(key)


def _train_and_bundle(directory: Path, pixel_mm: float, key: bytes) -> tuple[Model, Bundle]:
    """Train briefly on phantoms, because post-processing time is realistic only for plausible masks."""
    write_phantoms(directory / "cohort", "target", train=PATIENT_COUNT, test=0, seed=0)
    cases = [
        _load_case(case.name, case.image, case.label) for case in read_dataset(directory / "cohort").cases
    ]
    plan = Plan(2, "light", "tissue", pixel_mm, 96, CONTEXT_MM, mirror=True, refine=True)
    recipe, context = replace(RECIPES["fast"].source, steps=STEP_COUNT), RunContext(directory / "cache")
    with TargetStore(plan, context) as store:
        sampler = SliceSampler(plan, recipe, [store.add_annotated_case(case) for case in cases])
        model = train_model(
            initialise_model(plan, 0), recipe, sampler, compute_supervised_loss, context, SOURCE_STAGE
        )
    vectors, patients = project_cases(model, cases, context)
    references = {name: compute_references(array, patients, 0) for name, array in vectors.items()}
    description = ReleaseDescription(
        id=generate_id("release"),
        created=datetime.now(UTC).date(),
        plan=plan,
        labels=[{"name": "GTV", "value": 1}],
        acquisition={"plane": "axial"},
        recipe="fast",
        training_patients=PATIENT_COUNT,
        validation_patients=0,
        validation_dice={"GTV": None},
        patients_per_reference={name: reference.patients for name, reference in references.items()},
    )
    return model, create_bundle(
        description, model.weights, {name: reference.vectors for name, reference in references.items()}, key
    )


def _load_case(name: str, image_file: Path, label_file: Path) -> Case:
    scan = read_scan(image_file)
    image, labels = (scan.grid.to_stack(volume.voxels) for volume in (scan, read_scan(label_file)))
    # The benchmark model has one label: the union of the primary and the nodes.
    return create_case(name, name, image, labels.clip(max=1), scan.grid.stack_spacing)
