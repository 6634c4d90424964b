import numpy as np

from shared.learning.selection.patient_balanced import select_patient_balanced
from shared.learning.selection.pool import Pool
from tests.support.learning_cases import create_case


def select_images(patients, distances, budget):
    cases = [
        create_case(np.zeros((1, 4, 4)), key=f"{index:03}", patient=patient, spacing=(1, 1, 1))
        for index, patient in enumerate(patients)
    ]
    pool = Pool.from_cases(cases, {case.key: np.ones(1, bool) for case in cases})
    selected = select_patient_balanced(pool, np.float32(distances), np.ones(len(cases), np.float32), budget)
    return [(distances[row], reason) for row, reason in selected]


def test_single_image_patients_are_selected_from_both_ends_of_the_ranking():
    assert select_images("abcdef", [3, 4, 1, 6, 2, 5], 3) == [
        (6, "target-specific"),
        (1, "source-like"),
        (5, "target-specific"),
    ]


def test_near_duplicate_frames_of_a_video_are_not_selected_together():
    distances = sorted(distance for distance, _ in select_images("a" * 50, list(range(50)), 4))
    assert np.diff(distances).min() >= 5
