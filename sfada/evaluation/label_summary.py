"""Lesion counts, volumes and editing effort for each label, over the cases of an evaluation."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from pydantic import BaseModel

from sfada.evaluation.scores import CaseScore


class LabelSummary(BaseModel, frozen=True):
    """Counts and volumes are totals over the scores; `surface_dice` and `added_path_mm` are means."""

    label: str
    lesion_count: int
    detected_lesion_count: int
    false_positive_count: int
    truth_ml: float | None  # None for 2D images, whose added path is in pixels
    predicted_ml: float | None
    surface_dice: float
    added_path_mm: float

    def describe_detection(self) -> str:
        """Return the counts and volumes as a phrase for a printed summary."""
        volumes, unit = "", "px"
        if self.truth_ml is not None:
            volumes, unit = f"{self.predicted_ml:.1f} ml predicted for {self.truth_ml:.1f} ml true, ", "mm"
        return (
            f"{self.detected_lesion_count} of {self.lesion_count} lesions detected, "
            f"{self.false_positive_count} false positive{'s' * (self.false_positive_count != 1)}, "
            f"{volumes}surface Dice {self.surface_dice:.3f}, "
            f"added path {self.added_path_mm:.0f} {unit} per case"
        )


def _sum_volumes(volumes_ml: list[float | None]) -> float | None:
    return None if None in volumes_ml else sum(filter(None, volumes_ml), 0.0)


def summarise_labels(scores: Iterable[CaseScore]) -> list[LabelSummary]:
    """Aggregate `scores` by label, in order of first appearance."""
    scores_by_label = defaultdict[str, list[CaseScore]](list)
    for score in scores:
        scores_by_label[score.label].append(score)
    return [
        LabelSummary(
            label=label,
            lesion_count=sum(score.lesion_count for score in group),
            detected_lesion_count=sum(score.detected_lesion_count for score in group),
            false_positive_count=sum(score.false_positive_count for score in group),
            truth_ml=_sum_volumes([score.truth_ml for score in group]),
            predicted_ml=_sum_volumes([score.predicted_ml for score in group]),
            surface_dice=fmean(score.surface_dice for score in group),
            added_path_mm=fmean(score.added_path_mm for score in group),
        )
        for label, group in scores_by_label.items()
    ]
