from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sfada.study import adaptation
from sfada.study.methods import METHODS
from sfada.study.runner import fit_within_budget
from shared.learning.adaptation import cross_validation, interpolated_self_training, three_stages
from shared.learning.evaluation.holdout import select_holdout_patients
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN, create_phantom, mark_reviewed_slices


def create_constant_model(predicts_tumour: bool):
    """Return a model that predicts tumour on every pixel or on none."""
    model = initialise_model(PLAN, 0)
    model.weights["head.bias"] = np.array([0, 100 if predicts_tumour else -100], dtype=np.float32)
    return model


@pytest.mark.parametrize(
    ("patient_count", "source_predicts_tumour", "expected_outcome", "expected_tumour"),
    [(7, False, "passed", True), (7, True, "worse", True), (2, True, "unchecked", False)],
)
def test_default_adaptation_excludes_holdout_patients_and_applies_verdict(
    trial, monkeypatch, patient_count, source_predicts_tumour, expected_outcome, expected_tumour
):
    cases = [mark_reviewed_slices(create_phantom(index), [3, 4, 5]) for index in range(patient_count)]
    received = {}

    def fake_adapt_model(source, cases, context, *, has_holdout):
        received.update(patients={case.patient for case in cases}, has_holdout=has_holdout)
        return SimpleNamespace(model=create_constant_model(not source_predicts_tumour), source_weight=0)

    monkeypatch.setattr(adaptation, "adapt_model", fake_adapt_model)
    trial = replace(trial, source=replace(trial.source, model=create_constant_model(source_predicts_tumour)))
    fitted = adaptation.adapt_with_holdout(trial, cases)

    holdout_patients = select_holdout_patients(cases, set(), set())
    assert received == {
        "patients": {case.patient for case in cases} - holdout_patients,
        "has_holdout": bool(holdout_patients),
    }
    assert (fitted.outcome, fitted.holdout_patient_count) == (expected_outcome, len(holdout_patients))
    assert fitted.predict(create_phantom(50)).any() == expected_tumour


@pytest.mark.parametrize(("fold_predicts_tumour", "expected_outcome"), [(True, "passed"), (False, "worse")])
def test_small_pool_gets_cross_validated_verdict(trial, monkeypatch, fold_predicts_tumour, expected_outcome):
    cases = [mark_reviewed_slices(create_phantom(index), [3, 4, 5]) for index in range(4)]
    adapted = SimpleNamespace(model=create_constant_model(True), source_weight=0)
    monkeypatch.setattr(adaptation, "adapt_model", lambda *_, **__: adapted)
    monkeypatch.setattr(cross_validation, "MIN_SOURCE_WEIGHT", 0)
    monkeypatch.setattr(
        cross_validation, "fine_tune_model", lambda *_: create_constant_model(fold_predicts_tumour)
    )
    trial = replace(trial, source=replace(trial.source, model=create_constant_model(True)))
    fitted = adaptation.adapt_with_holdout(trial, cases)

    assert (fitted.outcome, fitted.holdout_patient_count) == (expected_outcome, 0)


def test_three_stages_use_pseudo_labels_and_first_stage_does_not(trial):
    cases = trial.annotator.annotate_rows(np.flatnonzero(trial.annotator.get_tumour_row_mask())[:2])

    def uses_pseudo_labels(fit):
        stages = set()
        fit(
            replace(
                trial,
                context=replace(trial.context, progress_callback=lambda progress: stages.add(progress.stage)),
            ),
            cases,
        )
        return "Fine-tuning with pseudo-labels" in stages

    assert uses_pseudo_labels(adaptation.adapt_in_three_stages)
    assert not uses_pseudo_labels(adaptation.run_first_stage)


@pytest.fixture
def record_training(trial, monkeypatch):
    """A function that runs a method, and returns its training recipes and reviewed slice masks."""
    monkeypatch.setattr(interpolated_self_training, "EARLY_STOP_SOURCE_WEIGHT", 1)  # Never stop early.

    monkeypatch.setattr(adaptation, "cross_validate", lambda *_: None)

    def run_method(method, budget_fraction):
        recipes = []
        monkeypatch.setattr(
            three_stages, "train_model", lambda model, recipe, *_: recipes.append(recipe) or model
        )
        _, cases = fit_within_budget(
            METHODS[method], replace(trial, context=replace(trial.context, steps=None)), budget_fraction
        )
        return recipes, [case.get_reviewed_slices().tolist() for case in cases]

    return run_method


def test_default_adaptation_method_combines_default_recipes_with_random_selection(record_training):
    (recipes, slices), default, random = (
        record_training(name, 0.5) for name in ("default-adaptation", "default", "random")
    )
    assert recipes == default[0] != random[0]
    assert slices == random[1] != default[1]


def test_all_labels_long_uses_all_slices_with_default_steps_and_augmentation(record_training):
    ((long_recipe,), slices), (stages, _) = (
        record_training("all-labels-long", 1),
        record_training("default", 0.5),
    )
    assert np.all(slices)
    assert long_recipe == replace(stages[-1], steps=sum(stage.steps for stage in stages))
