"""An analytic head and neck phantom, rendered as an MR series and a planning CT in different frames."""

import numpy as np
from scipy.spatial.transform import Rotation

from shared.imaging.model.grid import Grid, apply_affine
from tests.support.imaging import builders

AIR, FAT, MUSCLE, BONE, BRAIN, FLUID = range(6)
CT_VALUES = np.array([-1000, -100, 50, 900, 35, 5])
MR_VALUES = np.array([0, 900, 380, 90, 560, 200])
CT_GRID = builders.make_grid((80, 90, 90), (2.5, 2.5, 3.0), (-100, -110, -170))
MR_GRID = builders.make_grid((110, 120, 22), (1.8, 1.8, 4.0), (-68, -150, 270))


def make_rigid_matrix(degrees=(6, -4, 5), mr_centre_in_ct=(3, -2, 0), mr_grid=MR_GRID) -> np.ndarray:
    """Return the MR-to-CT affine that rotates by `degrees` and maps the MR's centre to `mr_centre_in_ct`."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = mr_centre_in_ct - matrix[:3, :3] @ mr_grid.corners.mean(axis=0)
    return matrix


MR_TO_CT = make_rigid_matrix()


def locate_voxels(grid: Grid, matrix=None) -> np.ndarray:
    """Return the (z, y, x, 3) LPS centres of the voxels of `grid`, transformed by `matrix`."""
    affine = grid.affine if matrix is None else matrix @ grid.affine
    return apply_affine(affine, np.stack(np.indices(grid.shape)[::-1], axis=-1))


def compute_tissues(points: np.ndarray, anatomy_seed: int = 0) -> np.ndarray:
    """Return the tissue at `points` in the CT's frame. All seeds share the outline, and differ inside it."""
    x, y, z = np.moveaxis(points.astype(np.float32), -1, 0)

    def is_in_ellipsoid(centre, radii):
        return sum(((axis - c) / r) ** 2 for axis, c, r in zip((x, y, z), centre, radii, strict=True)) < 1

    tissues = np.zeros(x.shape, np.uint8)
    for tissue, inset in (FAT, 0), (MUSCLE, 7):
        tissues[is_in_ellipsoid((0, 0, 10), np.array([72, 90, 85]) - inset)] = tissue
        tissues[is_in_ellipsoid((0, 15, -110), np.array([52, 56, 140]) - inset)] = tissue
    rng = np.random.default_rng(anatomy_seed)
    interior = tissues == MUSCLE
    for _ in range(70):
        centre, radii = rng.uniform((-55, -70, -130), (55, 70, 70)), rng.uniform(6, 22, 3)
        tissues[interior & is_in_ellipsoid(centre, radii)] = rng.choice([AIR, FAT, BONE, BONE, BRAIN, FLUID])
    return tissues


def render_ct(grid: Grid = CT_GRID, anatomy_seed: int = 0) -> np.ndarray:
    """Return noisy Hounsfield units, with a couch that the MR lacks."""
    points = locate_voxels(grid)
    voxels = CT_VALUES[compute_tissues(points, anatomy_seed)]
    voxels[np.abs(points[..., 1] - 100) < 4] = 200
    return voxels + np.random.default_rng(1).normal(0, 12, grid.shape)


def render_mr(grid: Grid = MR_GRID, mr_to_ct=MR_TO_CT) -> np.ndarray:
    """Return noisy MR intensities with a bias field."""
    points = locate_voxels(grid, mr_to_ct)
    voxels = MR_VALUES[compute_tissues(points)] * (1 + points[..., 1] / 400)
    return np.abs(voxels + np.random.default_rng(2).normal(0, 25, grid.shape))


def make_phantom_pair(**attributes) -> tuple[builders.BuiltSeries, builders.BuiltSeries]:
    """Return the MR series and the planning CT that `MR_TO_CT` relates. `attributes` apply to both."""
    return (
        builders.make_series(MR_GRID, render_mr(), **attributes),
        builders.make_series(CT_GRID, render_ct(), Modality="CT", SeriesNumber=2, **attributes),
    )
