"""The contour export formats and their file suffixes."""

from typing import Literal

ContourFormat = Literal["nifti", "seg-nrrd", "rtstruct", "seg", "png", "auto"]  # see resolve_format

# The formats that can store a volume.
SUFFIXES: dict[ContourFormat, str] = {
    "nifti": ".nii.gz",
    "seg-nrrd": ".seg.nrrd",
    "rtstruct": ".rtstruct.dcm",
    "seg": ".seg.dcm",
}


def get_suffix(file_format: ContourFormat) -> str:
    """Return the file suffix of a resolved `file_format`."""
    return ".png" if file_format == "png" else SUFFIXES[file_format]


def resolve_format(file_format: ContourFormat, has_spacing: bool) -> ContourFormat:
    """Replace `auto` with `nifti` for an image that has spacing, and with `png` for a 2D image."""
    if file_format != "auto":
        return file_format
    return "nifti" if has_spacing else "png"
