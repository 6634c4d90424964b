"""Probability volumes whose resident memory follows the structures' sizes instead of the label count.

The operating system allocates a zero page only when it is first written, so zeros must not be written.
"""

import math
import mmap
from contextlib import suppress

import numpy as np

from shared.learning.config.cases import Floats

MIN_STORED_PROBABILITY = 0.003


def allocate_zeros(shape: tuple[int, ...]) -> Floats:
    """Return float32 zeros on small pages. `np.zeros` requests huge pages, which span several labels."""
    try:
        buffer = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot allocate probabilities of shape {shape}.") from error
    with suppress(AttributeError, OSError):  # not every system has huge pages
        buffer.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(buffer, np.float32).reshape(shape)


def store_probabilities(zeros: Floats, probabilities: Floats) -> None:
    """Copy the `probabilities` of at least MIN_STORED_PROBABILITY into `zeros`."""
    np.copyto(zeros, probabilities, where=probabilities >= MIN_STORED_PROBABILITY)
