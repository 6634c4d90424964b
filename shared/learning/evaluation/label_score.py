"""The metrics of one label in one case. This module imports no numerical library: the API stores the type."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LabelScore:
    """Agreement between a predicted and a true mask. Distances are None if exactly one mask is empty."""

    dice: float
    surface_dice: float
    added_path_mm: float
    hd95_mm: float | None
    asd_mm: float | None
    assd_mm: float | None
    truth_ml: float
    predicted_ml: float
    lesion_count: int
    detected_lesion_count: int
    false_positive_count: int
