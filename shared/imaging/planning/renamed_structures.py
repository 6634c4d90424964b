"""Recognise the structures of a prediction that a clinician has renamed, by their position."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.ingest.alignment import align_structures
from shared.imaging.ingest.matching import find_unmatched_lesions
from shared.imaging.model.contours import Contours, Structure
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan
from shared.imaging.model.structure_names import is_derived_volume, rank_match
from shared.learning.data.lesions import find_bounding_box, label_components

_MIN_DICE = 0.5
_MIN_COVERED_FRACTION = 0.3  # of a predicted lesion, for a structure to contain it
_MAX_VOLUME_RATIO = 2 / _MIN_DICE - 1  # a larger structure cannot reach `_MIN_DICE`


class _PredictedLesions:
    """The 26-connected components of a prediction, numbered from 1 across its labels."""

    def __init__(self, predicted: NDArray[np.uint8]) -> None:
        self._box = find_bounding_box(predicted > 0)
        cropped = predicted[self._box]
        self._numbers = np.zeros(cropped.shape, dtype=np.int32)
        self.label_indices = [-1]  # by lesion number
        for value in np.unique(cropped[cropped > 0]).tolist():
            components, count = label_components(cropped == value)
            self._numbers[components > 0] = components[components > 0] + len(self.label_indices) - 1
            self.label_indices += [value - 1] * count
        self._sizes = np.bincount(self._numbers.ravel(), minlength=1)

    def find_contained(self, contours: Contours, structure: Structure, scan: Scan) -> tuple[set[int], float]:
        """Return the numbers of the lesions that `structure` contains, and its Dice with their union."""
        with suppress(InvalidInputError):  # a structure outside the image contains none
            mask = align_structures(contours, [structure], scan)[0][0].rasterise(scan.grid)
            overlaps = np.bincount(self._numbers[mask[self._box]], minlength=len(self._sizes))
            numbers = 1 + np.flatnonzero(overlaps[1:] >= _MIN_COVERED_FRACTION * self._sizes[1:])
            total = np.count_nonzero(mask) + self._sizes[numbers].sum()
            return set(numbers.tolist()), float(2 * overlaps[numbers].sum() / max(int(total), 1))
        return set(), 0.0


def restore_label_names(
    contours: Contours, scan: Scan, labels: Sequence[Label], predicted: NDArray[np.uint8]
) -> Contours:
    """Return the tumour structures of `contours`, with each renamed one under its label's name.

    `predicted` is (z, y, x) on the grid of `scan`, with i + 1 for `labels[i]`. A structure takes a label if
    its name or its export tag marks it as tumour, and it alone matches predicted lesions of that label. Any
    other structure that may be tumour gets a name that makes its voxels unknown instead of background.
    """
    named = [item for item in contours.structures if any(rank_match(item.name, label) for label in labels)]
    lesion_like = find_unmatched_lesions(contours, {0: named}, labels)
    others = [
        item
        for item in contours.structures
        if item.sections and item not in named and not is_derived_volume(item.name)
    ]
    lesions = _PredictedLesions(predicted)
    max_volume_ml = _MAX_VOLUME_RATIO * np.count_nonzero(predicted) * scan.grid.voxel_ml
    matches = {}
    for item in others:
        if (item.volume_ml or 0) <= max_volume_ml:
            numbers, dice = lesions.find_contained(contours, item, scan)
            if dice >= _MIN_DICE:
                matches[item] = numbers
    claim_counts = Counter(number for numbers in matches.values() for number in numbers)
    for item in named if matches else ():
        claim_counts.update(lesions.find_contained(contours, item, scan)[0])
    structures, notes = list(named), []
    for item in others:
        numbers = matches.get(item, set())
        label_indices = {lesions.label_indices[number] for number in numbers}
        is_unique = len(label_indices) == 1 and all(claim_counts[number] == 1 for number in numbers)
        if is_unique and (item in lesion_like or item.is_exported):
            structures.append(replace(item, name=labels[label_indices.pop()].name))
            notes.append(f'"{item.name}" matches predicted "{structures[-1].name}", and was read as it.')
        elif item in lesion_like:
            structures.append(item)
        elif numbers or item.is_exported:
            structures.append(replace(item, name=f"{item.name} (possible lesion)"))
    return replace(contours, structures=structures, notes=[*contours.notes, *notes])
