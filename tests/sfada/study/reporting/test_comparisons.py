import pytest

from sfada.study.reporting.comparisons import compare_summaries, write_comparisons
from sfada.study.reporting.summary import summarise_results
from tests.support.study_samples import create_result, read_csv_rows


def create_summary(dice, **changes):
    return summarise_results([create_result("default", 0.05, 0, dice).model_copy(update=changes)])[0]


def test_differences_are_paired_and_mean_weights_pairs_equally(tmp_path):
    summaries = {
        ("heart", "default"): create_summary({"a": 0.3, "b": 0.9}, correction_mm=120, outcome="passed"),
        ("heart", "source"): create_summary({"b": 0.8, "a": 0.2}),
        ("stroke", "default"): create_summary({"c": 0.2}),
        ("stroke", "source"): create_summary({"c": 0.5}),
    }
    comparisons = [((pair, "default"), (pair, "source")) for pair in ("heart", "prostate", "stroke")]
    rows = compare_summaries(summaries, comparisons)
    assert [row.pair for row in rows] == ["heart", "stroke", "Mean of 2 pairs"]
    assert (rows[-1].difference, rows[-1].low, rows[-1].high) == pytest.approx((-0.1, -0.3, 0.1))

    write_comparisons(tmp_path / "suite.md", "# Suite", rows)
    expected_cells = "| 0.600 | 0.500 | +0.100 (+0.100 to +0.100) | 120 | - | passed: 1 |"
    assert f"| heart | default | source {expected_cells}" in (tmp_path / "suite.md").read_text()
    assert float(read_csv_rows(tmp_path / "suite.csv")[1]["difference"]) == pytest.approx(-0.3)
