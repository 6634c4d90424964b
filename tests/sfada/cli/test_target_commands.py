"""Option validation and output of `sfada target` that need no running site."""

from types import SimpleNamespace

import pytest

from sfada.cli.sites.target import _print_verdict
from shared.core.errors import InvalidInputError
from target_site.schemas import LabelComparison
from tests.support.in_process_site import run_cli


@pytest.mark.parametrize("option", ["--reopen", "--take-over"])
def test_claim_option_without_item_id_is_rejected(option):
    with pytest.raises(InvalidInputError, match="require ITEM_ID"):
        run_cli("target", "claim", option)


def test_verdict_output_lists_detected_lesions_per_label(capsys):
    labels = [
        LabelComparison(
            label=name,
            dice=dice,
            baseline_dice=0.5,
            lesion_count=6,
            detected_lesion_count=detected_count,
            baseline_detected_lesion_count=4,
        )
        for name, dice, detected_count in [("GTVp", 0.9, 6), ("GTVn", 0.25, 2)]
    ]
    comparison = SimpleNamespace(
        patients=["a", "b", "c"],
        dice=0.8,
        baseline_dice=0.5,
        baseline_kind="source",
        cohort_name="hold-out",
        baseline_id="model-1",
        labels=labels,
    )
    _print_verdict(SimpleNamespace(left_out=[], comparisons=[comparison], objection="It is worse."))
    assert capsys.readouterr().err.splitlines() == [
        "Dice on 3 hold-out patients: 0.800, against 0.500 for the source model model-1.",
        "  GTVp: 6 of 6 lesions detected, against 4; Dice 0.900, against 0.500.",
        "  GTVn: 2 of 6 lesions detected, against 4; Dice 0.250, against 0.500.",
        "It is worse.",
    ]
