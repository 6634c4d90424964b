import numpy as np
import pytest

from shared.imaging.model.grid import apply_affine, compute_box_corners
from shared.imaging.model.scan import Scan
from shared.imaging.planning.quality_check import RegistrationError, check_quality, measure_quality
from shared.imaging.planning.rigid_registration import register_rigidly
from shared.imaging.planning.similarity import BodySamples, ReducedImage
from tests.support.imaging import builders, head_phantom
from tests.support.imaging.head_phantom import CT_GRID, MR_GRID, MR_TO_CT


@pytest.fixture(scope="module")
def ct():
    return Scan(head_phantom.render_ct(), CT_GRID)


@pytest.fixture(scope="module")
def mr():
    return Scan(head_phantom.render_mr(), MR_GRID)


@pytest.mark.parametrize(
    ("grid", "degrees", "centre"),
    [
        (MR_GRID, (6, -4, 5), (3, -2, 0)),
        (MR_GRID, (-15, 3, -8), (-10, 12, -35)),
        (builders.make_grid((110, 90, 30), (1.8, 1.8, 4.0), axes=builders.CORONAL), (5, 5, 0), (0, -10, 0)),
    ],
    ids=["axial", "extended-neck", "coronal"],
)
def test_registration_is_within_1_mm(ct, grid, degrees, centre):
    expected = head_phantom.make_rigid_matrix(degrees, centre, grid)
    actual = register_rigidly(Scan(head_phantom.render_mr(grid, expected), grid), ct)
    points = grid.corners.mean(axis=0) + compute_box_corners([-40] * 3, [40] * 3)
    assert np.linalg.norm(apply_affine(actual, points) - apply_affine(expected, points), axis=1).max() < 1


def test_registration_is_deterministic(mr, ct):
    assert np.array_equal(register_rigidly(mr, ct), register_rigidly(mr, ct))


def test_other_anatomy_with_same_outline_is_rejected(mr):
    with pytest.raises(RegistrationError, match="failed its quality check"):
        register_rigidly(mr, Scan(head_phantom.render_ct(anatomy_seed=1), CT_GRID))


def test_ct_that_is_too_short_is_rejected(mr):
    grid = builders.make_grid((80, 90, 6), CT_GRID.spacing, (-100, -110, 0))
    with pytest.raises(RegistrationError, match="field of view cannot contain"):
        register_rigidly(mr, Scan(head_phantom.render_ct(grid), grid))


@pytest.mark.parametrize("value", [-1000, 0])
def test_constant_images_are_rejected(mr, ct, value):
    with pytest.raises(RegistrationError):
        register_rigidly(mr, Scan(np.full(CT_GRID.shape, value), CT_GRID))
    with pytest.raises(RegistrationError, match="too little anatomy"):
        register_rigidly(Scan(np.full(MR_GRID.shape, value), MR_GRID), ct)


def test_anatomy_that_is_constant_along_z_is_rejected(mr):
    plane = head_phantom.compute_tissues(head_phantom.locate_voxels(CT_GRID)[55])
    tissues = np.broadcast_to(plane, CT_GRID.shape)
    grid = builders.make_grid((80, 90, 20), CT_GRID.spacing)
    with pytest.raises(RegistrationError, match="optimum is not distinct"):
        register_rigidly(
            Scan(head_phantom.MR_VALUES[tissues[:20]], grid), Scan(head_phantom.CT_VALUES[tissues], CT_GRID)
        )


@pytest.mark.parametrize("offset", [(3, 0, 0), (0, 0, 4), (0, 30, 0), (0, 0, 200)])
def test_quality_check_rejects_displaced_transform(mr, ct, offset):
    samples = BodySamples.from_image(ReducedImage.from_voxels(mr.voxels, mr.grid, 2), 20000)
    reduced_ct = ReducedImage.from_voxels(ct.voxels, ct.grid, 2)
    check_quality(measure_quality(samples, reduced_ct, MR_TO_CT))
    displaced = MR_TO_CT.copy()
    displaced[:3, 3] += offset
    with pytest.raises(RegistrationError):
        check_quality(measure_quality(samples, reduced_ct, displaced))
