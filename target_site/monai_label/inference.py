"""The plugin's inference requests: a queue item's draft, and its correction by points and a box."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shared.core.errors import ConflictError, InvalidInputError
from shared.imaging.files.nrrd import write_nrrd
from shared.learning.config.cases import Labels
from shared.service import audit
from shared.service.api.memory_limits import suspend_volume_slot
from shared.service.cases.exported_contours import record_export
from shared.service.editor import rle
from shared.service.editor.viewer_state import ViewerState
from shared.service.storage.database import get_row
from target_site.annotation import queue
from target_site.annotation.editor import QueueItemEditor
from target_site.monai_label.geometry import SlicerGeometry
from target_site.monai_label.item_session import ItemSession, Point
from target_site.monai_label.messages import FRAME_SEGMENT, ClickParameters
from target_site.monai_label.samples import format_slice_positions
from target_site.prompting.inference_client import run_prompt
from target_site.prompting.messages import MAX_CLICK_COUNT, BoxPrompt, ClickPrompt
from target_site.site import TargetSite
from target_site.tables import QueueItem

FRAME_WIDTH_FRACTION = 0.01  # of the slice's shorter side


@dataclass(frozen=True)
class LabelFile:
    """An NRRD label map on Slicer's grid, with the voxel value of each segment name."""

    content: bytes
    label_names: dict[str, int]


def open_item(site: TargetSite, actor: str, item_id: str) -> ViewerState:
    """Renew `actor`'s claim on the item, and return its annotations merged over its draft."""
    with site.db.write() as session:
        item = get_row(session, QueueItem, item_id)
        if actor not in item.past_holders:
            raise ConflictError(f"{actor} has not claimed {item_id}. Choose Next Sample.")
        queue.renew_claim(site, session, actor, item)
    return QueueItemEditor(site, actor, item_id).load_viewer_state()


def export_draft(site: TargetSite, actor: str, view: ViewerState) -> LabelFile:
    """Return the view's contour, with FRAME_SEGMENT along the border of each requested slice."""
    case = view.case
    record_export(site, case.id, case.grid.from_stack(view.classes), case.grid, view.labels)
    audit.record_access(site, actor, "exported draft", case.id, "MONAI Label")
    classes, names = view.classes.copy(), [*(label.name for label in view.labels), FRAME_SEGMENT]
    width = max(1, round(FRAME_WIDTH_FRACTION * min(classes.shape[1:])))
    is_border = np.ones(classes.shape[1:], dtype=bool)
    is_border[width:-width, width:-width] = False
    for index in view.requested_slices:
        classes[index, is_border & (classes[index] == 0)] = len(names)
    return _encode_label_file(view, classes, names)


def apply_points(
    site: TargetSite, view: ViewerState, parameters: ClickParameters, item_session: ItemSession
) -> LabelFile:
    """Return the mask of `parameters.label` after the prompts.

    With `parameters.slice`, the plugin adds the mask to its segment, so other slices are empty. Without it,
    the plugin replaces the segment, so they contain the view's contour.

    The request has no mask, so the box and then every point are replayed on the view's contour. A point that
    the user has deleted therefore has no effect.
    """
    names = [label.name for label in view.labels]
    if parameters.label not in names:
        raise InvalidInputError(f"Select one of this case's segments before clicking: {', '.join(names)}.")
    label, plane_shape = names.index(parameters.label) + 1, view.classes.shape[1:]
    geometry = SlicerGeometry.from_case_grid(view.case.grid)
    points_by_slice, box = _group_points(geometry, parameters), _find_box(geometry, parameters)
    slice_indices = sorted(points_by_slice) if parameters.slice is None else [parameters.slice]
    if not (points_by_slice or box) or not view.requested_slices.keys() >= set(slice_indices):
        requested = format_slice_positions(view.case, sorted(view.requested_slices))
        raise InvalidInputError(f"Click on a requested slice. Only these are submitted: {requested}.")
    mask = ((view.classes == label) & (parameters.slice is None)).astype(np.uint8)
    with suspend_volume_slot():
        for index in slice_indices:
            runs = rle.encode_slice(view.classes[index])
            if box and _is_box_selected(box, points_by_slice[index]):
                box_prompt = BoxPrompt(slice_index=index, label=label, runs=runs, **box)
                runs = run_prompt(site, view.case.id, box_prompt).slices[index]
            clicks = []
            for row, column, is_positive in item_session.order_points(label, index, points_by_slice[index]):
                clicks.append({"row": row, "column": column, "is_positive": is_positive})
                prompt = ClickPrompt(slice_index=index, label=label, runs=runs, clicks=clicks)
                runs = run_prompt(site, view.case.id, prompt).slices[index]
            mask[index] = rle.decode_slice(runs, plane_shape) == label
    return _encode_label_file(view, mask, [parameters.label])


def _group_points(geometry: SlicerGeometry, parameters: ClickParameters) -> dict[int, list[Point]]:
    """Return the points by slice index, restricted to `parameters.slice` if it is given."""
    points_by_slice = defaultdict[int, list[Point]](list)
    for is_positive, points in (True, parameters.foreground), (False, parameters.background):
        for i, j, k in points:
            if parameters.slice not in (None, k):
                continue
            if not all(
                0 <= index < count for index, count in zip((i, j, k), geometry.grid.size, strict=True)
            ):
                raise InvalidInputError(f"The point at I={i}, J={j}, K={k} is outside the image. Delete it.")
            points_by_slice[k].append((j, geometry.get_column(i), is_positive))
            if len(points_by_slice[k]) > MAX_CLICK_COUNT:
                raise InvalidInputError(f"K={k} has more than {MAX_CLICK_COUNT} points. Delete some.")
    return points_by_slice


def _find_box(geometry: SlicerGeometry, parameters: ClickParameters) -> dict[str, int] | None:
    """Return the bounds of the region of interest, clipped to the image, if it crosses `parameters.slice`."""
    if parameters.roi is None or parameters.slice is None:
        return None
    ranges = np.sort(np.reshape(parameters.roi, (3, 2)))
    if not ranges[2, 0] <= parameters.slice <= ranges[2, 1]:
        return None
    i_range, (top, bottom), _ = np.clip(ranges, 0, np.array(geometry.grid.size)[:, None] - 1).tolist()
    left, right = sorted(map(geometry.get_column, i_range))
    return {"top": top, "left": left, "bottom": bottom, "right": right}


def _is_box_selected(box: dict[str, int], points: list[Point]) -> bool:
    """Return whether `box` is the only prompt or contains a foreground point.

    The plugin resends its one region of interest with later points, also those of other lesions and labels.
    """
    return not points or any(
        is_positive and box["top"] <= row <= box["bottom"] and box["left"] <= column <= box["right"]
        for row, column, is_positive in points
    )


def _encode_label_file(view: ViewerState, classes: Labels, names: list[str]) -> LabelFile:
    geometry = SlicerGeometry.from_case_grid(view.case.grid)
    content = write_nrrd(geometry.convert_stack(classes), geometry.grid, {})
    return LabelFile(content, {name: value for value, name in enumerate(names, start=1)})
