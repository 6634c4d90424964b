"""The input and output types of a study method. They give no access to the test cases' contours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from sfada.evaluation.scoring_options import DEFAULT_SCORING
from sfada.study.clicks import ClickAnnotator
from sfada.study.cohorts import Fold
from sfada.study.generators import SourceGenerator
from sfada.study.source_models import SourceArtifacts
from shared.learning.config.cases import Case, Indices, Labels, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.inference.segmenter import Segmenter
from shared.learning.selection.pool import Pool

# For "worse" and "no tumour annotated", the source model is scored.
Outcome = Literal[
    "",
    "passed",
    "unchecked",
    "worse",
    "no tumour annotated",
    "no generator, filters only",
    "generator not publishable",
]


@dataclass(frozen=True)
class Fitted:
    predict: Callable[[Case], Labels]
    outcome: Outcome = ""
    holdout_patient_count: int = 0


@dataclass(frozen=True)
class Trial:
    """The inputs of one run.

    `pool` has every slice of the fold's pool, without labels. `images` are the unlabelled cases for
    label-free methods: the pool's, or the test cases if the pool is empty. `generator` is set only if the
    method uses one and the `heal` extra is installed. `regions` are the class indices of each scored region.
    """

    source: SourceArtifacts
    pool: Pool
    images: list[Case]
    annotator: SimulatedAnnotator
    context: RunContext
    generator: SourceGenerator | None = None
    regions: Sequence[Sequence[int]] = ()
    click_annotator: ClickAnnotator | None = None  # if set, corrected drafts replace the true contours
    tolerance_mm: float = DEFAULT_SCORING.tolerance_mm  # a draft's outline within this needs no correction

    @classmethod
    def from_fold(cls, source: SourceArtifacts, fold: Fold, context: RunContext) -> Trial:
        cases = [case.unlabelled for case in fold.pool]
        pool = Pool.from_cases(cases, create_full_slice_masks(cases))
        annotator = SimulatedAnnotator(pool, {case.labelled.key: case.labelled for case in fold.pool})
        return cls(source, pool, cases or [case.unlabelled for case in fold.test], annotator, context)

    def wrap_model(self, model: Model, outcome: Outcome = "", holdout_patient_count: int = 0) -> Fitted:
        """Return a `Fitted` that predicts with `model`."""
        predict = partial(Segmenter(model, self.context.device).predict_case, context=self.context)
        return Fitted(predict, outcome, holdout_patient_count)


@dataclass(frozen=True)
class SimulatedAnnotator:
    """Reveals the true contours of the requested slices only."""

    pool: Pool
    truth: dict[str, Case]

    def annotate_rows(self, rows: Indices) -> list[Case]:
        """Return every pool case, with the slices at the pool indices `rows` marked as reviewed."""
        return [
            self._annotate_case(case, self.pool.slice[rows[self.pool.case[rows] == case_index]])
            for case_index, case in enumerate(self.pool.cases)
        ]

    def get_tumour_row_mask(self) -> Mask:
        """Return whether each pool row contains tumour. Only the foreground-aware baseline may use this."""
        return np.concatenate([find_tumour_slices(self.truth[case.key]) for case in self.pool.cases])

    def _annotate_case(self, case: Case, slices: Indices) -> Case:
        if not len(slices):
            return case
        true_case = self.truth[case.key]
        is_requested = np.isin(np.arange(case.shape[0]), slices)[:, None]
        annotated_case = replace(true_case, reviewed=is_requested & np.asarray(true_case.reviewed))
        return replace(annotated_case, load_labels=annotated_case.get_reviewed_labels)


def create_full_slice_masks(cases: Sequence[Case]) -> dict[str, Mask]:
    return {case.key: np.ones(case.shape[0], dtype=bool) for case in cases}


def find_tumour_slices(case: Case) -> Mask:
    """Return a mask of shape (slices,) that is true where a reviewed label is present."""
    return np.asarray(case.get_reviewed_labels().any(axis=(1, 2)))
