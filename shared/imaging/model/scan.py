"""A scan's voxels, geometry and metadata, and its on-disk storage format."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shared.core.acquisition_terms import BodyPart, Contrast, SequenceName
from shared.core.array_files import save_array
from shared.imaging.model.grid import Grid

VOXELS_FILE, HEADER_FILE = "voxels.npy", "scan.json"
# Added before positions are floored to whole millimetres, so that round values are not at a bin edge.
_ROUNDING_OFFSET = 0.3183
_HASH_CHUNK_COUNT = 4  # part of the digest's definition: stored digests depend on it
_MIN_PARALLEL_VOXELS = 2**20  # voxels


@dataclass(frozen=True)
class DicomSource:
    """The attributes that link a DICOM export to the scan's study. Each list has one item per slice."""

    sop_class_uid: str
    attributes: dict[str, str]  # patient and study, by DICOM keyword
    instance_uids: list[str]
    instance_numbers: list[int | None]
    frame_numbers: list[int | None]  # 1-based, in multi-frame instances
    # Specific Character Set, and the bytes of `attributes` as Latin-1. Absent from scans of older versions.
    character_set: str | None = None
    raw_attributes: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Scan:
    """A 3D image: (z, y, x) voxels, their grid and the acquisition metadata.

    `voxels` is the reference channel, which the metadata describes. `extra_channels` are on the same grid.
    """

    voxels: NDArray[Any]
    grid: Grid
    modality: str | None = None
    description: str | None = None
    patient_id: str | None = None
    study_date: str | None = None
    study_uid: str | None = None
    series_uid: str | None = None
    frame_of_reference: str | None = None
    case_id: str | None = None
    dicom: DicomSource | None = None
    # Derived from DICOM tags.
    sequence: SequenceName | None = None
    contrast: Contrast | None = None
    body_part: BodyPart | None = None
    scanner: str | None = None
    protocol: str | None = None
    notes: tuple[str, ...] = ()  # for the import report; not stored
    extra_channels: tuple[NDArray[Any], ...] = ()
    channel_names: tuple[str, ...] = ()  # one per item of `channels`, or empty for one unnamed channel

    @classmethod
    def from_channels(
        cls, channels: Iterable[NDArray[Any]], grid: Grid, channel_names: Sequence[str], **metadata: Any
    ) -> Self:
        """Create a scan from (z, y, x) `channels`, of which the first is the reference."""
        voxels, *extra_channels = channels
        return cls(
            voxels, grid, extra_channels=tuple(extra_channels), channel_names=tuple(channel_names), **metadata
        )

    @property
    def channels(self) -> tuple[NDArray[Any], ...]:
        return (self.voxels, *self.extra_channels)

    def get_channel_stack(self, indices: Sequence[int] | None = None) -> NDArray[Any]:
        """Return the channels at `indices` (default: all) as a (channels, slices, rows, columns) array."""
        channels = self.channels if indices is None else [self.channels[index] for index in indices]
        return stack_channels([self.grid.to_stack(channel) for channel in channels])

    def get_display_slice(self, index: int) -> NDArray[Any]:
        """Return the reference channel's (rows, columns), or a 2D image's uint8 (rows, columns, 3)."""
        # A 2D image with more than 8 bits is greyscale.
        if not self.grid.has_spacing and self.voxels.dtype == np.uint8:
            return np.asarray(np.stack(self.channels, axis=-1)[index])
        return np.asarray(self.grid.to_stack(self.voxels)[index])

    def compute_digest(self) -> str:
        """Return a SHA-256 digest that is independent of file format, data type and axis order."""
        digests = [self._compute_channel_digest(channel) for channel in self.channels]
        return hashlib.sha256("".join(digests).encode()).hexdigest() if self.extra_channels else digests[0]

    def _compute_channel_digest(self, channel: NDArray[Any]) -> str:
        grid = self.grid
        order = [grid.patient_axes.index(patient_axis) for patient_axis in (2, 1, 0)]
        flips = tuple(
            slice(None, None, 1 if grid.axes[grid.patient_axes[axis], axis] > 0 else -1) for axis in order
        )
        voxels = channel.transpose([2 - axis for axis in order])[flips]
        corners = sorted(np.floor(grid.corners + _ROUNDING_OFFSET).astype(int).tolist())
        digest = hashlib.sha256(json.dumps([voxels.shape, corners]).encode())
        # hashlib releases the GIL, so chunks of planes are hashed in parallel.
        with ThreadPoolExecutor(_HASH_CHUNK_COUNT) as pool:
            map_function = pool.map if voxels.size >= _MIN_PARALLEL_VOXELS else map
            for chunk_digest in map_function(_hash_planes, np.array_split(voxels, _HASH_CHUNK_COUNT)):
                digest.update(chunk_digest)
        return digest.hexdigest()


def stack_channels(channels: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack `channels` on a new first axis, in a type of at most 32 bits. One channel is not copied."""
    if len(channels) == 1:
        return channels[0][np.newaxis]
    dtype = np.result_type(*channels)
    return np.stack(channels, dtype=np.float32 if dtype.itemsize > 4 else dtype)


def _hash_planes(planes: NDArray[Any]) -> bytes:
    digest = hashlib.sha256()
    for plane in planes:
        digest.update(_convert_to_canonical_dtype(np.ascontiguousarray(plane)).data)
    return digest.digest()


def _convert_to_canonical_dtype(plane: NDArray[Any]) -> NDArray[Any]:
    """Return `plane` as int16 if that is lossless, which halves the bytes to hash, or else as float32."""
    if np.can_cast(plane.dtype, np.int16) or (plane.min() >= -(2**15) and plane.max() < 2**15):
        converted = plane.astype("<i2", copy=False)
        if plane.dtype.kind != "f" or np.array_equal(converted, plane):
            return converted
    return np.asarray(plane.astype("<f4") + np.float32(0))  # adding zero turns -0.0 into 0.0


def save_scan(scan: Scan, directory: Path) -> None:
    """Write `scan` to `directory` as `VOXELS_FILE`, which is 4D for several channels, and `HEADER_FILE`."""
    directory.mkdir(parents=True, exist_ok=True)
    voxels = stack_channels(scan.channels) if scan.extra_channels else scan.voxels
    save_array(directory / VOXELS_FILE, np.ascontiguousarray(voxels))
    header = {
        field.name: getattr(scan, field.name)
        for field in fields(scan)
        if field.name not in ("voxels", "extra_channels", "notes")
    }
    (directory / HEADER_FILE).write_text(json.dumps(header, default=asdict), encoding="utf-8")


def load_scan(directory: Path, header_only: bool = False) -> Scan:
    """Load the scan in `directory`, with read-only, memory-mapped voxels, or none if `header_only`."""
    header = json.loads((directory / HEADER_FILE).read_bytes())
    grid, dicom = header.pop("grid"), header.pop("dicom")
    vectors = (tuple(grid[name]) for name in ("size", "spacing", "origin", "direction"))
    size, spacing, origin, direction = vectors
    voxels = np.empty((0, 0, 0)) if header_only else np.load(directory / VOXELS_FILE, "r", allow_pickle=False)
    return Scan.from_channels(
        voxels if voxels.ndim == 4 else [voxels],
        Grid(size, spacing, origin, direction, grid["slice_axis"], grid.get("has_spacing", True)),
        header.pop("channel_names", ()),
        dicom=DicomSource(**dicom) if dicom else None,
        **header,
    )


@dataclass(frozen=True)
class SliceNote:
    """The position of one slice, with its description for external contouring tools."""

    index: int
    position_mm: float
    instance_number: int | None  # in a multi-frame series, the frame number
    text: str


def describe_slices(scan: Scan, slices: Iterable[int]) -> list[SliceNote]:
    """Describe each of `slices` in the numbering and coordinates of the common contouring tools."""
    return [_describe_slice(scan, int(index)) for index in slices]


def _describe_slice(scan: Scan, index: int) -> SliceNote:
    grid = scan.grid
    if not grid.has_spacing:
        return SliceNote(index, 0.0, None, "The whole image")
    normal_axis = grid.patient_axes[grid.slice_axis]
    position = grid.get_slice_position(index)
    ras = np.round(grid.get_slice_centre(index) * (-1, -1, 1), 1) + 0.0
    is_oblique = abs(grid.axes[normal_axis, grid.slice_axis]) < 0.9999
    ras_text = ", ".join(
        f"{'RAS'[axis]} {ras[axis]:.1f}" for axis in (range(3) if is_oblique else [normal_axis])
    )
    preposition = "centred at" if is_oblique else "at"
    number, image_text = None, "slice"
    if scan.dicom:
        frame = scan.dicom.frame_numbers[index]
        number = frame or scan.dicom.instance_numbers[index]
        if number is not None:
            image_text = f"{'frame' if frame else 'image'} {number}"
    text = (
        f"ITK-SNAP: slice {index + 1} of {grid.slice_count}; "
        f"3D Slicer: {'IJK'[grid.slice_axis]} = {index} {preposition} {ras_text} mm; "
        f"planning system: {image_text} {preposition} "
        f"DICOM {'xyz'[normal_axis]} = {round(position, 1) + 0.0:.1f} mm"
    )
    return SliceNote(index, round(position, 2) + 0.0, number, text)
