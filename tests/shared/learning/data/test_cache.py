from dataclasses import replace

import pytest

from shared.learning.data.cache import TargetStore, cache_array, cache_slices, load_memmap
from tests.support.learning_cases import PLAN, create_phantom, mark_reviewed_slices


def test_slices_are_cached_per_pixel_size(context):
    case = create_phantom(0)
    path = cache_slices(case, PLAN, context)
    assert (
        cache_slices(
            replace(case, load_image=lambda: pytest.fail("the image was loaded twice")), PLAN, context
        )
        == path
    )
    assert load_memmap(cache_slices(case, replace(PLAN, pixel_mm=4.0), context)).shape == (10, 1, 16, 16)


def test_interrupted_cache_write_leaves_no_file(context):
    case = create_phantom(0)

    def raise_disk_full():
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cache_array(context, case, "slices", raise_disk_full)
    assert list((context.cache_directory / case.key).iterdir()) == []


def test_targets_depend_on_annotation_and_are_deleted_on_exit(context):
    case = create_phantom(0)
    with TargetStore(PLAN, context) as store:
        first, second = (
            store.add_annotated_case(mark_reviewed_slices(case, slices)) for slices in ([0, 4], [4, 5])
        )
        assert (first.has_foreground.tolist(), second.has_foreground.tolist()) == (
            [False, True],
            [True, True],
        )
        assert first.digest != second.digest
        assert [directory.name for directory in context.cache_directory.iterdir()] == [case.key]
    assert list((context.cache_directory / case.key).iterdir()) == [first.image]
