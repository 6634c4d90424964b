"""The worklist as MONAI Label's samples: the server's description, the next sample and its image."""

import secrets
from importlib.metadata import version
from typing import Any

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import NotFoundError, UnauthenticatedError
from shared.imaging.files.nifti import write_nifti
from shared.imaging.model.grid import RAS_TO_LPS
from shared.imaging.model.provenance import ProvenanceTag
from shared.service import audit
from shared.service.auth.accounts import is_disabled
from shared.service.cases.downloads import Download
from shared.service.cases.records import load_case_scan
from shared.service.cases.tasks import get_tasks
from shared.service.storage.database import count_rows, get_row
from shared.service.storage.tables import CaseRow, TaskRow
from target_site.annotation import queue
from target_site.monai_label.geometry import SlicerGeometry
from target_site.monai_label.handles import HandleStore
from target_site.monai_label.messages import FRAME_SEGMENT, STRATEGY, describe_models
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import QueueItem, Release


def count_samples(site: TargetSite) -> dict[str, int]:
    """Return the `total` of open and done queue items, and the number that are `completed`."""
    with site.db.read() as session:
        open_count, done_count = (
            count_rows(session, select(QueueItem).filter_by(state=state)) for state in ("open", "done")
        )
    return {"total": open_count + done_count, "completed": done_count}


def get_strategies(session: Session) -> dict[str, TaskRow]:
    """Return each task by the name of its strategy, which is the plugin's only way to choose a worklist."""
    tasks = get_tasks(session)
    return {STRATEGY if len(tasks) == 1 else f"{STRATEGY}: {task.name}": task for task in tasks}


def _resolve_strategy(strategies: dict[str, TaskRow], strategy: str) -> TaskRow:
    for name, task in strategies.items():
        if strategy in (name, name.replace(" ", "+")):  # the client applies form encoding to the path
            return task
    raise NotFoundError(f"The strategy must be one of: {', '.join(strategies)}. Connect again to list them.")


def describe_server(site: TargetSite) -> dict[str, Any]:
    """Return the response of `/info/`.

    The plugin creates its segments from `labels` before it knows a sample, so they cover every release.
    """
    with site.db.read() as session:
        releases = session.scalars(select(Release).order_by(Release.created.desc()))
        names = [label.name for release in releases for label in get_release_labels(session, release)]
        strategies = get_strategies(session)
    label_names = list(dict.fromkeys([*names, FRAME_SEGMENT]))
    return {
        "name": "sfada",
        "description": "Contour the framed slices of each case on the worklist.",
        "version": version("sfada"),
        "labels": label_names,
        "models": describe_models(label_names),
        "strategies": {name: {"description": "The next case on this worklist"} for name in strategies},
        "trainers": {},
        "train_stats": {},
        "scoring": {},
        "datastore": count_samples(site),
    }


def claim_sample(site: TargetSite, actor: str, handles: HandleStore, strategy: str) -> dict[str, str]:
    """Claim and describe `actor`'s current or next item of the strategy's task, or return `{}` if none."""
    with site.db.read() as session:
        strategies = get_strategies(session)
    task = _resolve_strategy(strategies, strategy)
    try:
        item = queue.resume_or_claim_next_item(site, actor, task.id)
    except queue.TakeoverRequiredError:
        raise
    except NotFoundError:
        return {}
    with site.db.read() as session:
        case = get_row(session, CaseRow, item.case_id)
    positions = format_slice_positions(case, [entry.index for entry in item.slices])
    # Two tasks can have the same image and the same label names.
    subject = case.patient if len(strategies) == 1 else f"{case.patient} ({task.name})"
    return {
        "id": handles.issue_handle(actor, item.id),
        # Slicer would reuse a cached file of the same name, and leave the handle valid.
        "name": f"{case.id}-{secrets.token_hex(4)}.nii.gz",
        # The plugin displays this field as the volume's name, in its panel and in each slice view.
        "PatientID": f"{subject}: review {positions}",
    }


def format_slice_positions(case: CaseRow, slice_indices: list[int]) -> str:
    """Format slices as Slicer's K indices with their RAS positions: "K=3 (S 12.0 mm), K=7 (S 32.0 mm)"."""
    if not case.grid.has_spacing:
        return "K=0"
    axis = case.grid.patient_axes[case.grid.slice_axis]
    positions = (
        round(case.grid.get_slice_position(index) * RAS_TO_LPS[axis, axis], 1) for index in slice_indices
    )
    return ", ".join(
        f"K={index} ({'RAS'[axis]} {position + 0.0:.1f} mm)"
        for index, position in zip(slice_indices, positions, strict=True)
    )


def export_sample_image(site: TargetSite, handles: HandleStore, handle: str) -> Download:
    """Redeem `handle`, audit the download under its owner, and return the image on Slicer's grid."""
    grant = handles.redeem_handle(handle)
    with site.db.write() as session:
        item = get_row(session, QueueItem, grant.item_id)
        if item.claimed_by != grant.actor or is_disabled(session, grant.actor):
            raise UnauthenticatedError("The claim of this image handle has ended. Choose Next Sample again.")
        audit.record_entry(session, grant.actor, "downloaded image", item.case_id, "MONAI Label")
    scan = load_case_scan(site, item.case_id)
    geometry = SlicerGeometry.from_case_grid(scan.grid)
    # The plugin needs a scalar volume, so it gets the reference sequence, or a 2D image in greyscale.
    scalar_voxels = scan.voxels if scan.grid.has_spacing else np.mean(scan.channels, axis=0, dtype=np.float32)
    voxels = geometry.convert_stack(scan.grid.to_stack(scalar_voxels))
    content = write_nifti(voxels, geometry.grid, str(ProvenanceTag(item.case_id)), "", compress=True)
    return Download(f"{item.case_id}-image.nii.gz", content)
