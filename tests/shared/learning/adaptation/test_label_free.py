from dataclasses import replace

import pytest

from shared.core.errors import SfadaError
from shared.learning.adaptation.label_free import adapt_label_free
from shared.learning.config.plan import Model
from tests.support.learning_cases import create_phantom, has_same_weights

CASES = [create_phantom(seed).drop_labels() for seed in range(20, 23)]


def test_default_method_keeps_high_confidence_model(source, context):
    adapted = adapt_label_free(source.model, CASES, context)
    assert "could lower its accuracy" in adapted.note
    assert all(adapted.model.weights[name] is value for name, value in source.model.weights.items())


def test_default_method_trains_low_confidence_model(source, context):
    scaled_head = {
        name: value / 10 for name, value in source.model.weights.items() if name.startswith("head.")
    }
    low_confidence_model = Model(source.model.plan, source.model.weights | scaled_head)
    adapted = adapt_label_free(low_confidence_model, CASES, replace(context, steps=2))
    assert not has_same_weights(adapted.model, low_confidence_model) and "trained on its own" in adapted.note


def test_default_method_trains_confident_model_of_fixed_anatomy(organ_source, context):
    adapted = adapt_label_free(organ_source.model, CASES, replace(context, steps=2))
    assert not has_same_weights(adapted.model, organ_source.model) and "trained on its own" in adapted.note


def test_label_free_adaptation_rejects_empty_case_list(source, context):
    with pytest.raises(SfadaError, match="no case"):
        adapt_label_free(source.model, [], context)


def test_default_method_keeps_model_without_foreground_predictions(source, context):
    bias = source.model.weights["head.bias"].copy()
    bias[0] += 1000
    background_model = Model(source.model.plan, source.model.weights | {"head.bias": bias})
    adapted = adapt_label_free(background_model, CASES, context)
    assert adapted.model is background_model and "finds no tumour" in adapted.note
