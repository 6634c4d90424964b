"""The default selector: STDR's two criteria, applied per patient and weighted by slice utility.

A ranking of the whole pool would spend the budget on empty slices, which are nearest to the references, and
on adjacent slices of a few outlier patients, which are farthest.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shared.learning.config.cases import Floats, Indices, are_2d_images
from shared.learning.config.options import Reason
from shared.learning.inference.projection import SliceFeatures
from shared.learning.selection.pool import Pool
from shared.learning.selection.stdr import SelectedRows

NEIGHBOURHOOD_MM = 8.0
TISSUE_UTILITY = 0.3  # utility of a slice with tissue but no predicted foreground
REFERENCE_WEIGHT = 0.5
NEIGHBOURHOOD_RANK = 0.1  # for 2D images, as a fraction of the patient's ranking by reference distance
MIN_EXTENT_AREA = 0.08  # of the case's largest predicted area, for a slice to count toward the extent
POSITION_MARGIN = 0.1  # beyond each end of the extent, so that training includes empty slices
POSITION_TOLERANCE = 0.1


def compute_slice_utility(features: SliceFeatures) -> Floats:
    """Return each slice's utility, from 0 for air to 1 for the case's most likely tumour slice."""

    def scale_to_maximum(values: Floats) -> Floats:
        return np.asarray(values / (values.max() or 1))

    tumour = np.sqrt(scale_to_maximum(features["tumour"]))
    return np.asarray(
        TISSUE_UTILITY * scale_to_maximum(features["tissue"]) + (1 - TISSUE_UTILITY) * tumour, np.float32
    )


def compute_slice_position(features: SliceFeatures) -> Floats:
    """Return each slice's position along the predicted structure, which extends from 0 to 1."""
    areas = features["tumour"]
    first, last = np.flatnonzero(areas >= MIN_EXTENT_AREA * areas.max())[[0, -1]]
    return np.asarray((np.arange(len(areas)) - first + 0.5) / (last - first + 1), np.float32)


def select_patient_balanced(
    pool: Pool, distances: Floats, utilities: Floats, budget: int, positions: Floats | None = None
) -> SelectedRows:
    """Select `budget` rows, each from the patient with the fewest selected slices so far.

    The criterion alternates between source-like and target-specific. With each row's `positions`, the
    selected slices also cover the structure evenly from end to end.
    """
    case_indices: dict[str, list[int]] = defaultdict(list)
    for case_index, case in enumerate(pool.cases):
        case_indices[case.patient].append(case_index)
    patients = [_PatientCandidates(pool, indices, distances, utilities) for indices in case_indices.values()]
    if are_2d_images(pool.cases):
        patients = _order_from_both_ends(patients)
    queue = [(patient.previous_count, patient_index) for patient_index, patient in enumerate(patients)]
    heapq.heapify(queue)
    selected: SelectedRows = []
    while queue and len(selected) < budget:
        selected_count, patient_index = heapq.heappop(queue)
        reason: Reason = "source-like" if (selected_count + patient_index) % 2 else "target-specific"
        position = np.interp(len(selected) + 0.5, [0, budget], [-POSITION_MARGIN, 1 + POSITION_MARGIN])
        selected.append((patients[patient_index].select_row(reason, positions, position), reason))
        if patients[patient_index].is_available.any():
            heapq.heappush(queue, (selected_count + 1, patient_index))
    return selected


def _order_from_both_ends(patients: list["_PatientCandidates"]) -> list["_PatientCandidates"]:
    """Alternate the patients who are farthest from the references with those who are nearest.

    A pool of 2D images often has more patients than the budget has slices, so this order is the selection.
    """
    ranked = sorted(patients, key=lambda patient: patient.mean_distance)
    return [ranked[index // 2 if index % 2 else -1 - index // 2] for index in range(len(ranked))]


class _PatientCandidates:
    """One patient's available slices, with utilities that decay near previously selected slices."""

    def __init__(self, pool: Pool, case_indices: list[int], distances: Floats, utilities: Floats) -> None:
        self._rows = np.concatenate([pool.get_case_rows(case_index) for case_index in case_indices])
        self._case, self._slice = pool.case[self._rows], pool.slice[self._rows]
        self._pool, self._utilities = pool, utilities[self._rows].astype(np.float64)
        self._distance_ranks = distances[self._rows].argsort(kind="stable").argsort() / len(self._rows)
        self._is_2d = are_2d_images(pool.cases[case_index] for case_index in case_indices)
        self.mean_distance = float(distances[self._rows].mean())
        self.is_available = np.ones(len(self._rows), dtype=bool)
        self.previous_count = 0
        for case_index, slices in self._iter_unavailable_slices(case_indices):
            self.previous_count += len(slices)
            for index in slices:
                self._discount_neighbours(case_index, index)

    def select_row(self, reason: Reason, positions: Floats | None, target_position: float) -> int:
        criterion = self._distance_ranks if reason == "target-specific" else 1 - self._distance_ranks
        scores = self._utilities * (1 + REFERENCE_WEIGHT * criterion)
        if positions is not None:
            scores /= 1 + ((positions[self._rows] - target_position) / POSITION_TOLERANCE) ** 4
        best = int(np.where(self.is_available, scores, -1).argmax())
        self.is_available[best] = False
        if self._is_2d:
            # Frames have no position, but near-duplicate frames have almost the same reference distance.
            rank_offsets = (self._distance_ranks - self._distance_ranks[best]) / NEIGHBOURHOOD_RANK
            self._utilities *= 1 - np.exp(-(rank_offsets**2))
        else:
            self._discount_neighbours(self._case[best], self._slice[best])
        return int(self._rows[best])

    def _iter_unavailable_slices(self, case_indices: list[int]) -> Iterator[tuple[int, Indices]]:
        for case_index in case_indices:
            all_slices = np.arange(self._pool.cases[case_index].shape[0])
            yield (
                case_index,
                np.setdiff1d(all_slices, self._slice[self._case == case_index], assume_unique=True),
            )

    def _discount_neighbours(self, case_index: int, index: int) -> None:
        distance_mm = (self._slice - index) * self._pool.cases[case_index].spacing[0]
        self._utilities *= 1 - (self._case == case_index) * np.exp(-((distance_mm / NEIGHBOURHOOD_MM) ** 2))
