"""Aggregate results over seeds and folds, and compute paired differences between methods."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from sfada.evaluation.scores import CaseScore
from sfada.study.reporting.results import Result
from shared.learning.evaluation.bootstrap import compute_confidence_interval

BOUND_METHODS = ("source", "all-labels", "all-labels-long")
BASELINE_METHODS = ("random", "stdr", "default-adaptation", "random-equal-cost")  # At equal budgets.


@dataclass(frozen=True)
class Summary:
    method: str
    budget: float
    results: list[Result]

    @property
    def scores(self) -> list[CaseScore]:
        return [score for result in self.results for score in result.scores]

    def compute_patient_dice(self, label: str | None = None) -> NDArray[np.float64]:
        """Return each patient's mean Dice for `label`, or for all labels, with shape (seeds, patients).

        Both axes are sorted, so the arrays of different methods are aligned.
        """
        dice_values = defaultdict[tuple[int, str], list[float]](list)
        for result in self.results:
            for score in result.scores:
                if label in (None, score.label):
                    dice_values[result.seed, result.patients[score.case]].append(score.dice)
        seeds, patients = (sorted(set(values)) for values in zip(*dice_values, strict=True))
        return np.array([[fmean(dice_values[seed, patient]) for patient in patients] for seed in seeds])

    def compute_mean_cost(self, column: str) -> float:
        return fmean(getattr(result, column) for result in self.results)

    def compute_mean_correction(self) -> int | None:
        """Return the rounded mean of `correction_mm`, or None if a run did not record it."""
        if any(result.correction_mm is None for result in self.results):
            return None
        return round(self.compute_mean_cost("correction_mm"))


@dataclass(frozen=True)
class Difference:
    method: str
    budget: float
    baseline: str
    dice: float  # The method's Dice minus the baseline's, paired by patient and seed.
    low: float
    high: float


DIFFERENCE_COLUMNS = [field.name for field in fields(Difference)]


def summarise_results(results: Sequence[Result]) -> list[Summary]:
    """Group `results` by method and budget."""
    groups = defaultdict[tuple[str, float], list[Result]](list)
    for result in results:
        groups[result.method, result.budget].append(result)
    return [Summary(method, budget, group) for (method, budget), group in groups.items()]


def compute_paired_differences(summaries: Sequence[Summary]) -> list[Difference]:
    """Compare each summary with `BOUND_METHODS`, and with `BASELINE_METHODS` at the same budget."""
    differences = []
    for candidate in summaries:
        for baseline in summaries:
            is_same_budget_baseline = (
                baseline.method in BASELINE_METHODS and baseline.budget == candidate.budget
            )
            if baseline is not candidate and (is_same_budget_baseline or baseline.method in BOUND_METHODS):
                dice_differences = candidate.compute_patient_dice() - baseline.compute_patient_dice()
                differences.append(
                    Difference(
                        candidate.method,
                        candidate.budget,
                        baseline.method,
                        float(dice_differences.mean()),
                        *compute_confidence_interval(dice_differences),
                    )
                )
    return differences
