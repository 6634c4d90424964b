"""Paired comparisons between the methods of several studies, written as one table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sfada.study.reporting.results import write_csv
from sfada.study.reporting.summary import Summary
from sfada.study.reporting.tables import format_length, format_outcomes, render_table
from shared.core.filesystem import write_atomically
from shared.learning.evaluation.bootstrap import compute_confidence_interval

SummaryKey = tuple[str, str]  # the pair's name and the method's name
Comparison = tuple[SummaryKey, SummaryKey]  # the candidate and its baseline


@dataclass(frozen=True)
class ComparisonRow:
    """One row of the table. `low` and `high` bound the 95% interval of `difference`."""

    pair: str
    method: str
    baseline: str
    dice: float
    baseline_dice: float
    difference: float
    low: float
    high: float
    correction_mm: int | None = None
    baseline_correction_mm: int | None = None
    outcomes: str = ""


def compare_summaries(
    summaries: Mapping[SummaryKey, Summary], comparisons: Sequence[Comparison]
) -> list[ComparisonRow]:
    """Return a row for each comparison whose two summaries exist, grouped by method and baseline.

    A group of several pairs ends with their unweighted mean, whose interval resamples pairs and seeds.
    """
    groups = defaultdict[tuple[str, str], list[tuple[str, Summary, Summary]]](list)
    for (pair, method), (baseline_pair, baseline_method) in comparisons:
        if (pair, method) in summaries and (baseline_pair, baseline_method) in summaries:
            baseline_name = baseline_method + ("" if baseline_pair == pair else f" in {baseline_pair}")
            groups[method, baseline_name].append(
                (pair, summaries[pair, method], summaries[baseline_pair, baseline_method])
            )
    rows = []
    for (method, baseline_name), group in groups.items():
        seed_means = []
        for pair, candidate, baseline in group:
            dice = np.stack([candidate.compute_patient_dice(), baseline.compute_patient_dice()])
            seed_means.append(dice.mean(axis=2))
            corrections = candidate.compute_mean_correction(), baseline.compute_mean_correction()
            statistics = _compute_statistics(dice)
            rows.append(
                ComparisonRow(
                    pair, method, baseline_name, *statistics, *corrections, format_outcomes(candidate)
                )
            )
        if len(group) > 1:
            statistics = _compute_statistics(np.stack(seed_means, axis=2))
            rows.append(ComparisonRow(f"Mean of {len(group)} pairs", method, baseline_name, *statistics))
    return rows


def write_comparisons(markdown_path: Path, introduction: str, rows: Sequence[ComparisonRow]) -> None:
    """Write `rows` to `markdown_path` after `introduction`, and to a CSV file with the same stem."""
    cells = [
        {
            "Pair": row.pair,
            "Method": row.method,
            "Baseline": row.baseline,
            "Dice": f"{row.dice:.3f}",
            "Baseline's Dice": f"{row.baseline_dice:.3f}",
            "Difference": f"{row.difference:+.3f} ({row.low:+.3f} to {row.high:+.3f})",
            "Correction, mm": format_length(row.correction_mm),
            "Baseline's correction, mm": format_length(row.baseline_correction_mm),
            "Outcomes": row.outcomes or "-",
        }
        for row in rows
    ]
    write_atomically(markdown_path, f"{introduction}\n\n{render_table(cells)}\n".encode())
    columns = [field.name for field in fields(ComparisonRow)]
    write_csv(markdown_path.with_suffix(".csv"), columns, map(vars, rows))


def _compute_statistics(dice: NDArray[np.float64]) -> tuple[float, float, float, float, float]:
    """Return both means, their difference and its interval, for `dice` of shape (2, seeds, samples)."""
    differences = dice[0] - dice[1]
    low, high = compute_confidence_interval(differences)
    return float(dice[0].mean()), float(dice[1].mean()), float(differences.mean()), low, high
