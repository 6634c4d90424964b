"""Size limits of one import. They are checked against headers and file indexes before allocation."""

import math
from collections.abc import Sequence

from shared.core.errors import TooLargeError

MAX_UPLOAD_BYTES = 4 * 2**30
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_FILES = 200_000
MAX_VOXELS = 2**29  # 512 x 512 x 2048
MAX_AXIS_VOXELS = 8192
MAX_PIXELS = 2**24  # in one 2D image: 4096 x 4096
MAX_SPANNED_VOXELS = 4 * MAX_VOXELS  # summed over the bounding boxes of one file's structures
MAX_HEADER_BYTES = 16 * 2**20
MAX_DICOM_OBJECT_BYTES = 2**30
MAX_STRUCTURES = 255


def check_limit(amount: int, limit: int, unit: str) -> None:
    """Raise `TooLargeError` if `amount` exceeds `limit`. `unit` names the quantity in the message."""
    if amount > limit:
        raise TooLargeError(f"Too large: {amount:,} {unit}, and the limit is {limit:,}.")


def check_voxel_count(shape: Sequence[int]) -> None:
    """Raise `TooLargeError` if `shape` exceeds the total or the per-axis voxel limit."""
    check_limit(math.prod(shape), MAX_VOXELS, "voxels in one image")
    check_limit(max(shape), MAX_AXIS_VOXELS, "voxels along one axis")
