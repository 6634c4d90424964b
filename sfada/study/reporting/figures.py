"""The study's figures: Dice against the budget, and a t-SNE embedding of both sites' slices."""

from collections.abc import Sequence
from io import BytesIO
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.manifold import TSNE

from sfada.study.methods import METHODS
from sfada.study.reporting.summary import BOUND_METHODS, Summary
from sfada.study.trial import Trial
from shared.learning.evaluation.bootstrap import compute_confidence_interval
from shared.learning.source.pipeline import project_cases
from shared.plotting import BLUE, GREEN, PURPLE, SKY, TEXT_COLOUR, VERMILION

COLOURS = (BLUE, VERMILION, GREEN, PURPLE, SKY)
MARKERS = "os^Dv<>"  # Coprime with the number of colours, which gives 35 distinct combinations.
MAX_CONFIDENCE_BANDS = 5
MAX_POINTS_PER_SITE = 1000


def render_budget_plot(summaries: Sequence[Summary]) -> bytes:
    """Return a PNG of mean Dice against the budget, with a horizontal line for each of `BOUND_METHODS`."""
    figure = Figure(figsize=(9, 5.4), facecolor="white", layout="constrained")
    axes = figure.add_subplot(xlabel="Fraction of the pool's slices annotated", ylabel="Mean Dice")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    curves: dict[str, list[Summary]] = {}
    for summary in summaries:
        if summary.method in BOUND_METHODS:
            line_style = (":", "--", "-.")[BOUND_METHODS.index(summary.method)]
            axes.axhline(
                summary.compute_patient_dice().mean(),
                color=TEXT_COLOUR,
                linestyle=line_style,
                label=summary.method,
            )
        else:
            curves.setdefault(summary.method, []).append(summary)
    for (name, points), colour, marker in zip(curves.items(), cycle(COLOURS), cycle(MARKERS)):
        budgets, dice = [point.budget for point in points], [point.compute_patient_dice() for point in points]
        line = "-" if METHODS[name].select else ""
        axes.plot(budgets, [values.mean() for values in dice], marker + line, color=colour, label=name)
        if len(curves) <= MAX_CONFIDENCE_BANDS:
            low, high = zip(*map(compute_confidence_interval, dice), strict=True)
            axes.fill_between(budgets, low, high, color=colour, alpha=0.12)
    return _render_png_with_legend(figure, axes)


def render_tsne_plot(trial: Trial) -> bytes:
    """Return a PNG of the t-SNE embedding of source slices, target slices and references.

    It uses the `background` projection, because `foreground` is constant on slices with no prediction.
    """
    source, rng = trial.source, np.random.default_rng(0)
    sites = [project_cases(source.model, cases, trial.context)[0] for cases in (source.cases, trial.images)]
    groups = [rng.permutation(vectors["background"])[:MAX_POINTS_PER_SITE] for vectors in sites]
    points = np.concatenate([*groups, source.references["background"]])
    embedding = TSNE(perplexity=min(30, (len(points) - 1) / 3), init="random", random_state=0).fit_transform(
        points
    )
    source_points, target_points, references = np.split(
        embedding, np.cumsum([len(group) for group in groups])
    )

    figure = Figure(figsize=(9, 5.4), facecolor="white", layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title="t-SNE of the source model's projections")
    axes.scatter(
        source_points[:, 0],
        source_points[:, 1],
        s=12,
        color=BLUE,
        alpha=0.6,
        linewidths=0,
        label="Source slices",
    )
    axes.scatter(
        target_points[:, 0],
        target_points[:, 1],
        s=16,
        color=VERMILION,
        marker="^",
        linewidths=0,
        label="Target slices",
    )
    axes.scatter(
        references[:, 0], references[:, 1], s=56, color=TEXT_COLOUR, marker="x", label="Published references"
    )
    return _render_png_with_legend(figure, axes)


def _render_png_with_legend(figure: Figure, axes: Axes) -> bytes:
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize="x-small")
    figure.savefig(buffer := BytesIO(), format="png", dpi=140, metadata={"Software": None})
    return buffer.getvalue()
