"""Simulated annotation by clicks, in which the clinician corrects drafts instead of giving true contours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from safetensors.numpy import load_file, save_file

from sfada.study.cohorts import LabelledCase
from shared.core.filesystem import atomic_output_path
from shared.learning.adaptation.domain_shift import estimate_domain_shift
from shared.learning.config.cases import Case, Indices, Labels
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model, Plan
from shared.learning.data.cache import compute_digest
from shared.learning.inference.segmenter import Segmenter
from shared.learning.prompting.click_segmenter import ClickSegmenter
from shared.learning.prompting.simulation import iter_corrections
from shared.learning.prompting.training import SOURCE_RECIPE, train_click_model


def load_or_train_click_model(plan: Plan, cases: Sequence[LabelledCase], context: RunContext) -> Model:
    """Load the source's cached click model, or train it."""
    key = compute_digest([case.digest for case in cases], plan, SOURCE_RECIPE, context.steps, context.seed)
    path = context.cache_directory / "click-models" / f"{key}.safetensors"
    if not path.exists():
        model = train_click_model(plan, [case.labelled for case in cases], context)
        with atomic_output_path(path) as partial_path:
            save_file(model.weights, partial_path)
    return Model(plan, load_file(path))


def create_draft_segmenter(source: Model, cases: Sequence[Case], context: RunContext) -> Segmenter:
    """Return the segmenter of a site's first-round drafts: `source` after any recalibration on `cases`."""
    draft_model = estimate_domain_shift(source, [case.drop_labels() for case in cases], context).model
    return Segmenter(draft_model, context.device)


@dataclass(frozen=True)
class ClickAnnotator:
    """A clinician who makes at most `click_count` clicks per label on each requested slice."""

    click_model: Model
    click_count: int

    def correct_drafts(self, source: Model, cases: Sequence[Case], context: RunContext) -> list[Case]:
        """Return the pool's `cases` with corrected drafts in place of their reviewed true contours."""
        draft_segmenter = create_draft_segmenter(source, cases, context)
        segmenter = ClickSegmenter(self.click_model)

        def correct_case(case: Case) -> Case:
            labels = case.mask_unreviewed(draft_segmenter.predict_case(case.drop_labels(), context))
            image, truth = segmenter.prepare_case(case, context), case.get_reviewed_labels()
            indices = np.flatnonzero(case.get_reviewed_slices())
            for index in indices:
                apply_click = partial(segmenter.apply_click, image, int(index))
                *_, labels[index] = iter_corrections(
                    apply_click, labels[index], truth[index], self.click_count
                )
            return replace(case, load_labels=partial(_expand_slices, labels[indices], indices, case.shape))

        return [correct_case(case) if case.is_annotated() else case for case in cases]


def _expand_slices(slices: Labels, indices: Indices, shape: tuple[int, ...]) -> Labels:
    """Return a label stack of `shape` that has `slices` at `indices`, and is empty elsewhere."""
    labels = np.zeros(shape, dtype=np.uint8)
    labels[indices] = slices
    return labels
