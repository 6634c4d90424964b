"""Evaluation means count each patient once, and only where a metric is defined."""

import numpy as np
import pytest

from shared.learning.evaluation.metrics import score_label
from target_site.quality.statistics import PatientScore, summarise_scores


def create_score(patient, model_id, predicted_width, true_width):
    prediction, truth = np.zeros((2, 1, 4, 12), bool)
    prediction[..., :predicted_width] = truth[..., :true_width] = True
    return PatientScore(patient, model_id, "GTVn", score_label(prediction, truth, (5, 5, 5), 2))


def test_patient_with_several_cases_counts_once():
    rows = [create_score("1", "a", 4, 4), create_score("1", "a", 0, 4), create_score("2", "a", 4, 4)]
    (result,) = summarise_scores(rows, ["a"])
    assert (result.metrics["dice"].mean, result.metrics["dice"].patient_count) == (0.75, 2)


def test_case_without_label_adds_false_lesions_but_no_dice():
    rows = [create_score("1", "a", 2, 6), create_score("2", "a", 0, 0), create_score("3", "a", 4, 0)]
    (result,) = summarise_scores(rows, ["a"])
    assert dict(result.metrics["dice"]) == {"mean": 0.5, "low": None, "high": None, "patient_count": 1}
    assert result.metrics["false_positive_count"].mean == pytest.approx(1 / 3)


def test_differences_pair_only_patients_that_both_models_define():
    rows = [
        create_score(*arguments, 4)
        for arguments in (("1", "a", 8), ("2", "a", 0), ("1", "b", 4), ("2", "b", 4))
    ]
    baseline, candidate = summarise_scores(rows, ["a", "b"])
    assert candidate.differences["dice"].patient_count == 2
    assert candidate.differences["hd95_mm"].patient_count == 1
    assert candidate.differences["hd95_mm"].mean == -baseline.metrics["hd95_mm"].mean
