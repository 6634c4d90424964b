"""Detect a file's format from its first bytes, and convert parser exceptions to input errors."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from isal import igzip

from shared.core.errors import InvalidInputError, SfadaError
from shared.core.filesystem import is_disk_full
from shared.imaging.files.metaimage import read_metaimage
from shared.imaging.files.nifti import read_nifti
from shared.imaging.files.nrrd import read_nrrd
from shared.imaging.files.raster import RASTER_FORMATS, read_raster_image
from shared.imaging.files.raster_masks import read_raster_mask
from shared.imaging.files.volume import Volume

FileFormat = Literal["NIfTI", "gzipped NIfTI", "NRRD", "MetaImage", "DICOM", "zip", "PNG", "JPEG", "TIFF"]
VOLUME_FORMATS = ("NIfTI", "gzipped NIfTI", "NRRD", "MetaImage")

_HEAD_BYTES = 4096
# Some planning systems write no preamble: the file starts with a tag of group 2 or 8.
_DICOM_WITHOUT_PREAMBLE = re.compile(
    rb"[\x02\x08]\x00[\x00-\x18]\x00(UL|OB|UI|CS|DA|.\x00\x00\x00)", re.DOTALL
)
_METAIMAGE = re.compile(rb"^\s*(ObjectType|NDims)\s*=", re.MULTILINE)


def _is_nifti(head: bytes) -> bool:
    return head[344:348] == b"n+1\0" or head[4:8] == b"n+2\0"


def detect_format(path: Path) -> FileFormat | None:
    """Return the format of the file at `path` from its signature, or None if it is unknown."""
    try:
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise InvalidInputError(f"The file cannot be opened: {error.strerror}.") from None
    if head[128:132] == b"DICM":
        return "DICOM"
    if head.startswith(b"\x1f\x8b"):
        try:
            return "gzipped NIfTI" if _is_nifti(zlib.decompressobj(31).decompress(head, 348)) else None
        except zlib.error:
            return None
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if head.startswith(b"NRRD000"):
        return "NRRD"
    if _is_nifti(head):
        return "NIfTI"
    if _METAIMAGE.search(head[:256]):
        return "MetaImage"
    return "DICOM" if _DICOM_WITHOUT_PREAMBLE.match(head) else None


@contextmanager
def translate_parser_errors(format_name: str) -> Iterator[None]:
    """Convert parser exceptions to `InvalidInputError`, except out-of-memory and disk-full errors.

    The original message is discarded, because it may contain a path or a patient's name.
    """
    try:
        yield
    except SfadaError, MemoryError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise
        cause = "is truncated" if isinstance(error, EOFError) else "is damaged or incomplete"
        raise InvalidInputError(f"The {format_name} file {cause}. Export or copy it again.") from None


def read_volume(path: Path, is_mask: bool = False) -> Volume:
    """Read the volume file or 2D image at `path`. The format is detected from its content.

    If `is_mask` is true, a 2D image is read as label values instead of colours.
    """
    file_format = detect_format(path)
    if file_format not in (*VOLUME_FORMATS, *RASTER_FORMATS):
        if not path.stat().st_size:
            raise InvalidInputError("The file is empty.")
        raise InvalidInputError(
            "The file is not NIfTI (.nii, .nii.gz), NRRD, MetaImage (.mha) or DICOM, nor PNG, JPEG or TIFF. "
            "Pairs such as .hdr with .img are not read; save the image as one file."
        )
    with translate_parser_errors(str(file_format)), path.open("rb") as stream:
        if file_format in RASTER_FORMATS:
            return read_raster_mask(stream) if is_mask else read_raster_image(stream)
        if file_format == "NRRD":
            return read_nrrd(stream)
        if file_format == "MetaImage":
            return read_metaimage(stream)
        if file_format == "NIfTI":
            return read_nifti(stream)
        return read_nifti(igzip.IGzipFile(fileobj=stream))  # type: ignore[no-untyped-call]
