"""Read 2D PNG, JPEG and TIFF images as they are displayed, and write PNG."""

import io
import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from shared.core.errors import InvalidInputError, TooLargeError
from shared.imaging.files.volume import Volume
from shared.imaging.model.grid import Grid
from shared.imaging.model.limits import MAX_AXIS_VOXELS, MAX_PIXELS, check_limit

RASTER_FORMATS = ("PNG", "JPEG", "TIFF")
_COMMENT_KEY = "Comment"
_ORIENTATION_NOTE = (
    "The image was rotated or flipped by its EXIF orientation. A mask must match it as displayed."
)


def open_raster(stream: IO[bytes]) -> tuple[Image.Image, tuple[str, ...]]:
    """Check the size limits, decode the image and apply its EXIF orientation. Also return import notes."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(stream, formats=RASTER_FORMATS)
    except Image.DecompressionBombError:
        raise TooLargeError(f"Too large: the limit is {MAX_PIXELS:,} pixels in one 2D image.") from None
    check_limit(image.width * image.height, MAX_PIXELS, "pixels in one 2D image")
    check_limit(max(image.size), MAX_AXIS_VOXELS, "pixels along one axis")
    # A camera's JPEG (MPO) has previews or depth maps after the image.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise InvalidInputError(
            f"The {image.format} file has several pages or frames. Save each as its own file or, if they "
            "are the slices of a volume, save them as NIfTI with their spacing."
        )
    is_reoriented = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    ImageOps.exif_transpose(image, in_place=True)
    return image, (_ORIENTATION_NOTE,) if is_reoriented else ()


def has_wide_samples(image: Image.Image) -> bool:
    """Return whether `image` is greyscale with more than 8 bits, which `Image.convert` would clip."""
    return image.mode.startswith(("I", "F"))


def create_raster_volume(image: Image.Image, layers: NDArray[Any], notes: tuple[str, ...] = ()) -> Volume:
    """Return a one-slice volume of (layers, rows, columns) `layers`, with the comment of `image`."""
    return Volume(
        np.ascontiguousarray(layers[:, np.newaxis]),
        Grid.from_pixel_size(*image.size),
        str(image.info.get(_COMMENT_KEY, "")),
        notes=notes,
    )


def read_raster_image(stream: IO[bytes]) -> Volume:
    """Read an image as three uint8 layers or, if it is greyscale, as one of uint8 or uint16.

    Transparent pixels are composited on black.
    """
    image, notes = open_raster(stream)
    if has_wide_samples(image):
        return create_raster_volume(image, _convert_to_uint16(np.asarray(image))[np.newaxis], notes)
    if image.has_transparency_data:
        colours = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    else:
        colours = image
    layers = np.moveaxis(np.asarray(colours.convert("RGB")), -1, 0)
    return create_raster_volume(image, layers[:1] if (layers == layers[0]).all() else layers, notes)


def _convert_to_uint16(pixels: NDArray[Any]) -> NDArray[np.uint16]:
    """Cast `pixels` if that is lossless, or else scale their range to 0 to 65535."""
    if np.can_cast(pixels.dtype, np.uint16):
        return pixels.astype(np.uint16)
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    if values.min() < 0 or values.max() >= 2**16 or (values % 1).any():
        values = (values - values.min()) * (2**16 - 1) / (np.ptp(values) or 1)
    return np.asarray(values.round(), dtype=np.uint16)


def write_png(pixels: NDArray[Any], comment: str, palette: NDArray[np.uint8] | None = None) -> bytes:
    """Encode (rows, columns) uint8 or uint16 `pixels`, or (rows, columns, 3) uint8 colours, as PNG.

    With a (256, 3) `palette`, uint8 `pixels` are its indices.
    """
    image = Image.fromarray(np.ascontiguousarray(pixels))
    if palette is not None:
        image.putpalette(palette.tobytes())
    text = PngImagePlugin.PngInfo()
    text.add_text(_COMMENT_KEY, comment)
    image.save(stream := io.BytesIO(), "PNG", pnginfo=text)
    return stream.getvalue()
