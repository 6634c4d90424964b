from dataclasses import replace

import numpy as np

from shared.learning.adaptation.self_training import run_self_training, select_main_lesions
from tests.support.learning_cases import PLAN, create_case, create_phantom, has_same_weights


def test_main_lesions_are_kept_and_others_are_ignored():
    tumour = np.array([[[0.3, 0.45, 0.9, 0.9, 0, 0.6, 0, 0.45, 0, 0.9, 0.8]]], dtype=np.float32)
    probabilities = np.stack([1 - tumour, tumour], axis=1)
    unknown = select_main_lesions(probabilities, create_phantom(0), PLAN)
    assert np.flatnonzero(probabilities[0, 0, 0] < 0.5).tolist() == [2, 3, 9, 10]
    assert np.flatnonzero(unknown).tolist() == [5]


def test_main_lesions_are_selected_per_label():
    primary, node = np.array([[[[0.9] * 8 + [0, 0]]], [[[0] * 9 + [0.7]]]], dtype=np.float32)
    probabilities = np.stack([1 - primary - node, primary, node], axis=1)
    assert not select_main_lesions(probabilities).any() and probabilities[0, 2, 0, -1] > 0.5


def test_case_without_predicted_foreground_is_excluded_from_training(source, context):
    context, positive_cases = replace(context, steps=2), [create_phantom(20).drop_labels()]
    blank_cases = [create_case(np.zeros((10, 32, 32), dtype=np.int16), key="blank")]
    tuned = run_self_training(source.model, positive_cases, context)
    assert not has_same_weights(tuned, source.model)
    assert has_same_weights(tuned, run_self_training(source.model, positive_cases + blank_cases, context))
    assert run_self_training(source.model, blank_cases, context) is source.model
