import numpy as np

from sfada.study.baselines.selection.foreground_aware import select_foreground_aware


def test_foreground_aware_selects_two_thirds_from_tumour_slices():
    has_tumour = np.arange(1000) < 50
    rows = select_foreground_aware(has_tumour, 30, seed=0)
    assert len(set(rows)) == 30 and 20 <= has_tumour[rows].sum() < 25


def test_foreground_aware_selects_all_tumour_slices_when_below_quota():
    rows = select_foreground_aware(np.arange(100) < 2, 30, seed=0)
    assert len(set(rows)) == 30 and {0, 1} <= set(rows)
