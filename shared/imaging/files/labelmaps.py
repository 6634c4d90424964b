"""Contours from volume files: plain label maps, and 3D Slicer segmentations with named segments."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.files.volume import Volume
from shared.imaging.model.contours import Contours, Structure
from shared.imaging.model.grid import RAS_TO_LPS, Grid
from shared.imaging.model.labels import Label, get_label_colour
from shared.imaging.model.limits import MAX_SPANNED_VOXELS, MAX_STRUCTURES, check_limit
from shared.imaging.model.mask_fingerprint import compute_mask_fingerprint
from shared.imaging.model.partial_review import read_partial_review
from shared.imaging.model.provenance import ProvenanceTag
from shared.imaging.model.regions import Mask, Pixels

_SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:ID|Name)")
_ROUNDING_TOLERANCE = 0.01  # a scale factor in the header turns 1 and 2 into 0.999 and 2.001
_MAX_OVERSHOOT = 0.25  # spline resampling of a binary mask gives values below 0 and above 1
_MAX_TYPICAL_VALUE_COUNT = 32
_MIN_BACKGROUND_FRACTION = 0.9


def get_segment_numbers(volume: Volume) -> list[int]:
    """Return the sorted numbers of the 3D Slicer segments in `volume`, or `[]` for any other file."""
    return sorted({int(match[1]) for key in volume.fields if (match := _SEGMENT_KEY.fullmatch(key))})


def extract_contours(volume: Volume) -> Contours:
    """Return one structure per 3D Slicer segment, or per nonzero value of a label map."""
    segments = get_segment_numbers(volume)
    check_limit(len(segments), MAX_STRUCTURES, "structures in one file")
    tag = ProvenanceTag.from_text(volume.comment)
    contours = Contours([], named=bool(segments), grid=volume.grid, case_id=tag.case_id)
    if not segments:
        voxels, is_integral = _get_label_voxels(volume)
        contours.structures = _split_label_map(volume, voxels, is_integral)
        read_partial_review(contours, [volume.comment])
        contours.automatic = _is_unchanged(tag, voxels, volume.grid)
        return contours
    tagged_indices = ProvenanceTag.find_tagged_indices(
        [volume.fields.get(f"Segment{number}_Tags", "") for number in segments]
    )
    tagged_voxels = np.zeros(volume.grid.shape, "<u2")
    for index, number in enumerate(segments):
        name, value, mask = _read_segment(volume, number)
        contours.structures.append(Structure.from_mask(name, mask, volume.grid))
        check_extent(contours.structures)
        if tag.fingerprint and index in tagged_indices:
            tagged_voxels[mask] = value
    read_partial_review(contours, [volume.comment])
    if _is_unchanged(tag, tagged_voxels, volume.grid):
        contours.exclude_unedited_draft([contours.structures[index] for index in tagged_indices])
    return contours


def _is_unchanged(tag: ProvenanceTag, voxels: NDArray[Any], grid: Grid) -> bool:
    """Return whether `voxels` match the fingerprint in `tag`.

    Files exported by earlier versions have a hash of the whole array instead of the mask fingerprint.
    """
    return tag.fingerprint is not None and (
        tag.fingerprint == compute_mask_fingerprint(voxels, grid)
        or tag.matches_content(plane.astype("<u2") for plane in voxels)
    )


def _read_segment(volume: Volume, number: int) -> tuple[str, int, Mask]:
    """Return the name, voxel value and (z, y, x) mask of the 3D Slicer segment `number`."""

    def get_field(name: str) -> str | None:
        return volume.fields.get(f"Segment{number}_{name}")

    # Before Slicer 4.11 each segment had its own layer, and no Layer or LabelValue field.
    value = int(get_field("LabelValue") or 0)
    layer = volume.layers[int(get_field("Layer") or (0 if value else number))]
    mask = _map_planes(lambda plane: plane == value if value else plane != 0, layer, bool)
    return get_field("Name") or get_field("ID") or "", value, mask


def _map_planes(
    transform: Callable[[NDArray[Any]], NDArray[Any]], voxels: NDArray[Any], dtype: Any
) -> NDArray[Any]:
    """Apply `transform` plane by plane. All-zero planes are not written, so they use no memory."""
    result = np.zeros(voxels.shape, dtype)
    for index, plane in enumerate(voxels):
        if (transformed := transform(plane)).any():
            result[index] = transformed
    return result


def _find_unique_values(voxels: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted unique values. Stop at the plane where their count exceeds `MAX_STRUCTURES`."""
    values = np.empty(0, voxels.dtype)
    for plane in voxels:
        values = np.union1d(values, plane[plane != 0])
        if len(values) > MAX_STRUCTURES:
            break
    return values if voxels.all() else np.union1d(values, np.zeros(1, voxels.dtype))


def _get_label_voxels(volume: Volume) -> tuple[NDArray[Any], bool]:
    """Return the voxels and whether they are integral. Replace NaN with 0 in place, to avoid a copy."""
    voxels = volume.voxels
    if voxels.dtype.kind != "f":
        return voxels, True
    for plane in voxels:
        plane[np.isnan(plane)] = 0
    with np.errstate(invalid="ignore"):
        if not all(np.abs(plane - np.round(plane)).max() <= _ROUNDING_TOLERANCE for plane in voxels):
            return voxels, False
    extremes = (np.min_scalar_type(round(float(value))) for value in (voxels.min(), voxels.max()))
    dtype = np.result_type(*extremes)
    return _map_planes(np.round, voxels, dtype if dtype.itemsize <= 2 else voxels.dtype), True


def _has_probability_range(voxels: NDArray[Any]) -> bool:
    return bool(voxels.min() >= -_MAX_OVERSHOOT and voxels.max() <= 1 + _MAX_OVERSHOOT)


def is_likely_label_map(volume: Volume) -> bool:
    """Return whether `volume` is a segmentation, based on its voxel values if it has no segments."""
    if get_segment_numbers(volume):
        return True
    if not volume.grid.has_spacing and len(volume.layers) > 1:  # a colour image
        return False
    voxels, is_integral = _get_label_voxels(volume)
    if is_integral:
        return bool(voxels.min() == 0 and len(_find_unique_values(voxels)) <= _MAX_TYPICAL_VALUE_COUNT)
    return _has_probability_range(voxels) and bool(
        (voxels <= _ROUNDING_TOLERANCE).mean() >= _MIN_BACKGROUND_FRACTION
    )


def reject_label_map(voxels: NDArray[Any]) -> None:
    """Raise `InvalidInputError` if `voxels`, given as an image, are a few integers on a background of 0.

    The values 0/255 and 0 to 32 need over 50% background, and any others `_MIN_BACKGROUND_FRACTION`.
    """
    background_fraction = 1 - np.count_nonzero(voxels) / voxels.size
    if not 0.5 < background_fraction < 1 or voxels.min() != 0:
        return
    values = _find_unique_values(voxels)[1:]
    if (
        len(values) > _MAX_TYPICAL_VALUE_COUNT
        or np.abs(values - np.round(values)).max() > _ROUNDING_TOLERANCE
    ):
        return
    has_typical_values = values[-1] <= _MAX_TYPICAL_VALUE_COUNT or values.tolist() == [255]
    if has_typical_values or background_fraction >= _MIN_BACKGROUND_FRACTION:
        raise InvalidInputError(
            f"This is a label map, and an image was expected: it holds only 0 and {format_values(values)}. "
            "Send it as the label of its image, or store it as labels/CASE.nii.gz or labels/CASE/NAME.nii.gz."
        )


def _split_label_map(volume: Volume, voxels: NDArray[Any], is_integral: bool) -> list[Structure]:
    if not is_integral:
        if _has_probability_range(voxels):
            return [Structure.from_mask("1", voxels > 0.5, volume.grid)]
        raise InvalidInputError(
            "The label map has non-integer values outside 0 to 1 "
            f"(values {format_values(_find_unique_values(voxels))}). "
            "Was it resampled with interpolation, or is it an image? Save whole numbers."
        )
    values = _find_unique_values(voxels)
    values = values[values != 0]
    if len(values) >= MAX_STRUCTURES // 2 or np.any(values < 0) or np.any(values > 2**16 - 1):
        raise InvalidInputError(
            f"This looks like an image, not a label map: it holds the values {format_values(values)}."
        )
    names = ["1"] if values.tolist() == [255] else [str(int(value)) for value in values]
    structures: list[Structure] = []
    for name, value in zip(names, values, strict=True):
        mask = _map_planes(partial(np.equal, value), voxels, bool)
        structures.append(Structure.from_mask(name, mask, volume.grid, int(value)))
        check_extent(structures)
    return structures


def check_extent(structures: list[Structure]) -> None:
    """Raise `TooLargeError` if the bounding boxes of `structures` exceed `MAX_SPANNED_VOXELS`."""
    regions = (region for item in structures for _, region in item.sections if isinstance(region, Pixels))
    check_limit(
        sum(region.mask.size for region in regions), MAX_SPANNED_VOXELS, "voxels spanned by structures"
    )


def format_values(values: NDArray[Any]) -> str:
    """Format the sorted `values` for a message, abbreviating all after the first 12."""
    text = ", ".join(f"{value:g}" for value in values[:12])
    return text if len(values) <= 12 else f"{text} and {len(values) - 12} more, up to {values[-1]:g}"


def _format_reference_geometry(grid: Grid) -> str:
    """Return Slicer's conversion parameter: the row-major IJK-to-RAS matrix, then the inclusive extent.

    Without it, Slicer restricts painting to the bounding box of the segments.
    """
    matrix = (RAS_TO_LPS @ grid.affine + 0.0).ravel().tolist()
    extent = [index for length in grid.size for index in (0, length - 1)]
    geometry = "".join(f"{number!r};" for number in [*matrix, *extent])
    return f"Reference image geometry|{geometry}|Geometry of the source image.&"


def build_slicer_fields(labels: Sequence[Label], grid: Grid, tag: ProvenanceTag, note: str) -> dict[str, str]:
    """Return the key/value fields of a .seg.nrrd header.

    `tag` is stored in each segment's tags, because Slicer preserves those and drops unknown keys.
    """
    fields = {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ConversionParameters": _format_reference_geometry(grid),
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, label in enumerate(labels):
        segment = {
            "ID": f"Segment_{label.value}",
            "Name": label.name,
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{channel / 255:.3f}" for channel in get_label_colour(number)),
            "ColorAutoGenerated": "0",
            "Layer": "0",
            "LabelValue": str(label.value),
            "Extent": " ".join(f"0 {length - 1}" for length in grid.size),
            "Tags": f"Segmentation.Status:inprogress|Origin:{tag}|",
        }
        fields |= {f"Segment{number}_{key}": value for key, value in segment.items()}
    return fields | ({"SlicesToReview": note} if note else {})
