"""Read one scan or one set of contours from a file, a directory or a zip, in any supported format."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.file_index import ContourFile, DicomIndex, RejectedContoursError, index_dicom_files
from shared.imaging.dicom.pairing import select_named_files
from shared.imaging.dicom.references import get_series_image_keys
from shared.imaging.dicom.series import Series
from shared.imaging.files.file_index import FileIndex, list_files
from shared.imaging.files.format_detection import VOLUME_FORMATS, FileFormat, detect_format, read_volume
from shared.imaging.files.labelmaps import get_segment_numbers
from shared.imaging.files.raster import RASTER_FORMATS
from shared.imaging.files.volume import Volume
from shared.imaging.ingest.approval import select_approved_contours
from shared.imaging.ingest.candidates import (
    DiscoveryResult,
    ImportCandidate,
    describe_volumes,
    format_candidates,
    mark_referenced_volumes,
    prefer_referenced_volumes,
    select_by_uid_or_description,
)
from shared.imaging.ingest.contour_merging import merge_single_structure_files
from shared.imaging.ingest.mask_files import read_mask_files
from shared.imaging.model.contours import Contours
from shared.imaging.model.provenance import ProvenanceTag
from shared.imaging.model.scan import Scan
from shared.learning.config.channels import COLOUR_CHANNELS


@dataclass
class ClassifiedFiles:
    """A file index with the detected format of each file and an index of its DICOM files."""

    file_index: FileIndex
    formats: dict[PurePosixPath, FileFormat | None]
    dicom_index: DicomIndex

    @classmethod
    def from_index(cls, file_index: FileIndex) -> Self:
        """Detect the format of each file in `file_index`, and index the DICOM files."""
        formats = {name: detect_format(path) for name, path in file_index.files.items()}
        dicom_paths = (
            file_index.files[name] for name, file_format in formats.items() if file_format == "DICOM"
        )
        return cls(file_index, formats, index_dicom_files(dicom_paths))

    def filter_by_format(self, *formats: str) -> list[PurePosixPath]:
        """Return the relative names of the files that have one of `formats`."""
        return [name for name, file_format in self.formats.items() if file_format in formats]

    @property
    def has_dicom(self) -> bool:
        return "DICOM" in self.formats.values()

    @property
    def volumes(self) -> list[Path]:
        """The paths of the volume files or, if there is no 3D image, of the 2D images.

        A single file of unknown format is included, to report its error.
        """
        if list(self.formats.values()) == [None]:
            return list(self.file_index.files.values())
        names = self.filter_by_format(*VOLUME_FORMATS)
        if not names and not self.has_dicom:
            names = self.filter_by_format(*RASTER_FORMATS)
        return [self.file_index.files[name] for name in names]

    def check_integrity(self) -> None:
        """Raise `InvalidInputError` if a path is unreadable or a DICOM file is damaged."""
        if self.file_index.problems:
            raise InvalidInputError(self.file_index.problems[0][1])
        if self.dicom_index.damaged_count:
            raise InvalidInputError(
                f"{self.dicom_index.damaged_count} DICOM files are damaged or truncated. Export them again."
            )

    def describe_missing_image(self) -> str:
        """Return the error message for input that contains no supported image."""
        if self.dicom_index.contour_files:
            return "This holds contours (RTSTRUCT or SEG) but no image series. Send the images with them."
        if self.dicom_index.excluded_counts:
            return f"There is no MR, CT or PET series here, only: {self.dicom_index.describe_excluded()}."
        return "No NIfTI, NRRD, MetaImage or DICOM image was found, and no PNG, JPEG or TIFF case."


def read_scan(
    path: Path, series: str | None = None, root: Path | None = None, label_path: Path | None = None
) -> Scan:
    """Read one scan.

    `series` chooses among several DICOM series, by UID or by part of the description. Among the volumes of
    one series, the contour file at `label_path` chooses the one that it refers to.
    """
    with list_files(path, root) as file_index:
        classified = ClassifiedFiles.from_index(file_index)
        classified.check_integrity()
        if candidates := [create_series_candidate(item) for item in classified.dicom_index.series]:
            if label_path and any(candidate.volume_name for candidate in candidates):
                mark_referenced_volumes(candidates, read_contours(label_path, root))
            if series:
                candidates = select_by_uid_or_description(DiscoveryResult(candidates), series)
            candidates = prefer_referenced_volumes(candidates)
            if len(candidates) > 1:
                cause = describe_volumes(candidates) or f"There are several series ({len(candidates)})."
                raise InvalidInputError(
                    f"{cause} Choose one by its UID or description:{format_candidates(candidates)}"
                )
            return candidates[0].read_scan()
        if len(classified.volumes) > 1:
            raise InvalidInputError(
                f"There are {len(classified.volumes)} image files here, and one was expected."
            )
        if not classified.volumes:
            raise InvalidInputError(classified.describe_missing_image())
        return convert_to_scan(read_volume(classified.volumes[0]))


def create_series_candidate(series: Series) -> ImportCandidate:
    """Create the candidate for `series`, named by patient ID, date and series number, not patient name."""
    patient, number = series.get_text("PatientID"), series.get_text("SeriesNumber")
    parts = (patient or "anonymous", series.study_date, number and f"s{number}", series.volume_name)
    return ImportCandidate(
        re.sub(r"[^\w.-]+", "-", "_".join(filter(None, parts))),
        series.read_scan,
        patient=patient,
        series_uid=series.get_text("SeriesInstanceUID"),
        study_uid=series.get_text("StudyInstanceUID"),
        description=series.description,
        modality=series.get_text("Modality"),
        slice_count=series.slice_count,
        volume_name=series.volume_name,
        image_keys=get_series_image_keys(series) if series.volume_name else frozenset(),
        encoding_hint=series.encoding_hint,
        series=series,
    )


def convert_to_scan(volume: Volume) -> Scan:
    """Convert `volume` to a scan. Float and 64-bit voxels become float32, with non-finite values as 0."""
    if get_segment_numbers(volume):
        raise InvalidInputError("This is a 3D Slicer segmentation, and an image was expected.")
    case_id = ProvenanceTag.from_text(volume.comment).case_id
    if not volume.grid.has_spacing:
        # A greyscale 2D image has three equal channels, so that one model reads every 2D image.
        channels = np.broadcast_to(volume.layers, (len(COLOUR_CHANNELS), *volume.grid.shape))
        return Scan.from_channels(channels, volume.grid, COLOUR_CHANNELS, case_id=case_id, notes=volume.notes)
    voxels = volume.voxels
    if voxels.dtype.kind == "f" or voxels.dtype.itemsize > 4:
        with np.errstate(over="ignore"):
            voxels = voxels.astype(np.float32, copy=False)
        if not (is_finite := np.isfinite(voxels)).all():
            if not is_finite.any():
                raise InvalidInputError("No voxel of the image is a number.")
            voxels[~is_finite] = 0  # masking and resampling tools fill the background with NaN
    return Scan(voxels, volume.grid, case_id=case_id)


def read_contours(path: Path, root: Path | None = None, contour_series: Collection[str] = ()) -> Contours:
    """Read one set of contours from `path`, with any registrations that it contains.

    `contour_series` selects among DICOM contour files by Series Instance UID.
    """
    with list_files(path, root) as file_index:
        return read_indexed_contours(file_index, path.name if path.is_dir() else None, contour_series)


def read_indexed_contours(
    file_index: FileIndex, directory_name: str | None = None, contour_series: Collection[str] = ()
) -> Contours:
    """Read the contours in `file_index`. `directory_name` is the case directory's name, if there is one."""
    classified = ClassifiedFiles.from_index(file_index)
    classified.check_integrity()
    files, volumes = (
        select_named_files(classified.dicom_index.contour_files, contour_series),
        classified.volumes,
    )
    if volumes and not files:
        paths = {str(name): path for name, path in file_index.files.items() if path in volumes}
        return read_mask_files(paths, directory_name)
    contour_sets = merge_single_structure_files(_read_unrejected_contours(files))
    # A planning system's export may contain both the unedited draft and the corrected copy.
    candidates = [contours for contours in contour_sets if not contours.automatic] or contour_sets
    candidates = select_approved_contours(candidates, labels=())
    if len(candidates) == 1:
        candidates[0].registrations = classified.dicom_index.registrations
        return candidates[0]
    if count := len(candidates):
        raise InvalidInputError(f"There are {count} files that could be the contours. Send one.")
    raise InvalidInputError(
        "No contours were found: expected a label map, a .seg.nrrd, an RTSTRUCT or a SEG."
    )


def _read_unrejected_contours(files: list[ContourFile]) -> list[Contours]:
    """Read the files that are not REJECTED. Raise `RejectedContoursError` if all of them are."""
    contour_sets, errors = [], []
    for file in files:
        try:
            contour_sets.append(file.read_contours())
        except RejectedContoursError as error:
            errors.append(error)
    if errors and not contour_sets:
        raise errors[0]
    return contour_sets
