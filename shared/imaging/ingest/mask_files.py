"""Contours stored as one binary mask file per structure, named after the structure."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.format_detection import read_volume, translate_parser_errors
from shared.imaging.files.labelmaps import check_extent, extract_contours
from shared.imaging.ingest.datasets import parse_case_name
from shared.imaging.ingest.mask_geometry import check_mask_geometry
from shared.imaging.model.contours import Contours, Structure
from shared.imaging.model.labels import Label
from shared.imaging.model.limits import MAX_STRUCTURES, check_limit
from shared.imaging.model.structure_names import NODE_NAMES, PRIMARY_NAMES, find_standard_name, rank_match

_MASK_TERM = r"(seg|segmentation|mask|label|labelmap|gt|truth|roi|contour|annotation)s?"
_CONVERTER_PREFIX = re.compile(r"^(mask|struct|structure|seg|segmentation|label|roi)[-_ ]", re.IGNORECASE)
_CONVERTER_SUFFIX = re.compile(rf"([-_. ]{_MASK_TERM})+$", re.IGNORECASE)
_GENERIC_NAME = re.compile(
    rf"((tumou?r|lesion|image|manual|final|ground)[-_. ])?({_MASK_TERM}[-_. ]?)*", re.IGNORECASE
)
_GTV_TOKEN = re.compile(r"(?<![^-_. ])gtv.*", re.IGNORECASE)


def read_mask_files(paths: Mapping[str, Path], directory_name: str | None = None) -> Contours:
    """Read volume files, keyed by file name, as one set of contours.

    Each of several files becomes a structure named after the file. So does a single binary mask in the case
    directory `directory_name`, unless its name is generic. Any other single file goes to `apply_file_name`.
    """
    check_limit(len(paths), MAX_STRUCTURES, "mask files for one case")
    if len(paths) == 1:
        ((file_name, path),) = paths.items()
        contours, name = _read_file(path), _get_structure_name(file_name, directory_name)
        if directory_name and _is_binary_mask(contours) and not _GENERIC_NAME.fullmatch(name):
            return _set_structure_name(contours, name)
        return apply_file_name(contours, file_name)
    parts = []
    for file_name, path in paths.items():
        try:
            contours = _read_file(path)
        except SfadaError as error:
            raise type(error)(f"{file_name}: {error}") from None
        if not _is_binary_mask(contours):
            raise InvalidInputError(
                f"There are {len(paths)} files that could be the contours, and {file_name} holds more than "
                "one binary mask. Send one file, or one binary mask per structure."
            )
        parts.append(_set_structure_name(contours, _get_structure_name(file_name, directory_name)))
        check_extent([part.structures[0] for part in parts])
    return _merge_contours(parts)


def apply_file_name(contours: Contours, file_name: str, labels: Sequence[Label] = ()) -> Contours:
    """Name a binary mask after its file, if `file_name` denotes a primary, a node or one of several `labels`.

    Raise `InvalidInputError` if a file that is named after a primary or a node has several voxel values.
    """
    name = _get_structure_name(file_name)
    if _is_binary_mask(contours) and len(labels) > 1 and any(rank_match(name, label) for label in labels):
        return _set_structure_name(contours, name)
    # A patient ID may precede the structure name. An export of sfada is named after its case instead.
    if contours.case_id is None and (match := _GTV_TOKEN.search(name)):
        name = match[0]
    if contours.named or not find_standard_name(name, PRIMARY_NAMES + NODE_NAMES):
        return contours
    if not _is_binary_mask(contours):
        values = ", ".join(str(structure.value) for structure in contours.structures)
        raise InvalidInputError(
            f'The file is named after the structure "{name}", but has the voxel values {values}. Save it as '
            "a binary mask, or rename it to segmentation if its values are those of the labels."
        )
    return _set_structure_name(contours, name)


def _read_file(path: Path) -> Contours:
    volume = read_volume(path, is_mask=True)
    with translate_parser_errors("segmentation"):
        return extract_contours(volume)


def _get_structure_name(file_name: str, directory_name: str | None = None) -> str:
    """Strip the format suffix and converter affixes, as in `mask_GTVp`, `case1_GTVp` or `GTVp_mask`."""
    name = parse_case_name(Path(file_name).name)
    if directory_name:
        name = re.sub(rf"^{re.escape(directory_name)}([-_ .]|$)", "", name)
    name = _CONVERTER_PREFIX.sub("", name)
    return name if _GENERIC_NAME.fullmatch(name) else _CONVERTER_SUFFIX.sub("", name)


def _is_binary_mask(contours: Contours) -> bool:
    return not contours.named and len(contours.structures) <= 1


def _set_structure_name(contours: Contours, name: str) -> Contours:
    assert contours.grid is not None
    empty = Structure(name, [], contours.grid.affine, None, value=1)
    structure = replace(contours.structures[0], name=name) if contours.structures else empty
    return replace(contours, structures=[structure], named=True)


def _merge_contours(parts: list[Contours]) -> Contours:
    grids = [part.grid for part in parts if part.grid]
    largest_grid = max(grids, key=lambda grid: math.prod(grid.size))
    if len({grid.size for grid in grids}) == 1:
        for grid in grids:
            check_mask_geometry(grid, largest_grid)
    case_ids = {part.case_id for part in parts} - {None}
    if len(case_ids) > 1:
        raise InvalidInputError(
            f"The mask files were made for different cases: {', '.join(sorted(map(str, case_ids)))}."
        )
    structures = [part.structures[0] for part in parts]
    contours = Contours(structures, grid=largest_grid, case_id=next(iter(case_ids), None))
    if unedited := [part.structures[0] for part in parts if part.automatic]:
        contours.exclude_unedited_draft(unedited)
    return contours
