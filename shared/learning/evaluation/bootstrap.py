"""Bootstrap intervals for a mean over patients and seeds."""

import numpy as np
from numpy.typing import NDArray

RESAMPLE_COUNT = 10_000


def compute_confidence_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of the mean of `values`, of shape (seeds, patients).

    Every seed scores the same patients, so the two axes are resampled independently. Resampling individual
    values would count each patient once per seed, and underestimate the interval's width.
    """
    rng = np.random.default_rng(0)
    seed_weights, patient_weights = (
        rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT) / count for count in values.shape
    )
    low, high = np.percentile(((seed_weights @ values) * patient_weights).sum(axis=1), (2.5, 97.5))
    return float(low), float(high)
