from dataclasses import replace

import numpy as np

from sfada.study import runner
from sfada.study.clicks import ClickAnnotator
from shared.learning.prompting.network import initialise_click_model
from tests.support.study_samples import read_csv_rows


def test_clicks_replace_true_contours_on_requested_slices_only(trial):
    true_cases = trial.annotator.annotate_rows(np.flatnonzero(trial.annotator.get_tumour_row_mask())[:2])
    annotator = ClickAnnotator(initialise_click_model(trial.source.model.plan, 0), 2)
    cases = annotator.correct_drafts(trial.source.model, true_cases, trial.context)
    assert [case.is_annotated() for case in cases] == [case.is_annotated() for case in true_cases]
    case, true_case = cases[0], true_cases[0]
    assert np.array_equal(case.reviewed, true_case.reviewed)
    assert not case.load_labels()[~case.get_reviewed_slices()].any()
    assert not np.array_equal(case.load_labels(), true_case.load_labels())


def test_click_model_is_trained_and_results_are_separate_only_with_clicks(study, monkeypatch):
    monkeypatch.setattr(runner, "render_budget_plot", lambda _: b"")
    monkeypatch.setattr(runner, "render_tsne_plot", lambda _: b"")
    study, messages = replace(study, methods=["source", "random-stage1"]), []
    runner.run_study(study, messages.append)
    assert not any("click model" in message for message in messages)

    runner.run_study(replace(study, click_count=1), messages.append)
    assert "1 of 2 runs have a result already." in messages
    assert any("click model" in message for message in messages)
    assert len(read_csv_rows(study.output_directory / "runs.csv")) == 2
    assert "at most 1 simulated clicks" in (study.output_directory / "tables.md").read_text()
