"""Measure how well the quality flags separate poor contours from good ones.

python -m benchmarks.flags SIGNALS.csv [--add PAIR TARGET_DIRECTORY WEIGHTS [--manifest FILE]]

`--add` predicts the test patients of a data directory, whose labels must be in the model's order, and stores
one row per contour in SIGNALS.csv. WEIGHTS is a source model from a study's cache, or a site's weights file
with its release's manifest. The report scores each pair with thresholds chosen on the other pairs.
"""

import argparse
import csv
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from shared.core.csv_output import format_csv
from shared.learning.config.plan import Model, Plan
from shared.learning.evaluation.flags import (
    DEFAULT_THRESHOLDS,
    UNRELIABLE_CODES,
    FlagThresholds,
    compute_plausible_range,
    find_contour_flags,
    is_unusual_image,
)

POOR_DICE, GOOD_DICE = 0.5, 0.8
MIN_POOR_FLAGGED, MAX_GOOD_FLAGGED = 0.8, 0.15
STABILITY_GRID = np.arange(50, 100) / 100
DISTANCE_MARGIN = 1.1  # the distance limit, relative to the 95th percentile of the good contours' images


@dataclass(frozen=True)
class Contour:
    """The signals and the true Dice of one label in one prediction."""

    pair: str
    model: str
    case: str
    label: str
    dice: float
    volume_ml: float
    stability: float
    feature_distance: float


def load_model(weights_path: Path, manifest_path: Path | None) -> Model:
    """Load weights, with the plan from `manifest_path` or else from the file's metadata."""
    from safetensors import safe_open

    with safe_open(weights_path, "np") as file:
        plan = (
            json.loads(manifest_path.read_bytes())["plan"]
            if manifest_path
            else json.loads(file.metadata()["plan"])
        )
        prefix, names = "" if manifest_path else "weights/", file.keys()
        weights = {
            name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)
        }
    return Model(TypeAdapter(Plan).validate_python(plan), weights)


def iter_contours(pair: str, model_name: str, model: Model, directory: Path) -> Iterator[Contour]:
    """Predict each test case of `directory` as a site does, and yield its contours."""
    from shared.imaging.ingest.alignment import rasterise_contours
    from shared.imaging.ingest.channels.dataset_scans import read_case_scan
    from shared.imaging.ingest.datasets import read_dataset
    from shared.imaging.ingest.readers import read_contours
    from shared.learning.evaluation.metrics import compute_dice
    from shared.learning.inference.segmenter import Segmenter

    dataset, segmenter = read_dataset(directory), Segmenter(model)
    for case in (case for case in dataset.cases if case.name in dataset.test):
        scan = read_case_scan(case)
        truth = scan.grid.to_stack(
            rasterise_contours(read_contours(case.label), scan, dataset.labels).classes
        )
        result = segmenter.predict_with_candidates(
            scan.get_channel_stack(), scan.grid.stack_spacing, channel_names=scan.channel_names
        )
        for value, (label, stability) in enumerate(zip(dataset.labels, result.stabilities, strict=True), 1):
            predicted = result.labels == value
            dice, volume_ml = compute_dice(predicted, truth == value), predicted.sum() * scan.grid.voxel_ml
            values = (
                round(float(number), 4) for number in (dice, volume_ml, stability, result.feature_distance)
            )
            yield Contour(pair, model_name, case.name, label.name, *values)


def flag_contours(contours: Sequence[Contour], thresholds: FlagThresholds) -> dict[Contour, list[str]]:
    """Return each contour's flags. Its model's predictions for the other cases are the volume references."""

    def find_codes(contour: Contour, plausible_range: tuple[float, float] | None) -> list[str]:
        codes = find_contour_flags(contour.volume_ml, contour.stability, plausible_range, thresholds)
        return [*codes, *["unusual-image"] * is_unusual_image(contour.feature_distance, thresholds)]

    unreliable_predictions = {
        (row.pair, row.model, row.case)
        for row in contours
        if set(find_codes(row, None)) & set(UNRELIABLE_CODES)
    }
    references = defaultdict(list)
    for row in contours:
        if (row.pair, row.model, row.case) not in unreliable_predictions:
            references[row.pair, row.model, row.label].append(row)
    flags = {}
    for row in contours:
        volumes = [
            other.volume_ml for other in references[row.pair, row.model, row.label] if other is not row
        ]
        flags[row] = find_codes(row, compute_plausible_range(volumes))
    return flags


def count_flagged(flags: dict[Contour, list[str]]) -> tuple[int, int, int, int]:
    """Return the number of flagged poor contours, poor contours, flagged good contours and good contours."""
    poor = [bool(codes) for contour, codes in flags.items() if contour.dice < POOR_DICE]
    good = [bool(codes) for contour, codes in flags.items() if contour.dice > GOOD_DICE]
    return sum(poor), len(poor), sum(good), len(good)


def choose_thresholds(contours: Sequence[Contour]) -> FlagThresholds:
    """Return the thresholds with the widest margin to both goals. Of equal ones, return the median."""
    distances = [contour.feature_distance for contour in contours if contour.dice > GOOD_DICE]
    max_distance = round(DISTANCE_MARGIN * float(np.percentile(distances, 95)), 3) if distances else np.inf

    def compute_margin(thresholds: FlagThresholds) -> float:
        flagged_poor, poor, flagged_good, good = count_flagged(flag_contours(contours, thresholds))
        return min(
            flagged_poor / max(poor, 1) - MIN_POOR_FLAGGED, MAX_GOOD_FLAGGED - flagged_good / max(good, 1)
        )

    candidates = [FlagThresholds(float(stability), max_distance) for stability in STABILITY_GRID]
    margins = np.array([compute_margin(candidate) for candidate in candidates])
    best_indices = np.flatnonzero(margins == margins.max())
    return candidates[best_indices[len(best_indices) // 2]]


def flag_with_other_pairs(
    contours: Sequence[Contour],
) -> Iterator[tuple[str, FlagThresholds, dict[Contour, list[str]]]]:
    """Yield each pair with the thresholds that the other pairs give, and its contours' flags under them."""
    for pair in sorted({contour.pair for contour in contours}):
        thresholds = choose_thresholds([contour for contour in contours if contour.pair != pair])
        yield pair, thresholds, flag_contours([row for row in contours if row.pair == pair], thresholds)


def print_report(contours: Sequence[Contour]) -> None:
    """Print a Markdown table by pair, the flags' counts, and the thresholds that all pairs give."""

    def print_row(name: str, model_count: object, limits: str, flags: dict[Contour, list[str]]) -> None:
        flagged_poor, poor, flagged_good, good = count_flagged(flags)
        print(f"| {name} | {model_count} | {limits} | {flagged_poor} of {poor} | {flagged_good} of {good} |")

    print(f"| Pair | Models | Thresholds | Flagged, Dice < {POOR_DICE} | Flagged, Dice > {GOOD_DICE} |")
    print("|---|---|---|---|---|")
    all_flags = {}
    for pair, thresholds, flags in flag_with_other_pairs(contours):
        limits = f"{thresholds.min_stability:g}, {thresholds.max_feature_distance:g}"
        print_row(pair, len({contour.model for contour in flags}), limits, flags)
        all_flags |= flags
    print_row("All", "", "", all_flags)
    for name, low, high in ("poor", -1, POOR_DICE), ("other", POOR_DICE, GOOD_DICE), ("good", GOOD_DICE, 2):
        rows = [codes for contour, codes in all_flags.items() if low < contour.dice < high]
        counts = dict(Counter(code for codes in rows for code in codes))
        print(f"{sum(map(bool, rows))} of {len(rows)} {name} contours are flagged: {counts}")
    print(f"All pairs give {choose_thresholds(contours)}.")
    counts = count_flagged(flag_contours(contours, DEFAULT_THRESHOLDS))
    print("{} flags {} of {} poor and {} of {} good contours.".format(DEFAULT_THRESHOLDS, *counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("signals", type=Path)
    parser.add_argument(
        "--add", nargs=3, action="append", default=[], metavar=("PAIR", "DIRECTORY", "WEIGHTS")
    )
    parser.add_argument("--manifest", type=Path)
    arguments = parser.parse_args()
    lines = arguments.signals.read_text().splitlines() if arguments.signals.exists() else []
    contours = TypeAdapter(list[Contour]).validate_python(list(csv.DictReader(lines)))
    for pair, directory, weights in arguments.add:
        name, model = Path(weights).stem, load_model(Path(weights), arguments.manifest)
        contours = [contour for contour in contours if (contour.pair, contour.model) != (pair, name)]
        contours += iter_contours(pair, name, model, Path(directory))
        columns = [field.name for field in fields(Contour)]
        arguments.signals.write_text(format_csv(columns, map(asdict, contours)))
    print_report(contours)


if __name__ == "__main__":
    main()
