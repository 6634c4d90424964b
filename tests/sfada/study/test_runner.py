import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from sfada.study import runner, source_models
from sfada.study.methods import METHODS, Method
from sfada.study.runner import SUMMARY_FILES, fit_within_budget, run_study
from shared.core.errors import SfadaError
from tests.support.study_samples import (
    modify_label_file,
    read_csv_rows,
    read_dataset_json,
    update_dataset_json,
)


@pytest.fixture
def run_without_plots(monkeypatch):
    """A function that runs a study without figures, and returns the settings that it computed as tuples."""
    computed, run_setting = [], runner._run_setting
    monkeypatch.setattr(runner, "render_budget_plot", lambda _: b"")
    monkeypatch.setattr(runner, "render_tsne_plot", lambda _: b"")
    monkeypatch.setattr(
        runner, "_run_setting", lambda *arguments: computed.append(arguments[0]) or run_setting(*arguments)
    )

    def run_and_list_settings(study, status_callback=lambda _: None, **changes):
        computed.clear()
        run_study(replace(study, **changes), status_callback)
        return [tuple(vars(setting).values()) for setting in computed]

    return run_and_list_settings


def test_all_methods_write_results_with_equal_budgets(study):
    run_study(replace(study, methods=["all"]), lambda _: None)
    header = "method,budget,seed,case,label,dice,hd95_mm,asd_mm,annotated_slices,tumour_slices,cases_opened"
    header += ",seconds,lesion_count,detected_lesion_count,false_positive_count,truth_ml,predicted_ml"
    results_path = study.output_directory / "results.csv"
    assert results_path.read_text().splitlines()[0] == header + ",surface_dice,added_path_mm"
    rows = read_csv_rows(results_path)
    test_cases = read_dataset_json(study.target)["test"]
    expected = [
        (method, case, label) for method in METHODS for case in test_cases for label in ("GTVp", "GTVn")
    ]
    assert [(row["method"], row["case"], row["label"]) for row in rows] == expected
    costs = {
        (row["budget"], row["annotated_slices"]) for row in rows if METHODS[row["method"]].has_exact_budget
    }
    assert costs == {("0.0", "0"), ("0.5", "9"), ("1.0", "18")}
    assert all(int(row["tumour_slices"]) <= int(row["annotated_slices"]) for row in rows)
    assert {row["cases_opened"] for row in rows if row["method"] == "default"} == {"3"}
    assert all((study.output_directory / name).stat().st_size > 500 for name in SUMMARY_FILES)


def test_two_folds_score_each_case_once_per_seed(study, run_without_plots):
    run_without_plots(study, seed_count=2, fold_count=2)
    cases = read_dataset_json(study.target)["train"] + read_dataset_json(study.target)["test"]
    scored = sorted(
        (row["seed"], row["case"]) for row in read_csv_rows(study.output_directory / "results.csv")
    )
    assert scored == sorted((seed, case) for seed in "01" for case in cases for _ in ("GTVp", "GTVn"))


def test_parallel_results_match_sequential_results(study, tmp_path):
    def compute_scores(process_count):
        output_directory = tmp_path / str(process_count)
        run_study(
            replace(
                study,
                methods=["source", "random-stage1"],
                process_count=process_count,
                output_directory=output_directory,
            ),
            lambda _: None,
        )
        rows = read_csv_rows(output_directory / "results.csv")
        return {
            (row["method"], row["case"], row["label"], row["tumour_slices"]): float(row["dice"])
            for row in rows
        }

    assert compute_scores(2) == pytest.approx(compute_scores(1), abs=0.01)


def test_interrupted_study_resumes_with_missing_runs_only(study, run_without_plots):
    def interrupt_after_first_run(message):
        if message.startswith("1/2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_without_plots(study, interrupt_after_first_run, methods=["source", "random-stage1"])
    stored_rows = read_csv_rows(study.output_directory / "results.csv")
    assert run_without_plots(study, methods=["source", "random-stage1"]) == [("random-stage1", 0.5, 0, 0)]
    assert stored_rows
    assert read_csv_rows(study.output_directory / "results.csv")[: len(stored_rows)] == stored_rows
    assert run_without_plots(study, methods=["random-stage1"], budgets=[0.5, 0.6]) == [
        ("random-stage1", 0.6, 0, 0)
    ]


def test_changed_settings_or_contours_invalidate_stored_results(mutable_study, run_without_plots):
    assert run_without_plots(mutable_study) and not run_without_plots(mutable_study)
    assert run_without_plots(mutable_study, context=replace(mutable_study.context, steps=1))
    modify_label_file(
        mutable_study.target,
        read_dataset_json(mutable_study.target)["test"][0],
        lambda mask: np.roll(mask, 2, axis=2),
    )
    assert run_without_plots(mutable_study)


def test_changed_code_digest_is_reported_for_stored_results(study, run_without_plots, monkeypatch):
    run_without_plots(study)
    monkeypatch.setattr(runner, "METHOD_CODE_DIGEST", "edited")
    messages = []
    run_without_plots(study, messages.append)
    assert any("The code has changed since source ran" in line for line in messages)


def test_source_model_is_reused_for_different_target(study, mutable_study, run_without_plots, monkeypatch):
    run_without_plots(study)
    monkeypatch.setattr(source_models, "train_source", lambda *_: pytest.fail("trained again"))
    split = read_dataset_json(mutable_study.target)
    update_dataset_json(mutable_study.target, train=split["test"], test=split["train"])
    assert run_without_plots(mutable_study, output_directory=study.output_directory / "other")


def test_method_has_no_access_to_test_cases_or_unselected_labels(
    mutable_study, run_without_plots, monkeypatch
):
    case_lists = []

    def record_cases(trial, cases):
        case_lists.extend([cases, trial.pool.cases, trial.images, list(trial.annotator.truth.values())])
        return trial.wrap_model(trial.source.model)

    monkeypatch.setitem(METHODS, "spy", replace(METHODS["foreground-random"], fit=record_cases))
    run_without_plots(mutable_study, methods=["spy"], budgets=[0.2])
    fit_cases, *unlabelled, _ = case_lists
    assert all(
        {case.patient for case in cases} == set(read_dataset_json(mutable_study.target)["train"])
        for cases in case_lists
    )
    assert all(case.load_labels is None for cases in unlabelled for case in cases)
    annotated = [case for case in fit_cases if case.load_labels]
    assert sum(case.get_reviewed_slices().sum() for case in annotated) == 3
    assert not any(case.load_labels()[~case.get_reviewed_slices()].any() for case in annotated)


def test_empty_pool_allows_only_label_free_methods(mutable_study, run_without_plots):
    update_dataset_json(mutable_study.target, train=[])
    assert len(run_without_plots(mutable_study, methods=["source", "tent"])) == 2
    with pytest.raises(SfadaError, match="random selects from the target's `train` cases"):
        run_without_plots(mutable_study, methods=["random"])


def test_selector_exceeding_budget_raises_error(trial):
    over_budget_method = Method(METHODS["source"].fit, lambda _, budget: np.arange(budget + 1))
    with pytest.raises(ValueError, match="Expected 9 distinct slices from the selector, got 10"):
        fit_within_budget(over_budget_method, trial, 0.5)


def test_annotations_without_tumour_skip_adaptation(trial):
    background_only_method = replace(
        METHODS["random"], select=lambda *_: np.flatnonzero(~trial.annotator.get_tumour_row_mask())[:1]
    )
    assert fit_within_budget(background_only_method, trial, 0.01)[0].outcome == "no tumour annotated"


@pytest.mark.parametrize("budget", [0, 20, float("nan")])
def test_budget_outside_unit_interval_is_rejected(study, run_without_plots, budget):
    with pytest.raises(SfadaError, match="above 0 and at most 1"):
        run_without_plots(study, budgets=[budget])
    assert not study.output_directory.exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [("--methods=random,strd", 'no method "strd". Choose among: source,'), ("--budgets=5%", "0.05,0.2")],
)
def test_invalid_study_option_exits_2_with_one_line_error(study, option, message):
    path_options = [f"--source={study.source}", f"--target={study.target}", f"--out={study.output_directory}"]
    command = [sys.executable, "-m", "sfada", "study", *path_options, option]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert message in process.stderr and len(process.stderr.splitlines()) == 1
