"""A target site with known drafts and a click model of constant output, so that no training is needed.

If the model predicts background, a positive click adds exactly its pixel, a negative click removes the whole
lesion, and a box is filled. If it predicts foreground, a lesion propagates through every slice.
"""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from sfada.server import launcher
from shared.core.identifiers import generate_id
from shared.learning.config.plan import Plan
from shared.learning.networks.registry import initialise_model
from shared.learning.prompting.network import initialise_click_model
from shared.release.bundle import create_bundle
from shared.service.integrity import store_file
from shared.service.schemas.cases import ImportOptions
from shared.service.storage import masks
from shared.service.storage.tables import FIRST_TASK_ID
from target_site.registry.label_sync import sync_site_labels
from target_site.tables import ModelRow, QueueItem, Release, Round
from tests.shared.release.test_bundle import SIGNING_KEY, create_description
from tests.support.running_site import start_site
from tests.support.system.processes import wait_until

SHAPE = (5, 40, 48)  # slices, rows, columns
REQUESTED_SLICES = [1, 3]
DRAFT = np.zeros(SHAPE, np.uint8)
DRAFT[1:4, 6:14, 6:14], DRAFT[1:4, 28:34, 6:12], DRAFT[1, 28:32, 36:42] = 1, 2, 2
LABELS = [{"name": "GTVp", "value": 1}, {"name": "GTVn", "value": 2}]

_image_seeds = itertools.count()


@dataclass
class QueuedCase:
    item_id: str
    case_id: str
    image_path: Path


def add_release(site, prediction="background", task_id=FIRST_TASK_ID, channel_names=()):
    """Store a release whose click model outputs `prediction`. With None, it has no click model."""
    plan, click_weights = Plan(classes=len(LABELS) + 1, channel_names=channel_names), None
    if prediction:
        click_weights = dict(initialise_click_model(plan, 0).weights)
        click_weights["head.weight"] = np.zeros_like(click_weights["head.weight"])
        bias = -2 if prediction == "background" else 2
        click_weights["head.bias"] = np.full_like(click_weights["head.bias"], bias)
    description = create_description(
        id=generate_id("release"),
        plan=plan,
        labels=LABELS,
        acquisition={"plane": "axial", "channel_names": channel_names},
    )
    references = {"foreground": np.ones((3, 256), np.float32)}
    weights = initialise_model(plan, 0).weights
    bundle = create_bundle(description, weights, references, SIGNING_KEY, click_weights=click_weights)
    release = Release(id=description.id, manifest=bundle.manifest, task_id=task_id)
    model = ModelRow(id=generate_id("model"), release=release, kind="source")
    with site.db.write() as session:
        session.add(model)
        sync_site_labels(session, task_id, None)
        for name, content in bundle.files.items():
            store_file(site, session, site.get_release_directory(release.id) / name, content)
    return model


def withdraw_release(site, model):
    with site.db.write() as session:
        session.get(Release, model.release_id).withdrawn = True


@contextmanager
def use_release(site, prediction):
    """Make a new release the latest one for the duration of the context."""
    model = add_release(site, prediction)
    try:
        yield model
    finally:
        withdraw_release(site, model)


def queue_case(target, orientation="LPS"):
    """Import an axial image whose axes are stored in `orientation`, and queue it with DRAFT."""
    seed = next(_image_seeds)
    image = sitk.GetImageFromArray(np.random.default_rng(seed).integers(100, 900, SHAPE, dtype=np.int16))
    image.SetSpacing((1.5, 2.0, 6.0))
    image.SetOrigin((-30.0, 12.0, 40.0))
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path := target.root / f"patient{seed}.nii.gz")
    return queue_image(target, path, target.model, DRAFT, REQUESTED_SLICES)


def queue_image(target, path, model, draft, requested_slices):
    """Import the file at `path` into the task of `model`, and queue it with `draft`."""
    site, options = target.opened_site, ImportOptions(task=model.task_id)
    case_id = target.admin.upload_cases(path, options=options).cases[0].id
    counts = {"slices": len(requested_slices), "cases": 1, "pool_slices": len(draft)}
    selection_round = Round(
        id=generate_id("round"),
        release_id=model.release_id,
        method="random",
        unit="slice",
        embedding={},
        **counts,
    )
    item = QueueItem(
        id=generate_id("item"),
        round=selection_round,
        case_id=case_id,
        wanted={"source-like": requested_slices},
        slice_count=len(requested_slices),
        draft_model_id=model.id,
    )
    with site.db.write() as session:
        session.add(item)
        store_file(site, session, site.get_contour_path(case_id, item.id), masks.encode_stack(draft))
    return QueuedCase(item.id, case_id, path)


def read_in_lps(path):
    """Return a file's voxels as (superior, posterior, left), by their physical positions."""
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def download_latest_annotation(target, case, directory):
    annotation = target.admin.list_annotations(case.case_id)[-1]
    return read_in_lps(target.admin.download_annotation(annotation.id, directory))


def keep_requested_slices(classes):
    return np.where(np.isin(np.arange(len(classes)), REQUESTED_SLICES)[:, None, None], classes, 0)


@contextmanager
def start_click_site(directory, is_supervised=False):
    """Start the API and the inference process: both by `serve`, or separately and without a worker."""
    with (
        start_site("target", directory, api_only=not is_supervised) as target,
        launcher.open_site(launcher.load_settings("target", target.site.data)) as target.opened_site,
    ):
        if not is_supervised:
            target.inference_process = target.site.spawn_command("inference")
        target.model = add_release(target.opened_site)
        wait_until((target.site.data / "inference.sock").exists)
        yield target
