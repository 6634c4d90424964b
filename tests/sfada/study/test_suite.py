import shutil

import pytest
from typer.testing import CliRunner

from sfada.cli.main import app
from sfada.demo.phantoms import write_phantoms
from sfada.study import runner, suite
from shared.core.errors import InvalidInputError
from tests.support.imaging.studies import convert_to_channels
from tests.support.study_samples import read_csv_rows


def invoke_suite(data_directory, *options):
    arguments = ["suite", str(data_directory), "--out", str(data_directory / "out"), *options]
    return CliRunner().invoke(app, [*arguments, "--steps", "1", "--seeds", "1", "--folds", "1"])


def test_interrupted_suite_resumes_and_compares_pairs(tmp_path, monkeypatch):
    pair = suite.PAIRS["four-sequences"]
    write_phantoms(tmp_path / pair.source, "source", train=6, test=0, seed=0, size=32, slices=6)
    write_phantoms(tmp_path / pair.target, "target", train=4, test=2, seed=1, size=32, slices=6)
    for name in pair.source, pair.target:
        convert_to_channels(tmp_path / name, suite.SEQUENCES)
    monkeypatch.setattr(runner, "render_budget_plot", lambda _: b"")
    monkeypatch.setattr(runner, "render_tsne_plot", lambda _: b"")
    options = ("--pairs", "four-sequences,only-t1c,target-without-t1c")

    def interrupt_second_pair(study, status_callback):
        if study.channels:
            raise KeyboardInterrupt
        return runner.run_study(study, status_callback)

    with monkeypatch.context() as patch:
        patch.setattr(suite, "run_study", interrupt_second_pair)
        assert invoke_suite(tmp_path, *options).exit_code == 130
    assert "Finished pairs: 1 of 3." in (tmp_path / "out" / "suite.md").read_text()
    first_rows = read_csv_rows(tmp_path / "out" / "suite.csv")

    result = invoke_suite(tmp_path, *options)
    assert result.exit_code == 0, result.exception
    assert "5 of 5 runs have a result already." in result.output
    rows = read_csv_rows(tmp_path / "out" / "suite.csv")
    assert [(row["pair"], row["method"], row["baseline"]) for row in rows] == [
        ("four-sequences", "default", "source"),
        ("four-sequences", "default", "all-labels"),
        ("four-sequences", "default", "random-equal-cost"),
        ("four-sequences", "default", "default in only-t1c"),
        ("target-without-t1c", "default", "default in four-sequences"),
        ("four-sequences", "label-free", "source"),
    ]
    assert first_rows == [*rows[:3], rows[-1]]
    runs = read_csv_rows(tmp_path / "out" / "four-sequences" / "runs.csv")
    lengths = {run["method"]: float(run["correction_mm"]) for run in runs}
    assert lengths["source"] == 0 <= lengths["default"] < lengths["all-labels"]


def test_missing_directories_are_reported_before_any_study(data_root, tmp_path):
    shutil.copytree(data_root / "source", tmp_path / "heart-acdc")
    error = invoke_suite(tmp_path, "--pairs", "heart,stroke").exception
    assert isinstance(error, InvalidInputError)
    assert "directories: heart-mscmr, stroke-bern, stroke-munich." in str(error)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("names", ["liver", "heart,", ""])
def test_unknown_pair_name_is_rejected(tmp_path, names):
    assert "There is no pair" in str(invoke_suite(tmp_path, "--pairs", names).exception)
