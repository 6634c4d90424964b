"""Render the study's counterparts of the paper's tables as Markdown."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from sfada.evaluation.label_summary import summarise_labels
from sfada.evaluation.scores import compute_mean_score, get_length_unit
from sfada.evaluation.scoring_options import DEFAULT_SCORING, ScoringOptions
from sfada.study.methods import FIRST_STAGE_SUFFIX, METHODS
from sfada.study.reporting.summary import BASELINE_METHODS, BOUND_METHODS, Difference, Summary
from shared.learning.evaluation.bootstrap import compute_confidence_interval

Row = dict[str, str]

ABLATION_METHODS = (
    "stdr-alpha",
    "stdr-beta",
    "stdr",
    "stdr-background",
    "stdr-foreground",
    "default-selector",
    "default-adaptation",
    "default",
)
LABEL_FREE_METHODS = ("heal-entropy", "heal-filters", "heal-selection", "heal", "label-free")
TEST_TIME_METHODS = ("batch-norm", "tent", "dpl", "upl", "protocontra", "iapc")


def render_tables(
    heading: str,
    recipe_description: str,
    summaries: Sequence[Summary],
    differences: Sequence[Difference],
    scoring: ScoringOptions = DEFAULT_SCORING,
) -> str:
    """Return the content of `tables.md`. Tables with no rows are omitted."""
    ordered = sorted(summaries, key=lambda summary: (list(METHODS).index(summary.method), summary.budget))
    budgeted_summaries = [summary for summary in ordered if METHODS[summary.method].fixed_budget is None]
    unit = get_length_unit(ordered[0].scores)
    seed_count, patient_count = ordered[0].compute_patient_dice().shape

    def filter_summaries(
        predicate: Callable[[Summary], bool], baseline_methods: Sequence[str] = ()
    ) -> list[Summary]:
        """Return the summaries that match `predicate` or `baseline_methods`, or `[]` if none matches."""
        return (
            [summary for summary in ordered if predicate(summary) or summary.method in baseline_methods]
            if any(map(predicate, ordered))
            else []
        )

    adapters = filter_summaries(
        lambda summary: not summary.budget and summary.method != "source", ("source", "stdr", "default")
    )
    tables = {
        "Transfer": map(
            _build_score_row,
            filter_summaries(lambda summary: summary.method in (*BOUND_METHODS, "stdr", "default")),
        ),
        "Adapters": map(_build_score_row, adapters),
        "Without labels": map(
            _build_region_row,
            filter_summaries(
                lambda summary: summary.method in LABEL_FREE_METHODS, ("source", *TEST_TIME_METHODS)
            ),
        ),
        "Selectors": (
            _build_score_row(summary) | _build_cost_cells(summary)
            for summary in sorted(budgeted_summaries, key=lambda summary: summary.budget)
        ),
        "Ablation": _build_ablation_rows(budgeted_summaries),
        "Budgets": _build_budget_rows(budgeted_summaries),
        "Labels": _build_label_rows(ordered),
        "Lesions": _build_lesion_rows(ordered),
        "Paired differences in Dice": _build_difference_rows(ordered, differences),
    }
    sections = [
        f"# {_escape_markdown(heading)}",
        f"{recipe_description} Test patients: {patient_count}. Seeds: {seed_count}. "
        "Annotation is simulated from the true contours. Dice is the mean over patients and seeds, "
        "with a 95% bootstrap interval. Distances exclude the scores in which one mask is empty, "
        "which are counted as undefined. Costs are means per run. Correction is the added path from the "
        "drafts to the true contours on the annotated slices. "
        f"{scoring.describe_thresholds(unit)} Lesion counts and volumes are totals over the test cases, "
        "averaged over seeds; surface Dice and added path are means per case.",
        *(
            f"## {title}\n\n{render_table(rows)}"
            for title, row_iterator in tables.items()
            if (rows := list(row_iterator))
        ),
    ]
    return "\n\n".join(sections) + "\n"


def _build_method_cells(summary: Summary) -> Row:
    return {"Method": summary.method, "Budget": _format_percentage(summary.budget)}


def _build_score_row(summary: Summary) -> Row:
    mean, unit = compute_mean_score(summary.scores), get_length_unit(summary.scores)
    return _build_method_cells(summary) | {
        "Dice": _format_mean_with_interval(summary.compute_patient_dice()),
        f"HD95, {unit}": "-" if mean.hd95_mm is None else f"{mean.hd95_mm:.1f}",
        f"ASD, {unit}": "-" if mean.asd_mm is None else f"{mean.asd_mm:.1f}",
        "Undefined": f"{mean.undefined_distances} of {mean.scores}",
    }


def _build_region_row(summary: Summary) -> Row:
    row = {"Method": summary.method, "Dice": f"{summary.compute_patient_dice().mean():.3f}"}
    for name in dict.fromkeys(score.label for score in summary.scores):
        mean = compute_mean_score([score for score in summary.scores if score.label == name])
        distance = "-" if mean.asd_mm is None else f"{mean.asd_mm:.1f}"
        undefined = f" ({mean.undefined_distances} undefined)" if mean.undefined_distances else ""
        row[f"Dice, {_escape_markdown(name)}"] = f"{summary.compute_patient_dice(name).mean():.3f}"
        row[f"ASD, {_escape_markdown(name)}, {get_length_unit(summary.scores)}"] = distance + undefined
    return row | {name: _build_cost_cells(summary)[name] for name in ("Seconds", "Outcomes")}


def _build_cost_cells(summary: Summary) -> Row:
    return {
        "Slices": f"{summary.compute_mean_cost('annotated_slices'):.1f}",
        "With tumour": f"{summary.compute_mean_cost('tumour_slices'):.1f}",
        "Cases opened": f"{summary.compute_mean_cost('cases_opened'):.1f}",
        f"Correction, {get_length_unit(summary.scores)}": format_length(summary.compute_mean_correction()),
        "Seconds": f"{summary.compute_mean_cost('seconds'):.0f}",
        "Outcomes": format_outcomes(summary) or "-",
    }


def format_outcomes(summary: Summary) -> str:
    """Return the number of runs with each non-empty outcome."""
    outcomes = Counter(result.outcome for result in summary.results if result.outcome)
    return ", ".join(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items()))


def format_length(length: int | None) -> str:
    return "-" if length is None else str(length)


def _build_ablation_rows(budgeted_summaries: Sequence[Summary]) -> Iterable[Row]:
    dice = {
        (summary.method, summary.budget): f"{summary.compute_patient_dice().mean():.3f}"
        for summary in budgeted_summaries
    }
    for budget in sorted({summary.budget for summary in budgeted_summaries}):
        for name in ABLATION_METHODS:
            first_stage, all_stages = (
                dice.get((name + suffix, budget), "-") for suffix in (FIRST_STAGE_SUFFIX, "")
            )
            if (first_stage, all_stages) != ("-", "-"):
                yield {
                    "Method": name,
                    "Budget": _format_percentage(budget),
                    "Stage 1": first_stage,
                    "Whole method": all_stages,
                }


def _build_budget_rows(budgeted_summaries: Sequence[Summary]) -> Iterable[Row]:
    rows: dict[str, Row] = {}
    for summary in budgeted_summaries:
        row = rows.setdefault(summary.method, {"Method": summary.method})
        row[_format_percentage(summary.budget)] = _format_mean_with_interval(summary.compute_patient_dice())
    return rows.values()


def _build_label_rows(summaries: Sequence[Summary]) -> Iterable[Row]:
    labels = dict.fromkeys(score.label for score in summaries[0].scores)
    for summary in summaries if len(labels) > 1 else ():
        yield _build_method_cells(summary) | {
            f"Dice, {_escape_markdown(name)}": _format_mean_with_interval(summary.compute_patient_dice(name))
            for name in labels
        }


def _build_lesion_rows(summaries: Sequence[Summary]) -> Iterable[Row]:
    for summary in summaries:
        seed_count = len({result.seed for result in summary.results})
        for totals in summarise_labels(summary.scores):
            yield _build_method_cells(summary) | {
                "Label": _escape_markdown(totals.label),
                "Lesions": f"{totals.lesion_count / seed_count:.0f}",
                "Detected": f"{totals.detected_lesion_count / seed_count:.1f}",
                "False positives": f"{totals.false_positive_count / seed_count:.1f}",
                **{
                    heading: f"{volume_ml / seed_count:.1f}"
                    for heading, volume_ml in (
                        ("Truth, ml", totals.truth_ml),
                        ("Predicted, ml", totals.predicted_ml),
                    )
                    if volume_ml is not None
                },
                "Surface Dice": f"{totals.surface_dice:.3f}",
                f"Added path, {get_length_unit(summary.scores)}": f"{totals.added_path_mm:.0f}",
            }


def _build_difference_rows(summaries: Sequence[Summary], differences: Sequence[Difference]) -> Iterable[Row]:
    cells = {
        (
            difference.method,
            difference.budget,
            difference.baseline,
        ): f"{difference.dice:+.3f} ({difference.low:+.3f} to {difference.high:+.3f})"
        for difference in differences
    }
    baselines = [
        name
        for name in (*BOUND_METHODS, *BASELINE_METHODS)
        if any(difference.baseline == name for difference in differences)
    ]
    for summary in summaries if baselines else ():
        yield _build_method_cells(summary) | {
            f"Minus {name}": cells.get((summary.method, summary.budget, name), "-") for name in baselines
        }


def _format_mean_with_interval(dice: NDArray[np.float64]) -> str:
    low, high = compute_confidence_interval(dice)
    return f"{dice.mean():.3f} ({low:.3f} to {high:.3f})"


def _format_percentage(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))


def render_table(rows: Sequence[Row]) -> str:
    """Return a Markdown table whose headings are the keys of the first of `rows`."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
