"""Slice Dice after simulated clicks on an adapted model's drafts, and the latency of a click.

python -m benchmarks.clicks SOURCE TARGET --cache DIRECTORY [--slices 100] [--sam-slices 8] [--steps N]

The segmenter is adapted as in `sfada study --methods default`. Clicks are scored on the target's `test`
cases. A structure is one label on one slice that truly contains it. `--sam-slices` also runs SAM 2.1 tiny on
that many slices, which needs the `transformers` and `torchvision` packages.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from sfada.study.clicks import load_or_train_click_model
from sfada.study.cohorts import read_cohorts
from sfada.study.methods import METHODS
from sfada.study.runner import fit_within_budget
from sfada.study.source_models import load_or_train_source
from sfada.study.trial import Trial, find_tumour_slices
from shared.learning.config.cases import Case, Labels
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.data.lesions import label_components
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.prompting.click_segmenter import ClickSegmenter
from shared.learning.prompting.simulation import ClickFunction, choose_click, iter_corrections
from shared.learning.prompting.training import tune_click_model

BUDGET = 0.05
CLICK_COUNT = 5
REPORTED_CLICK_COUNTS = (0, 1, 3, 5)


@dataclass(frozen=True)
class DraftSlice:
    case: Case
    index: int
    draft: Labels
    truth: Labels


def list_draft_slices(cases: Sequence[Case], predict: Callable[[Case], Labels]) -> list[DraftSlice]:
    """Return every slice of `cases` that contains a structure, with the draft from `predict`."""
    slices = []
    for case in cases:
        draft, truth = predict(case.drop_labels()), case.get_reviewed_labels()
        indices = np.flatnonzero(truth.any(axis=(1, 2)))
        slices += [DraftSlice(case, int(index), draft[index], truth[index]) for index in indices]
    return slices


def subsample_slices(slices: Sequence[DraftSlice], count: int) -> list[DraftSlice]:
    """Return at most `count` evenly spaced slices."""
    return [slices[index] for index in np.unique(np.linspace(0, len(slices) - 1, count).astype(int))]


def create_click_function(click_model: Model, context: RunContext) -> Callable[[DraftSlice], ClickFunction]:
    segmenter = ClickSegmenter(click_model)
    return lambda item: partial(segmenter.apply_click, segmenter.prepare_case(item.case, context), item.index)


def iter_lesion_corrections(
    apply_click: ClickFunction, draft: Labels, truth: Labels, click_count: int
) -> Iterator[Labels]:
    """Yield the labels after each round of one click on each wrong lesion, instead of each wrong label.

    An error belongs to the nearest true lesion of its label.
    """
    labels, regions, clicks = draft, [], {}
    for label in np.setdiff1d(truth, [0]).tolist():
        components, count = label_components(truth == label)
        nearest = components[*ndimage.distance_transform_edt(truth != label, return_indices=True)[1]]
        regions += [(label, nearest == number) for number in range(1, count + 1)]
    for _ in range(click_count):
        for index, (label, region) in enumerate(regions):
            if click := choose_click((labels == label) & region, (truth == label) & region):
                clicks.setdefault(index, []).append(click)
                labels = apply_click(labels, label, clicks[index])
        yield labels


def measure_clicks(
    slices: Sequence[DraftSlice],
    open_slice: Callable[[DraftSlice], ClickFunction],
    iter_states: Callable[..., Iterator[Labels]] = iter_corrections,
) -> dict:
    """Return mean Dice by click count, the fraction of further clicks that lower Dice, and latencies."""
    curves, seconds, further_changes = [], [], []

    def record_click(apply_click: ClickFunction, truth: Labels, labels: Labels, label: int, clicks) -> Labels:
        start_time = time.perf_counter()
        result = apply_click(labels, label, clicks)
        seconds.append(time.perf_counter() - start_time)
        if len(clicks) > 1:
            before, after = (compute_dice(state == label, truth == label) for state in (labels, result))
            further_changes.append(after - before)
        return result

    for item in slices:
        apply_click = partial(record_click, open_slice(item), item.truth)
        states = [item.draft, *iter_states(apply_click, item.draft, item.truth, CLICK_COUNT)]
        for label in np.setdiff1d(item.truth, [0]):
            curves.append([compute_dice(state == label, item.truth == label) for state in states])
    mean_curve = np.mean(curves, axis=0)
    return {
        "structure_count": len(curves),
        "dice": {count: round(float(mean_curve[count]), 3) for count in REPORTED_CLICK_COUNTS},
        "worse_fraction": round(float(np.mean(np.less(further_changes, 0))), 3),
        "worse_by_0.01_fraction": round(float(np.mean(np.less(further_changes, -0.01))), 3),
        "median_ms": round(1000 * float(np.median(seconds)), 1),
        "p95_ms": round(1000 * float(np.percentile(seconds, 95)), 1),
    }


def measure_sam(slices: Sequence[DraftSlice]) -> dict:
    """Return SAM's measurements with its own mask, and with sfada's limits on what a click changes."""
    from benchmarks.peers.sam import SamPeer

    peer = SamPeer()
    return {
        "SAM": measure_clicks(slices, lambda item: peer.open_slice(item.case, item.index, False)),
        "SAM, local": measure_clicks(slices, lambda item: peer.open_slice(item.case, item.index, True)),
        "SAM, seconds to encode a slice": round(float(np.median(peer.encoding_seconds)), 2),
    }


def sample_tuning_slices(cases: Sequence[Case]) -> list[Case]:
    """Return the cases that contain a structure, each reviewed on at most two random slices that do."""
    random, sampled = np.random.default_rng(0), []
    for case in cases:
        if len(indices := np.flatnonzero(find_tumour_slices(case))):
            reviewed = np.zeros_like(case.reviewed)
            reviewed[random.choice(indices, min(2, len(indices)), replace=False)] = True
            sampled.append(replace(case, reviewed=reviewed))
    return sampled


def run_pair(
    source_directory: Path,
    target_directory: Path,
    cache: Path,
    steps: int | None,
    slice_count: int,
    sam_slices: int,
) -> dict:
    """Train and adapt both models, and return each click method's measurements by name."""
    context = RunContext(cache, steps=steps)
    cohorts = read_cohorts(source_directory, target_directory, 1, context)
    source = load_or_train_source(cohorts.source, len(cohorts.labels) + 1, context, cache / "scratch")
    (fold,) = cohorts.folds
    fitted, _ = fit_within_budget(METHODS["default"], Trial.from_fold(source, fold, context), BUDGET)
    click_model = tune_click_model(
        load_or_train_click_model(source.model.plan, cohorts.source, context),
        sample_tuning_slices([case.labelled for case in fold.pool]),
        context,
    )
    slices = list_draft_slices([case.labelled for case in fold.test], fitted.predict)
    open_slice = create_click_function(click_model, context)
    sampled = subsample_slices(slices, slice_count)
    results = {"sfada": measure_clicks(sampled, open_slice)}
    if source.model.plan.has_multi_lesion_label:
        results["sfada, per lesion"] = measure_clicks(sampled, open_slice, iter_lesion_corrections)
    if sam_slices:
        subset = subsample_slices(slices, sam_slices)
        results |= {"sfada, subset": measure_clicks(subset, open_slice), **measure_sam(subset)}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("target_directory", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--slices", dest="slice_count", type=int, default=100)
    parser.add_argument("--sam-slices", type=int, default=0)
    print(json.dumps(run_pair(**vars(parser.parse_args())), indent=2))
