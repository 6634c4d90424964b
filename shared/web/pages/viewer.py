"""The viewer page and its image data. The editor page extends the viewer's template."""

from typing import Any

import numpy as np
from fastapi import Request, Response

from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import get_label_colour
from shared.learning.config.cases import Labels
from shared.learning.config.channels import COLOUR_CHANNELS
from shared.service.api.authorisation import VIEWER, ActorName, AnySite
from shared.service.api.routes.parameters import PathId
from shared.service.cases.components import iter_components
from shared.service.editor import rle, viewer_state
from shared.service.editor.viewer_state import ViewerState
from shared.service.site import Site
from shared.service.storage import masks
from shared.web.rendering import render_template
from shared.web.routing import create_data_router, create_page_router

router, data_router = create_page_router(), create_data_router()


@router.get("/cases/{case_id}/view", openapi_extra=VIEWER)
def view_case(request: Request, site: AnySite, case_id: PathId) -> Response:
    return render_template(
        request, "viewer.html", **build_viewer_context(site, viewer_state.load_case_state(site, case_id))
    )


@router.get("/annotations/{annotation_id}", openapi_extra=VIEWER)
def view_annotation(request: Request, site: AnySite, annotation_id: PathId) -> Response:
    return render_template(
        request,
        "viewer.html",
        **build_viewer_context(site, viewer_state.load_annotation_state(site, annotation_id)),
    )


@data_router.get("/cases/{case_id}/stacks/{series_id}", openapi_extra=VIEWER)
def get_image_stack(
    site: AnySite,
    actor: ActorName,
    case_id: PathId,
    series_id: PathId,
    slice_index: int | None = None,
    channel_index: int = 0,
) -> Response:
    """Return the raw voxels of `series_id` on the case's grid, or one slice. X-Voxel-Type is their dtype."""
    stack = viewer_state.load_image_stack(site, actor, case_id, series_id, slice_index, channel_index)
    return Response(stack.data.cast("B"), 200, {"X-Voxel-Type": stack.dtype.name}, "application/octet-stream")


def build_viewer_context(site: Site, view: ViewerState) -> dict[str, Any]:
    """Return the viewer's template context. Its `script_data` is embedded in the page as JSON."""
    grid = view.case.grid
    with site.db.read() as session:
        series = [view.case, *viewer_state.find_related_series(session, view.case)]
    unknown_mask = viewer_state.load_unknown_mask(site, view).view(np.uint8)
    script_data = {
        "id": view.id,
        "caseId": view.case.id,
        "shape": grid.stack_shape,
        "spacing": grid.stack_spacing,
        "is2d": not grid.has_spacing,
        "axisCodes": viewer_state.get_axis_codes(grid),
        "affine": viewer_state.compute_stack_affine(grid).tolist(),
        "labels": [label.name for label in view.labels],
        "colours": [get_label_colour(index) for index in range(len(view.labels))],
        "contour": rle.encode_slices(view.classes, masks.find_nonempty_slices(view.classes)),
        "unknownMask": rle.encode_slices(unknown_mask, masks.find_nonempty_slices(unknown_mask)),
        "version": len(view.case.annotations),
        "requestedSlices": view.requested_slices,
        "reviewedSlices": sorted(view.reviewed_slices),
        "candidates": [] if view.candidates is None else _encode_candidates(view.candidates, grid),
    }
    channel_names = view.case.channel_names
    extra_channels = () if channel_names == COLOUR_CHANNELS else channel_names[1:]
    return {"view": view, "series": series, "extra_channels": extra_channels, "script_data": script_data}


def _encode_candidates(candidates: Labels, grid: Grid) -> list[dict[str, Any]]:
    """Return each component's class value, volume and runs by slice, largest first."""
    encoded = []
    for value, indices in iter_components(candidates):
        slices = {}
        for index in np.unique(indices[:, 0]).tolist():
            plane = np.zeros(candidates.shape[1:], dtype=np.uint8)
            _, rows, columns = indices[indices[:, 0] == index].T
            plane[rows, columns] = value
            slices[index] = rle.encode_slice(plane)
        encoded.append((len(indices), value, slices))
    encoded.sort(key=lambda candidate: -candidate[0])
    return [
        {"volumeMl": grid.compute_volume_ml(count), "label": value, "slices": slices}
        for count, value, slices in encoded
    ]
