"""Synthetic drafts and synthetic objects for training, on the network's window."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from shared.learning.config.cases import Floats, Mask
from shared.learning.prompting.windows import WINDOW_PIXELS

BOUNDARY_ERROR_RANGE = (0.6, 6.0)  # deviation of a draft's boundary, in window pixels
REGION_ERROR_PROBABILITY = 0.3  # of an added region and, independently, of a removed one
RING_PROBABILITY = 0.15

_CENTRE = (WINDOW_PIXELS - 1) / 2
_OFFSETS = np.arange(WINDOW_PIXELS)[:, None] - np.arange(-6, WINDOW_PIXELS + 6, 3)  # from each noise node


def corrupt_mask(truth: Mask, image: Floats, random: np.random.Generator) -> Mask:
    """Return a plausible wrong draft of `truth`, whose errors partly follow the edges of the 2D `image`."""
    image = ndimage.gaussian_filter(image, 1.0)
    image = (image - image.mean()) / (image.std() + 1e-3)
    if not truth.any():
        return _sample_region(image, random.normal(_CENTRE, 3, 2), random.uniform(5, 16), random)
    distance = ndimage.distance_transform_edt(truth) - ndimage.distance_transform_edt(~truth)
    error = (
        _sample_noise(random.uniform(2, 7), random) + random.normal(0, 0.6) + random.normal(0, 0.6) * image
    )
    mask = distance + np.exp(random.uniform(*np.log(BOUNDARY_ERROR_RANGE))) * error > 0
    boundary_pixels = np.argwhere(np.abs(distance) <= max(3, np.abs(distance).min()))
    for value in (True, False):
        if random.random() < REGION_ERROR_PROBABILITY:
            mask[_sample_region(image, random.choice(boundary_pixels), random.uniform(4, 18), random)] = value
    return np.asarray(mask)


def insert_object(images: Floats, texture: Floats, random: np.random.Generator) -> tuple[Floats, Mask]:
    """Blend a random shape into (channels, slices, rows, columns) `images`. Return them and its mask.

    The shape's content is a mixture of `images` and `texture`, with a random contrast in each channel.
    """
    distance = _sample_shape(random.normal(_CENTRE, 3, 2), random.uniform(8, 18), random)
    if random.random() < RING_PROBABILITY:
        distance = np.minimum(distance, random.uniform(3, 7) - distance)
    channel_count, slice_count = images.shape[:2]
    slice_offsets = random.normal(-1, 2.5, (slice_count, 1, 1))
    slice_offsets[slice_count // 2] = 0
    alpha = np.clip(0.5 + (distance + slice_offsets) / random.uniform(1, 4), 0, 1)
    contrast = np.asarray(random.choice([-1, 1], channel_count) * random.uniform(0.5, 2.5, channel_count))
    mean, deviation = (statistic(images, axis=(1, 2, 3), keepdims=True) for statistic in (np.mean, np.std))
    texture = (texture - texture.mean()) / (texture.std() + 1e-3)
    content = mean + random.random() * (images - mean)
    content += deviation * (contrast[:, None, None, None] + random.uniform(0, 0.8) * texture)
    return (images + alpha * (content - images)).astype(np.float32), distance > 0


def _sample_region(
    image: Floats, centre: NDArray[np.float64], radius: float, random: np.random.Generator
) -> Mask:
    """Return a random shape that is drawn toward pixels as bright as the standardised `image` at `centre`."""
    row, column = np.clip(centre, 0, WINDOW_PIXELS - 1).astype(int)
    similarity = np.clip(0.6 - np.abs(image - image[row, column]), -1, 1)
    return np.asarray(_sample_shape(centre, radius, random) + random.random() * radius * similarity > 0)


def _sample_shape(centre: NDArray[np.float64], radius: float, random: np.random.Generator) -> Floats:
    """Return the approximate signed distance, positive inside, of an ellipse with an irregular boundary."""
    rows, columns = np.indices((WINDOW_PIXELS, WINDOW_PIXELS)) - np.reshape(centre, (2, 1, 1))
    points = (rows + 1j * columns) * np.exp(1j * random.uniform(0, np.pi))
    distance = radius - np.hypot(points.real, points.imag * random.uniform(1, 2))
    return np.asarray(
        distance + random.uniform(0, 0.3) * radius * _sample_noise(random.uniform(2, 6), random)
    )


def _sample_noise(sigma: float, random: np.random.Generator) -> Floats:
    """Return smooth noise of unit deviation, with a correlation length of `sigma` pixels."""
    kernel = np.exp(-0.5 * (_OFFSETS / sigma) ** 2)
    noise = kernel @ random.normal(size=(kernel.shape[1],) * 2) @ kernel.T
    return np.asarray((noise - noise.mean()) / noise.std())
