"""Entry point for one round of slice selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shared.core.errors import InvalidInputError
from shared.learning.adaptation.domain_shift import estimate_domain_shift
from shared.learning.config.cases import Case, Floats, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.options import Projection, SelectionMethod, Unit
from shared.learning.config.plan import Model
from shared.learning.inference.projection import SliceFeatureExtractor
from shared.learning.selection.case_level import select_whole_cases
from shared.learning.selection.embedding_map import EmbeddingMap, compute_embedding_map
from shared.learning.selection.patient_balanced import (
    compute_slice_position,
    compute_slice_utility,
    select_patient_balanced,
)
from shared.learning.selection.pool import Pool, SelectedSlice
from shared.learning.selection.stdr import (
    NEAREST_FRACTION,
    compute_reference_distances,
    select_nearest_and_farthest,
)
from shared.learning.source.references import validate_references

DEFAULT_PROJECTION: Projection = "background"  # as in the code of the paper's authors


@dataclass(frozen=True)
class Selection:
    selected_slices: list[SelectedSlice]
    map: EmbeddingMap
    draft_model: Model  # generates drafts until the site has an adapted model


def select_slices(
    model: Model,
    references: Mapping[Projection, Floats],
    cases: Sequence[Case],
    available: Mapping[str, Mask],
    budget: int,
    context: RunContext,
    method: SelectionMethod = "default",
    projection: Projection | None = None,
    unit: Unit = "slice",
) -> Selection:
    """Select up to `budget` of the `available` slices, which are (slices,) masks by case key."""
    projection = projection or DEFAULT_PROJECTION
    validate_references(references)
    reference_vectors = references[projection]
    if budget < 1:
        raise InvalidInputError("The budget must be at least one slice.")
    pool = Pool.from_cases(cases, available)
    if not pool.cases:
        raise InvalidInputError("No slice is left to select: all are reviewed or queued.")

    projecting, shift_estimation, scoring, embedding = context.split_progress(40, 30, 27, 3)
    extractor = SliceFeatureExtractor(model, context)
    distances = pool.compute_column(
        extractor,
        lambda features: compute_reference_distances(features[projection], reference_vectors),
        projecting,
        "Projecting slices",
    )
    draft_model = (
        estimate_domain_shift(model, cases, shift_estimation).model if method == "default" else model
    )
    if unit == "case":
        selected = select_whole_cases(pool, distances, budget, NEAREST_FRACTION[method], context.seed)
    elif method == "default":
        compute_column = partial(
            pool.compute_column,
            SliceFeatureExtractor(draft_model, context),
            context=scoring,
            stage="Scoring slices",
        )
        if model.plan.fixed_anatomy:
            positions = compute_column(compute_slice_position)
            selected = select_patient_balanced(pool, distances, np.ones_like(distances), budget, positions)
        else:
            selected = select_patient_balanced(pool, distances, compute_column(compute_slice_utility), budget)
    else:
        selected = select_nearest_and_farthest(distances, budget, NEAREST_FRACTION[method], context.seed)
    rows = np.array([row for row, _ in selected])
    return Selection(
        selected_slices=[pool.get_selected_slice(row, reason, distances[row]) for row, reason in selected],
        map=compute_embedding_map(pool, rows, extractor, projection, reference_vectors, embedding),
        draft_model=draft_model,
    )
