"""The files that a target's releases, models, rounds, queue items and predictions reference."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.numpy
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.release.manifest import CLICK_WEIGHTS, SIGNATURE, WEIGHTS
from shared.service.integrity import StoredFile
from shared.service.maintenance.stored_files import RESTORE_REMEDY, get_release_files, validate_mask_archive
from target_site.tables import EvaluatedCase, ModelRow, Prediction, QueueItem, Release, Round

if TYPE_CHECKING:
    from target_site.site import TargetSite

PULL_REMEDY = "Pull the release again."
MODEL_REMEDY = "Restore a backup, or activate another model and delete this one."


def get_release_file(site: TargetSite, release: Release, name: str) -> StoredFile:
    """Return the file `name` of a pulled release."""
    return get_release_files(site, release.manifest, release.id, PULL_REMEDY)[name]


def get_weights_file(site: TargetSite, model: ModelRow) -> StoredFile:
    """Return a model's weights file. The model's session must be open."""
    owner = f"the weights of {model.id}"
    if model.kind == "source":
        return get_release_files(site, model.release.manifest, owner, PULL_REMEDY)[WEIGHTS]
    return StoredFile(site.get_weights_path(model), owner, MODEL_REMEDY, _validate_safetensors)


def get_click_weights_file(site: TargetSite, model: ModelRow) -> StoredFile | None:
    """Return the click model's file: an adapted model's own, or else its release's. None if there is none."""
    if not model.release.manifest.has_click_model:
        return None
    if model.kind != "adapted":
        return get_release_file(site, model.release, CLICK_WEIGHTS)
    path = site.get_weights_path(model).with_stem(f"{model.id}-clicks")
    return StoredFile(path, f"the click model of {model.id}", MODEL_REMEDY, _validate_safetensors)


def get_draft_model_file(site: TargetSite, round_id: str) -> StoredFile:
    """Return the file of a round's recalibrated weights, which is optional."""
    owner = f"the draft model of {round_id}"
    return StoredFile(
        site.get_draft_model_path(round_id), owner, RESTORE_REMEDY, _validate_safetensors, is_optional=True
    )


def get_draft_file(site: TargetSite, case_id: str, item_id: str) -> StoredFile:
    """Return a queue item's draft file, which is absent until a job has generated it."""
    return StoredFile(
        site.get_contour_path(case_id, item_id),
        f"the draft {item_id} of {case_id}",
        "Download the draft to have it generated again.",
        validate_mask_archive,
        is_optional=True,
    )


def get_prediction_file(site: TargetSite, case_id: str, prediction_id: str) -> StoredFile:
    """Return a prediction's mask file."""
    return StoredFile(
        site.get_contour_path(case_id, prediction_id),
        f"{prediction_id} of {case_id}",
        "Run predict on the case again, or delete the prediction.",
        validate_mask_archive,
    )


def get_overlay_files(site: TargetSite, row: EvaluatedCase) -> list[StoredFile]:
    """Return the image file of each of `row.overlays`."""
    return [
        StoredFile(
            site.get_case_directory(row.case_id) / f"{row.evaluation_id}-{index}.png",
            f"an overlay of {row.case_id} in {row.evaluation_id}",
            "Delete the evaluation, and run it again.",
        )
        for index in range(len(row.overlays))
    ]


def iter_target_files(site: TargetSite, session: Session) -> Iterator[StoredFile]:
    """Yield every file that a row of the target's own tables references."""
    for model in session.scalars(select(ModelRow)).all():
        yield get_weights_file(site, model)
        if model.kind == "adapted" and (click_file := get_click_weights_file(site, model)):
            yield click_file
    for release in session.scalars(select(Release)).all():
        files = get_release_files(site, release.manifest, release.id, PULL_REMEDY)
        yield from (file for name, file in files.items() if name != WEIGHTS)
        yield StoredFile(site.get_release_directory(release.id) / SIGNATURE, release.id, PULL_REMEDY)
    for round_id in session.scalars(select(Round.id)).all():
        yield get_draft_model_file(site, round_id)
    for case_id, item_id in session.execute(select(QueueItem.case_id, QueueItem.id)).all():
        yield get_draft_file(site, case_id, item_id)
    for case_id, prediction_id in session.execute(select(Prediction.case_id, Prediction.id)).all():
        yield get_prediction_file(site, case_id, prediction_id)
    for row in session.scalars(select(EvaluatedCase)).all():
        yield from get_overlay_files(site, row)


def _validate_safetensors(path: Path) -> None:
    safetensors.numpy.load_file(path)
