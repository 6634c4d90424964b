from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sfada.study import correction_cost
from sfada.study.selectors import SELECTORS, select_with_site_default
from sfada.study.trial import SimulatedAnnotator
from shared.learning.config.cases import Case


@pytest.mark.parametrize("has_true_labels", [True, False])
def test_correction_length_covers_missed_outline_on_reviewed_slices(trial, monkeypatch, has_true_labels):
    truth = np.zeros((2, 20, 20), np.uint8)
    truth[:, 2:6, 2:6], truth[:, 10:13, 10:15] = 1, 2
    true_case = Case("key", "P", truth.shape, (3, 1, 2), lambda: truth, lambda: truth, np.ones((2, 2), bool))
    segmenter = SimpleNamespace(predict_case=lambda *_: truth * (truth == 1))
    monkeypatch.setattr(correction_cost, "create_draft_segmenter", lambda *_: segmenter)
    trial = replace(trial, tolerance_mm=2, annotator=SimulatedAnnotator(trial.pool, {"key": true_case}))
    case = replace(
        true_case,
        reviewed=np.array([[True, True], [False, False]]),
        load_labels=lambda: truth * has_true_labels,
    )
    assert correction_cost.compute_correction_length(trial, [case]) == 2 * (3 * 1 + 5 * 2)


def test_equal_cost_selection_stops_at_the_default_selectors_correction_length(trial):
    def measure_rows(rows):
        return correction_cost.compute_correction_length(trial, trial.annotator.annotate_rows(rows))

    rows = correction_cost.select_random_at_equal_cost(trial, 6)
    assert rows.tolist() == SELECTORS["random"](trial, len(rows)).tolist()
    assert measure_rows(rows[:-1]) < measure_rows(select_with_site_default(trial, 6)) <= measure_rows(rows)
