import pytest

from shared.learning.evaluation.verdict import LabelCounts, decide_verdict

LABEL_NAMES = ["GTVp", "GTVn"]
PRIMARY, BETTER_PRIMARY = LabelCounts(7000, 10000, 10000, 3, 3), LabelCounts(9000, 10000, 10000, 3, 3)
NODES = LabelCounts(80, 100, 100, 5, 5)
MANY_NODES = LabelCounts(80, 100, 100, 20, 20)


def test_verdict_is_worse_for_missed_node_despite_primary_gain():
    nodes = NODES._replace(detected_lesion_count=4)
    assert decide_verdict(LABEL_NAMES, [BETTER_PRIMARY, nodes], [PRIMARY, NODES]) == (
        "worse",
        "it detects 4 of 5 GTVn lesions, fewer than the 5",
    )


def test_verdict_is_worse_for_lower_node_dice_despite_primary_gain():
    nodes = NODES._replace(overlap_voxels=70)
    assert decide_verdict(LABEL_NAMES, [BETTER_PRIMARY, nodes], [PRIMARY, NODES]) == (
        "worse",
        "its Dice for GTVn is 0.700, below the 0.800",
    )


def test_lower_pooled_dice_is_worse_and_equal_counts_pass():
    primary = PRIMARY._replace(overlap_voxels=6990)
    assert decide_verdict(LABEL_NAMES, [primary, NODES], [PRIMARY, NODES])[0] == "worse"
    assert decide_verdict(LABEL_NAMES, [PRIMARY, NODES], [PRIMARY, NODES]) == ("passed", None)


def test_label_without_holdout_contour_is_unchecked():
    verdict, cause = decide_verdict(LABEL_NAMES, [BETTER_PRIMARY, LabelCounts()], [PRIMARY, LabelCounts()])
    assert verdict == "unchecked" and "GTVn" in cause


def test_large_dice_gain_of_same_label_tolerates_only_few_lost_lesions():
    baseline = LabelCounts(690, 1000, 1000, 9, 9)
    verdicts = [
        decide_verdict(["GTVp"], [LabelCounts(overlap, 1000, 1000, 9, detected_count)], [baseline])[0]
        for overlap, detected_count in ((890, 8), (890, 6), (740, 8))
    ]
    assert verdicts == ["passed", "worse", "worse"]


@pytest.mark.parametrize(
    ("primary", "nodes", "expected_verdict"),
    [
        (PRIMARY._replace(overlap_voxels=6850), MANY_NODES, "passed"),
        (PRIMARY._replace(overlap_voxels=6750), MANY_NODES, "worse"),
        (BETTER_PRIMARY, MANY_NODES._replace(overlap_voxels=71), "passed"),
        (BETTER_PRIMARY, MANY_NODES._replace(overlap_voxels=69), "worse"),
        (BETTER_PRIMARY, MANY_NODES._replace(detected_lesion_count=18), "passed"),
        (BETTER_PRIMARY, MANY_NODES._replace(detected_lesion_count=17), "worse"),
        (PRIMARY._replace(detected_lesion_count=2), MANY_NODES, "worse"),
    ],
)
def test_only_cross_validation_tolerates_small_losses(primary, nodes, expected_verdict):
    arguments = LABEL_NAMES, [primary, nodes], [PRIMARY, MANY_NODES]
    assert decide_verdict(*arguments, is_cross_validated=True)[0] == expected_verdict
    assert decide_verdict(*arguments)[0] == "worse"
