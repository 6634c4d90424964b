"""The hold-out verdict on a model against a baseline, shared by the sites and the study."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Verdict = Literal["passed", "worse", "unchecked"]

# A baseline that over-segments overlaps small lesions by chance. So a label whose own Dice gains
# DECISIVE_DICE_GAIN may detect fewer lesions, by at most MAX_LOST_LESION_FRACTION of the baseline's.
DECISIVE_DICE_GAIN = 0.1
MAX_LOST_LESION_FRACTION = 0.25


class Margins(NamedTuple):
    """How far a model may score below its baseline without being `worse`."""

    pooled_dice: float
    label_dice: float
    lost_lesion_fraction: float  # of the lesions of one label that the baseline detects


HOLDOUT_MARGINS = Margins(0, 0.02, 0)
# Cross-validation scores short runs on fewer patients, which are noisier and weaker than the model itself.
CROSS_VALIDATION_MARGINS = Margins(0.02, 0.1, 0.1)


class LabelCounts(NamedTuple):
    """One label's agreement between a prediction and the annotations. Counts are additive over patients."""

    overlap_voxels: int = 0
    predicted_voxels: int = 0
    truth_voxels: int = 0
    lesion_count: int = 0
    detected_lesion_count: int = 0

    @property
    def dice(self) -> float:
        return compute_dice_from_counts(self.overlap_voxels, self.predicted_voxels + self.truth_voxels)


def compute_dice_from_counts(overlap_voxels: float, total_voxels: float) -> float:
    """Return Dice from the overlap and the summed sizes of two masks. Two empty masks score 1.

    This is the only definition of the score. `metrics.compute_dice` applies it to arrays.
    """
    return 2 * overlap_voxels / total_voxels if total_voxels else 1.0


def sum_counts(counts: Iterable[Sequence[int]]) -> LabelCounts:
    """Return the field-wise sum of `counts`."""
    return LabelCounts(*map(sum, zip(*counts, strict=True)))


def decide_verdict(
    label_names: Sequence[str],
    counts: Sequence[LabelCounts],
    baseline_counts: Sequence[LabelCounts],
    *,
    is_cross_validated: bool = False,
) -> tuple[Verdict, str | None]:
    """Return the verdict on a model and, unless it passed, the cause. The counts are per label.

    The cause is a clause that continues with "of" and the baseline's name.
    A model must keep the baseline's pooled Dice, within the margins. It must also keep each label's lesions
    and Dice, so that a gain on a large primary cannot hide a loss of nodes.
    """
    margins = CROSS_VALIDATION_MARGINS if is_cross_validated else HOLDOUT_MARGINS
    labels = list(zip(label_names, counts, baseline_counts, strict=True))
    for name, candidate, baseline in labels:
        has_decisive_gain = candidate.dice >= baseline.dice + DECISIVE_DICE_GAIN
        tolerance = MAX_LOST_LESION_FRACTION if has_decisive_gain else margins.lost_lesion_fraction
        lost_count = baseline.detected_lesion_count - candidate.detected_lesion_count
        if lost_count > tolerance * baseline.detected_lesion_count:
            return "worse", (
                f"it detects {candidate.detected_lesion_count} of {candidate.lesion_count} {name} lesions, "
                f"fewer than the {baseline.detected_lesion_count}"
            )
    dice, baseline_dice = sum_counts(counts).dice, sum_counts(baseline_counts).dice
    if dice < baseline_dice - margins.pooled_dice:
        return "worse", f"its Dice is {dice:.3f}, below the {baseline_dice:.3f}"
    for name, candidate, baseline in labels:
        if candidate.truth_voxels and candidate.dice < baseline.dice - margins.label_dice:
            return "worse", f"its Dice for {name} is {candidate.dice:.3f}, below the {baseline.dice:.3f}"
    if absent := [name for name, candidate, _ in labels if not candidate.truth_voxels]:
        return "unchecked", f"there is no contour of {' or '.join(absent)} to compare its result with that"
    return "passed", None
