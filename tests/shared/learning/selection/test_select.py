from dataclasses import replace

import numpy as np
import pytest

from shared.core.errors import SfadaError
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.selection import embedding_map
from shared.learning.selection.select import select_slices
from tests.support.learning_cases import create_phantom

CASES = [replace(create_phantom(seed), load_labels=None, reviewed=None) for seed in range(20, 24)]
ALL_AVAILABLE = {case.key: np.ones(10, dtype=bool) for case in CASES}


def run_selection(source, context, budget=8, available=ALL_AVAILABLE, cases=CASES, **options):
    references = {name: reference_set.vectors for name, reference_set in source.references.items()}
    return select_slices(source.model, references, cases, available, budget, context, **options)


def test_default_method_selects_tumour_slices_from_every_patient(source, context):
    selected_slices = run_selection(source, context).selected_slices
    assert {selected.case for selected in selected_slices} == set(ALL_AVAILABLE)
    assert sum(3 <= selected.slice <= 6 for selected in selected_slices) >= 6
    assert sorted(selected.reason for selected in selected_slices) == 4 * ["source-like"] + 4 * [
        "target-specific"
    ]


def test_default_method_covers_fixed_anatomy_from_end_to_end(organ_source, context):
    slices = [selected.slice for selected in run_selection(organ_source, context, budget=4).selected_slices]
    assert sorted(slices) == [3, 4, 5, 6]
    slices = [selected.slice for selected in run_selection(organ_source, context, budget=16).selected_slices]
    assert min(slices) < 3 and max(slices) > 6


@pytest.mark.parametrize("unit", ["slice", "case"])
@pytest.mark.parametrize("method", ["default", "stdr", "stdr-alpha", "stdr-beta"])
def test_only_available_slices_are_selected_without_duplicates(source, context, method, unit):
    available = {CASES[0].key: np.arange(10) < 3, CASES[1].key: np.zeros(10, dtype=bool)}
    selected_slices = run_selection(
        source, context, 100, available, CASES[:3], method=method, unit=unit
    ).selected_slices
    assert sorted((selected.case, selected.slice) for selected in selected_slices) == [
        (CASES[0].key, index) for index in range(3)
    ]


@pytest.mark.parametrize("projection", ["foreground", "background"])
def test_stdr_source_like_slices_have_lower_distances(source, context, projection):
    scores = [
        selected.score
        for selected in run_selection(source, context, method="stdr", projection=projection).selected_slices
    ]
    assert max(scores[:4]) < min(scores[4:])


def test_repeated_selection_uses_cache_regardless_of_case_order(source, context, monkeypatch):
    first = run_selection(source, context)
    monkeypatch.setattr(
        SegmentationNetwork, "extract_features", lambda *_: pytest.fail("a second forward pass")
    )
    assert (
        run_selection(source, context, budget=12, cases=CASES[::-1]).selected_slices[:8]
        == first.selected_slices
    )


def test_truncated_embedding_map_includes_all_selected_slices(source, context, monkeypatch):
    monkeypatch.setattr(embedding_map, "MAX_POINTS", 12)
    selection = run_selection(source, context)
    assert selection.map.points.shape == (12, 2) and selection.map.points.std(axis=0).all()
    assert selection.map.references.shape == (len(source.references["background"].vectors), 2)
    assert {(selected.case, selected.slice) for selected in selection.selected_slices} <= set(
        selection.map.slices
    )


def test_select_slices_rejects_invalid_budget_pool_or_references(source, context):
    with pytest.raises(SfadaError, match="at least one slice"):
        run_selection(source, context, budget=0)
    with pytest.raises(SfadaError, match="No slice is left"):
        run_selection(source, context, available={})
    with pytest.raises(SfadaError, match="references must be"):
        run_selection(replace(source, references={}), context)


@pytest.mark.parametrize("method", ["stdr", "stdr-alpha", "stdr-beta"])
def test_stdr_defaults_to_background_projection(source, context, method):
    default, background, foreground = (
        run_selection(source, context, method=method, projection=projection).selected_slices
        for projection in (None, "background", "foreground")
    )
    assert default == background != foreground
