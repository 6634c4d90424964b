"""Candidates: components that post-processing removed from a prediction or a draft.

They are stored in the contour's own file, so they are written, backed up and deleted with it.
"""

from collections.abc import Sequence

import numpy as np

from shared.core.base_models import Page, Paging
from shared.imaging.model.grid import Grid
from shared.learning.config.cases import Labels
from shared.service.cases.components import iter_components
from shared.service.integrity import verify_files
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.schemas import CandidateInfo
from target_site.site import TargetSite
from target_site.stored_files import get_prediction_file
from target_site.tables import Prediction, Release


def load_candidate_labels(site: TargetSite, case_id: str, contour_id: str) -> Labels | None:
    """Return the candidates of a prediction or queue item, as a stack with the contour's class values.

    Return None if the draft does not exist yet, or if an earlier version stored the contour.
    """
    contour_path = site.get_contour_path(case_id, contour_id)
    return masks.load_candidates(contour_path) if contour_path.exists() else None


def describe_candidates(
    candidate_labels: Labels, grid: Grid, label_names: Sequence[str]
) -> list[CandidateInfo]:
    """Measure each 26-connected component of each class in the stack `candidate_labels`, largest first."""
    components = sorted(iter_components(candidate_labels), key=lambda component: -len(component[1]))
    return [
        CandidateInfo(
            label=label_names[value - 1],
            volume_ml=round(len(indices) * grid.voxel_ml, 3) if grid.has_spacing else None,
            slices=np.unique(indices[:, 0]).tolist(),
            centre_mm=grid.locate_stack_index(indices.mean(axis=0)).round(1).tolist(),
        )
        for value, indices in components
    ]


def list_prediction_candidates(site: TargetSite, prediction_id: str, paging: Paging) -> Page[CandidateInfo]:
    """Return one page of a prediction's candidates."""
    with site.db.read() as session:
        prediction = get_row(session, Prediction, prediction_id)
        release = prediction.model.release
    verify_files(site, [get_prediction_file(site, prediction.case_id, prediction_id)])
    return list_candidates(site, prediction.case, prediction_id, release, paging)


def list_candidates(
    site: TargetSite, case: CaseRow, contour_id: str, release: Release, paging: Paging
) -> Page[CandidateInfo]:
    """Return one page of the candidates of the prediction or queue item `contour_id`."""
    candidate_labels = load_candidate_labels(site, case.id, contour_id)
    label_names = [label.name for label in release.manifest.labels]
    candidates = (
        [] if candidate_labels is None else describe_candidates(candidate_labels, case.grid, label_names)
    )
    return paging.create_page(candidates[paging.offset : paging.offset + paging.limit], len(candidates))
