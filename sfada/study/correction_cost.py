"""The clinician's cost: the length of outline to correct in the first-round drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sfada.study.clicks import create_draft_segmenter
from sfada.study.selectors import SELECTORS, select_with_site_default
from sfada.study.trial import Trial
from shared.learning.config.cases import Case, Indices
from shared.learning.evaluation.metrics import compute_added_path


def compute_correction_length(trial: Trial, cases: Sequence[Case]) -> float:
    """Return the added path in mm from draft to true contour, summed over labels and reviewed slices.

    `cases` is the annotated pool. Every method gets the same drafts, so that costs are comparable.
    """
    return sum(_iter_slice_corrections(trial, cases))


def select_random_at_equal_cost(trial: Trial, budget: int) -> Indices:
    """Return the fewest random rows that need as much correction as the default selector's `budget` rows."""
    row_count = len(trial.pool.case)
    whole_pool = trial.annotator.annotate_rows(np.arange(row_count))
    lengths_mm = np.fromiter(_iter_slice_corrections(trial, whole_pool), float, row_count)
    default_length_mm = lengths_mm[select_with_site_default(trial, budget)].sum()
    rows = SELECTORS["random"](trial, row_count)
    if not default_length_mm:
        return rows[:budget]
    return rows[: np.searchsorted(lengths_mm[rows].cumsum(), default_length_mm) + 1]


def _iter_slice_corrections(trial: Trial, cases: Sequence[Case]) -> Iterator[float]:
    """Yield the added path of each slice of the annotated `cases`, which is 0 for an unreviewed slice."""
    if not (annotated_cases := [case for case in cases if case.is_annotated()]):
        return
    segmenter = create_draft_segmenter(trial.source.model, cases, trial.context)
    for case in annotated_cases:
        # With simulated clicks, the labels of `case` are not the true contours.
        true_case = replace(trial.annotator.truth[case.key], reviewed=case.reviewed)
        drafts = true_case.mask_unreviewed(segmenter.predict_case(case.drop_labels(), trial.context))
        for draft, truth in zip(drafts[:, None], true_case.get_reviewed_labels()[:, None], strict=True):
            yield sum(
                compute_added_path(draft == label, truth == label, case.spacing, trial.tolerance_mm)
                for label in range(1, int(truth.max()) + 1)
            )
