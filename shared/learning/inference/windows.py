"""Selection of the in-plane window that the network has to process."""

import numpy as np

from shared.learning.config.cases import Mask
from shared.learning.config.plan import STRIDE
from shared.learning.data.lesions import find_bounding_box

Window = tuple[slice, slice]

MAX_WINDOW_FRACTION = 0.5  # cropping changes borderline detections, so a small saving does not justify it


def find_window(mask: Mask, margin: int, min_side: int) -> Window:
    """Return a window around a 2D `mask` and its `margin`, with sides of at least `min_side`.

    The window is aligned to STRIDE, so that pooling groups the same pixels as in the whole image.
    """

    def expand_range(occupied: slice, size: int) -> slice:
        side = min(max(occupied.stop - occupied.start + 2 * margin, min_side), size)
        start = int(np.clip((occupied.start + occupied.stop - side) // 2, 0, size - side))
        stop = start + side
        return slice(start - start % STRIDE, min(stop + -stop % STRIDE, size))

    rows, columns = map(expand_range, find_bounding_box(mask), mask.shape)
    if mask[rows, columns].size > MAX_WINDOW_FRACTION * mask.size:
        return slice(0, mask.shape[0]), slice(0, mask.shape[1])
    return rows, columns
