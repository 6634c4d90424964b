from dataclasses import replace

import pytest

from shared.learning.adaptation import cross_validation
from shared.learning.adaptation.adapt import AdaptationResult, adapt_model
from shared.learning.adaptation.cross_validation import cross_validate
from shared.learning.evaluation.scoring import score_reviewed_slices
from tests.support.learning_cases import create_phantom, mark_reviewed_slices

TUMOUR_SLICES, EMPTY_SLICES = [3, 5], [0]


def create_result(model, source_weight=0):
    return AdaptationResult(model, "fast", source_weight, shift=0)


def create_cases(positive_count, negative_count=0, contrast=1.0):
    return [
        mark_reviewed_slices(
            create_phantom(30 + index, contrast), TUMOUR_SLICES if index < positive_count else EMPTY_SLICES
        )
        for index in range(positive_count + negative_count)
    ]


def test_each_patient_is_scored_once_by_a_model_that_did_not_train_on_it(source, context, monkeypatch):
    cases = create_cases(4, 2)
    cases[1] = replace(cases[1], patient=cases[0].patient)
    trained, scored = [], []

    def record_training(model, recipe, context, slices):
        assert any(case.has_foreground.any() for case in slices)
        trained.append({case.case.patient for case in slices})
        return model

    def record_scoring(model, cases, context):
        scored.append({case.patient for case in cases})
        return score_reviewed_slices(model, cases, context)

    monkeypatch.setattr(cross_validation, "fine_tune_model", record_training)
    monkeypatch.setattr(cross_validation, "score_reviewed_slices", record_scoring)
    score = cross_validate(source.model, create_result(source.model), cases, context)

    patients = {case.patient for case in cases}
    assert scored.pop() == patients  # by the adapted model
    assert sorted(patient for fold in scored for patient in fold) == sorted(patients)
    assert trained == [patients - fold for fold in scored]
    assert score == score_reviewed_slices(source.model, cases, context)


def test_gain_requires_both_the_fold_models_and_the_adapted_model_to_gain(source, context):
    cases = create_cases(3, contrast=-0.3)
    tuned = adapt_model(source.model, cases, replace(context, steps=40), has_holdout=False).model
    source_dice = score_reviewed_slices(source.model, cases, context).dice

    def compute_gain(adapted):
        return cross_validate(source.model, adapted, cases, replace(context, steps=400)).dice - source_dice

    assert compute_gain(create_result(tuned)) > 0.1
    assert compute_gain(create_result(tuned, source_weight=1)) == pytest.approx(0)
    assert compute_gain(create_result(source.model)) == pytest.approx(0)


@pytest.mark.parametrize(("patient_count", "slices"), [(2, [3, 4, 5]), (4, [4])])
def test_too_few_contoured_patients_or_slices_give_no_score(source, context, patient_count, slices):
    cases = [mark_reviewed_slices(create_phantom(seed), slices) for seed in range(patient_count)]
    assert cross_validate(source.model, create_result(source.model), cases, context) is None


@pytest.mark.parametrize(("source_weight", "expected_weight"), [(0, 0.5), (0.6, 0.6)])
def test_fold_models_are_at_least_half_source_model(
    source, context, monkeypatch, source_weight, expected_weight
):
    weights = []
    monkeypatch.setattr(cross_validation, "fine_tune_model", lambda model, *_: model)
    monkeypatch.setattr(
        cross_validation, "interpolate_weights", lambda model, _, weight: weights.append(weight) or model
    )
    cross_validate(source.model, create_result(source.model, source_weight), create_cases(3), context)
    assert weights == [expected_weight] * 3
