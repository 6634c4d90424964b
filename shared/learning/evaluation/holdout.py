"""Selection of the hold-out patients, who are permanently excluded from training."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.learning.config.cases import Case

MIN_PATIENTS = 3
MIN_TUMOUR_SLICES = 8


@dataclass(frozen=True)
class HoldoutSplit:
    """A pool's cases, partitioned by patient."""

    patients: set[str]  # the hold-out patients
    training_cases: list[Case]
    holdout_cases: list[Case]
    is_sufficient: bool  # whether `holdout_cases` can support a verdict


def split_holdout(cases: Sequence[Case], patients: set[str] | None = None) -> HoldoutSplit:
    """Partition `cases` by the hold-out `patients`, which default to those of a site's first adapt job."""
    if patients is None:
        patients = select_holdout_patients(cases, set(), set())
    training_cases = [case for case in cases if case.patient not in patients]
    holdout_cases = [case for case in cases if case.patient in patients]
    return HoldoutSplit(patients, training_cases, holdout_cases, is_sufficient_holdout(holdout_cases))


def is_sufficient_holdout(cases: Sequence[Case]) -> bool:
    """Return whether `cases` have at least MIN_PATIENTS patients and MIN_TUMOUR_SLICES tumour slices."""
    return _meets_minimum_size(list(count_tumour_slices(cases).values()))


def select_holdout_patients(
    cases: Sequence[Case], existing_holdout: set[str], trained_patients: set[str]
) -> set[str]:
    """Extend `existing_holdout` to a sufficient size, if at least as much training data remains.

    Patients in `trained_patients`, on whom an earlier model was trained, are selected only if the others are
    insufficient. Each model starts from the source model, so this can bias the comparison only toward the
    earlier model.
    """
    tumour_slices, patient_labels = count_tumour_slices(cases), _get_patient_labels(cases)

    def get_labels(patients: set[str]) -> set[int]:
        return {label for patient in patients for label in patient_labels.get(patient, ())}

    def preserves_training_labels(holdout: set[str]) -> bool:
        return get_labels(set(patient_labels) - holdout) == get_labels(set(patient_labels) - existing_holdout)

    def get_slice_counts(patients: set[str]) -> list[int]:
        return [tumour_slices[patient] for patient in patients if patient in tumour_slices]

    def extend_holdout(candidates: set[str], slices_per_patient: float) -> set[str] | None:
        def compute_sort_key(patient: str) -> tuple[float, bytes]:
            # The hash breaks ties independently of import order.
            return abs(tumour_slices[patient] - slices_per_patient), hashlib.sha256(patient.encode()).digest()

        selected = set(existing_holdout)
        ordered = sorted(candidates - existing_holdout, key=compute_sort_key)
        # A verdict needs a contour of each label, so patients who add a label are selected first.
        for patient in ordered:
            if patient_labels[patient] - get_labels(selected) and preserves_training_labels(
                selected | {patient}
            ):
                selected.add(patient)
        for patient in ordered:
            if not _meets_minimum_size(get_slice_counts(selected)) and preserves_training_labels(
                selected | {patient}
            ):
                selected.add(patient)
        holdout, remaining = get_slice_counts(selected), get_slice_counts(set(tumour_slices) - selected)
        has_enough_training_data = len(remaining) >= len(holdout) and sum(remaining) >= sum(holdout)
        return selected if _meets_minimum_size(holdout) and has_enough_training_data else None

    for candidates in set(tumour_slices) - trained_patients, set(tumour_slices):
        # An equal slice count per patient holds out the fewest annotations, but may need too many patients.
        for slices_per_patient in MIN_TUMOUR_SLICES / MIN_PATIENTS, MIN_TUMOUR_SLICES / 2:
            if selected := extend_holdout(candidates, slices_per_patient):
                return selected
    return set(existing_holdout)


def _meets_minimum_size(tumour_slices: list[int]) -> bool:
    return len(tumour_slices) >= MIN_PATIENTS and sum(tumour_slices) >= MIN_TUMOUR_SLICES


def _get_patient_labels(cases: Sequence[Case]) -> dict[str, set[int]]:
    """Return the label values that each patient's annotations contain."""
    patient_labels = defaultdict[str, set[int]](set)
    for case in cases:
        if case.is_annotated():
            labels = case.get_reviewed_labels()
            patient_labels[case.patient].update(np.unique(labels[labels > 0]).tolist())
    return patient_labels


def count_tumour_slices(cases: Sequence[Case]) -> Counter[str]:
    """Return the number of contoured slices of each patient who has one, in the order of `cases`."""
    counts: Counter[str] = Counter()
    for case in cases:
        if case.is_annotated() and (count := int(case.get_reviewed_labels().any(axis=(1, 2)).sum())):
            counts[case.patient] += count
    return counts
