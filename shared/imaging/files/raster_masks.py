"""Convert a 2D mask, in the forms that annotation and painting tools save, to and from label values."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shared.core.errors import InvalidInputError
from shared.imaging.files.raster import create_raster_volume, has_wide_samples, open_raster, write_png
from shared.imaging.files.volume import Volume
from shared.imaging.model.labels import Label, get_label_colour

WHITE = 255
_NOISE_LEVEL = 32  # of 255; JPEG's ringing stays this close to black and white
_MAX_EDGE_WIDTH = 4  # pixels; a wider area of mid-grey is a label, not anti-aliasing
_MAX_NOISE_DISTANCE = 16  # pixels from an edge: one JPEG block
_MAX_LABEL_LEVELS = 8  # a lossless mask with at most this many grey levels has one label per level
_MAX_HUE_DIFFERENCE = 0.25
_MAX_LISTED_COLOURS = 4


def read_raster_mask(stream: IO[bytes]) -> Volume:
    """Read a mask as one layer of label values. A mask of one colour on black has the value WHITE."""
    image, _ = open_raster(stream)
    return create_raster_volume(image, _extract_values(image)[np.newaxis])


def write_mask_png(values: NDArray[Any], labels: Sequence[Label], comment: str) -> bytes:
    """Encode (rows, columns) label `values` as PNG. 8-bit values get a palette of the labels' colours."""
    if values.dtype != np.uint8:
        return write_png(values, comment)
    palette = np.zeros((256, 3), dtype=np.uint8)
    palette[[label.value for label in labels]] = [get_label_colour(index) for index in range(len(labels))]
    return write_png(values, comment, palette)


def _extract_values(image: Image.Image) -> NDArray[Any]:
    if has_wide_samples(image):
        values = np.array(image)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        is_white = values == 2**16 - 1
        return is_white * np.uint8(WHITE) if (is_white | (values == 0)).all() else values
    colours = _remove_transparency(np.array(image.convert("RGBA")))
    is_grey = bool((colours == colours[..., :1]).all())
    if image.mode == "P" and not is_grey:
        indices, is_black = np.array(image), ~colours.any(axis=-1)
        # An optimiser may reorder a palette. Its indices are not labels if black has moved from index 0.
        if not indices[is_black].any():
            return indices
    is_lossy = image.format in ("JPEG", "MPO") or image.info.get("compression") == "jpeg"
    if not is_grey:
        return _binarise_colours(colours, is_lossy)
    grey = colours[..., 0]
    binary = _binarise_soft_edges(grey, is_lossy)
    if binary is None and is_lossy:
        raise InvalidInputError(
            "The mask is a JPEG that is not white on black, and JPEG compression changes label values. "
            "Save the mask as PNG."
        )
    return grey if binary is None else binary


def _remove_transparency(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the colours, with transparent pixels as black. Black paint on transparency becomes white."""
    colours, alpha = rgba[..., :3], rgba[..., 3]
    is_transparent = alpha <= alpha.max() // 2
    colours[is_transparent] = 0
    if is_transparent.any() and not colours.any():
        colours[~is_transparent] = WHITE
    return colours


def _binarise_colours(colours: NDArray[np.uint8], is_lossy: bool) -> NDArray[np.uint8]:
    """Return the 0/WHITE mask of one colour on black. Raise `InvalidInputError` for any other colours."""
    brightness = colours.max(axis=-1)
    is_bright = brightness > brightness.max() // 2
    hues = colours[is_bright] / brightness[is_bright, np.newaxis].astype(np.float32)
    if not is_bright.all() and np.ptp(hues, axis=0).max() <= _MAX_HUE_DIFFERENCE:
        scaled = (brightness * np.uint16(WHITE) // brightness.max()).astype(np.uint8)
        if (binary := _binarise_soft_edges(scaled, is_lossy)) is not None:
            return binary
    codes, counts = np.unique(colours @ np.array([2**16, 2**8, 1], np.int32), return_counts=True)
    names = ", ".join(f"#{code:06x}" for code in codes[np.argsort(-counts)[:_MAX_LISTED_COLOURS]])
    raise InvalidInputError(
        f"The mask has {len(codes)} colours (most frequent: {names}), which do not identify the "
        "background and the labels. Save it as one colour on black, or as a greyscale or palette PNG of the "
        "label values."
    )


def _binarise_soft_edges(grey: NDArray[np.uint8], is_lossy: bool) -> NDArray[np.uint8] | None:
    """Threshold a white-on-black mask with anti-aliasing or JPEG noise. Return None for other masks."""
    from scipy import ndimage  # Deferred: importing SciPy would slow the start of the API process.

    is_foreground, is_intermediate = grey > WHITE // 2, (grey > 0) & (grey < WHITE)
    if is_intermediate.any():
        is_mid_grey = (grey > _NOISE_LEVEL) & (grey < WHITE - _NOISE_LEVEL)
        if (
            grey.max() < WHITE - _NOISE_LEVEL
            or ndimage.minimum_filter(is_mid_grey, _MAX_EDGE_WIDTH + 1).any()
        ):
            return None
        if not is_lossy:
            window = 2 * _MAX_NOISE_DISTANCE + 1
            is_near_edge = ndimage.maximum_filter(is_foreground, window) & ndimage.maximum_filter(
                ~is_foreground, window
            )
            if len(np.unique(grey)) <= _MAX_LABEL_LEVELS or (is_intermediate & ~is_near_edge).any():
                return None
    return is_foreground * np.uint8(WHITE)
