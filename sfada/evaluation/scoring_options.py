"""Evaluation thresholds. This module imports no numerical library, to keep CLI startup fast."""

import math
from dataclasses import asdict, dataclass
from typing import Literal

from shared.core.errors import InvalidInputError
from shared.learning.config.options import DEFAULT_TOLERANCE_MM

LengthUnit = Literal["mm", "px"]


@dataclass(frozen=True)
class ScoringOptions:
    """The minimum lesion volume, and the distance tolerance of surface Dice and added path."""

    min_lesion_ml: float = 0.1
    tolerance_mm: float = DEFAULT_TOLERANCE_MM

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < math.inf:
                raise InvalidInputError(
                    f"--{name.replace('_', '-')} must be a finite number of at least 0, not {value:g}."
                )

    def describe_thresholds(self, unit: LengthUnit = "mm") -> str:
        """Return the two thresholds as sentences for a report. A pixel of a 2D image counts as 1 mm."""
        if unit == "px":
            return (
                "The images are 2D and have no spacing, so every length is in pixels and there are no "
                f"volumes. A lesion is an 8-connected component of at least {1000 * self.min_lesion_ml:g} "
                "pixels, and any overlap detects it. Surface Dice and added path use a tolerance of "
                f"{self.tolerance_mm:g} pixels."
            )
        return (
            f"A lesion is a 26-connected component of at least {self.min_lesion_ml:g} ml, and any overlap "
            f"detects it. Surface Dice and added path use a tolerance of {self.tolerance_mm:g} mm."
        )


DEFAULT_SCORING = ScoringOptions()
