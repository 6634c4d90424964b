"""Parse selected header tags of a DICOM file once, and read its pixel data on demand."""

import io
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filereader import data_element_generator, read_dataset
from pydicom.pixels.utils import iter_pixels
from pydicom.tag import BaseTag

from shared.imaging.dicom.bit_frames import iter_bit_frames
from shared.imaging.dicom.compression import clear_unused_bits, iter_decoded_frames
from shared.imaging.dicom.tags import get_ascii, get_float, get_tag, get_unsigned
from shared.imaging.files.format_detection import translate_parser_errors
from shared.imaging.files.volume import Inflater
from shared.imaging.model.limits import MAX_DICOM_OBJECT_BYTES, check_limit, check_voxel_count

# Copied into exported objects, so that they belong to the source study.
STUDY_KEYWORDS = (
    "PatientName",
    "PatientID",
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "StudyDescription",
    "AccessionNumber",
    "ReferringPhysicianName",
)
GE_IMAGE_COMPONENT_TAG = "0043102F"  # private: 0 magnitude, 1 phase, 2 real, 3 imaginary
_SERIES_KEYWORDS = (
    "SOPClassUID SOPInstanceUID ImageType Modality SeriesDescription SeriesInstanceUID SeriesNumber "
    "FrameOfReferenceUID InstanceNumber ImagePositionPatient ImageOrientationPatient PixelSpacing "
    "SliceThickness SpacingBetweenSlices SamplesPerPixel NumberOfFrames Rows Columns BitsAllocated "
    "BitsStored PixelRepresentation RescaleSlope RescaleIntercept SharedFunctionalGroupsSequence "
    "PerFrameFunctionalGroupsSequence PhotometricInterpretation ComplexImageComponent EchoNumbers EchoTime "
    "RepetitionTime InversionTime ScanningSequence SequenceVariant EchoPulseSequence AcquisitionContrast "
    "ContrastBolusAgent ContrastBolusAgentSequence ContrastBolusVolume BodyPartExamined "
    "Manufacturer ManufacturerModelName MagneticFieldStrength StationName MRAcquisitionType ReceiveCoilName "
    f"TemporalPositionIdentifier DiffusionBValue {GE_IMAGE_COMPONENT_TAG}"
)
_HEADER_TAGS: list[BaseTag | int] = [
    get_tag(keyword) for keyword in (*STUDY_KEYWORDS, *_SERIES_KEYWORDS.split())
]
_PIXEL_DATA_TAG = 0x7FE00010
_UNDEFINED_LENGTH = 0xFFFFFFFF
_STRUCTURE_SET_GROUP = 0x3006
_NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)


@dataclass(frozen=True, eq=False)
class Instance:
    """A DICOM file and the header tags that indexing needs."""

    path: Path
    header: Dataset
    syntax: str
    shape: tuple[int, int, int]  # frames, rows, columns
    pixel_offset: int | None  # byte offset of uncompressed pixel data

    def read_dataset(self) -> Dataset:
        """Read the complete dataset. Raise `EOFError` if the file is truncated."""
        check_limit(self.path.stat().st_size, MAX_DICOM_OBJECT_BYTES, "bytes in one DICOM file")
        dataset = pydicom.dcmread(self.path, force=True)
        # pydicom accepts a truncated final element without an error.
        last_element = dataset.get_item(max(dataset.keys()))
        if (
            isinstance(last_element, RawDataElement)
            and len(last_element.value or b"") < last_element.length < _UNDEFINED_LENGTH
        ):
            raise EOFError
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.UID(self.syntax)
        return dataset

    def read_dataset_with_pixels(self) -> Dataset:
        """Read the complete dataset. Raise `EOFError` if it has no PixelData."""
        dataset = self.read_dataset()
        if "PixelData" not in dataset:
            raise EOFError
        return dataset

    def iter_frames(self, dataset: Dataset) -> Iterator[NDArray[Any]]:
        """Yield the stored values of each frame of `dataset`, from `read_dataset_with_pixels`."""
        if self.syntax not in uid.UncompressedTransferSyntaxes:
            return iter_decoded_frames(dataset, self.shape)
        if get_unsigned(dataset, "BitsAllocated") == 1:
            return iter_bit_frames(dataset.PixelData, self.shape)
        return iter_pixels(dataset)

    def read_pixels(self) -> NDArray[Any]:
        """Return the stored values, before rescaling, with shape (frames, rows, columns)."""
        header, shape = self.header, self.shape
        check_voxel_count(shape)
        allocated_bits = get_unsigned(header, "BitsAllocated")
        if self.pixel_offset is None or allocated_bits not in (8, 16, 32):
            frames = self.iter_frames(self.read_dataset_with_pixels())
            return np.stack(list(itertools.islice(frames, shape[0]))).reshape(shape)
        kind = "i" if get_unsigned(header, "PixelRepresentation") else "u"
        pixels = np.empty(shape, f"<{kind}{allocated_bits // 8}")
        with self.path.open("rb", buffering=0) as stream:
            stream.seek(self.pixel_offset)
            if stream.readinto(pixels.data.cast("B")) != pixels.nbytes:
                raise EOFError
        return clear_unused_bits(pixels, get_unsigned(header, "BitsStored"))


def read_instance(path: Path) -> Instance:
    """Parse the header of the DICOM file at `path`, which may lack the preamble and file meta group."""
    with translate_parser_errors("DICOM"), path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            file.seek(0)
        elements = data_element_generator(file, False, True, lambda tag, *_: tag >> 16 != 2)
        file_meta = Dataset({element.tag: element for element in elements})
        syntax = get_ascii(file_meta, "TransferSyntaxUID")
        stream: BinaryIO = file
        if not syntax:
            is_explicit_vr = file.peek(6)[4:6].isupper()
            syntax = uid.ExplicitVRLittleEndian if is_explicit_vr else uid.ImplicitVRLittleEndian
        elif syntax == uid.DeflatedExplicitVRLittleEndian:
            stream = _inflate_dataset(file)
        header = read_dataset(
            stream,
            is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
            is_little_endian=syntax != uid.ExplicitVRBigEndian,
            stop_when=lambda tag, *_: tag >> 16 in (_PIXEL_DATA_TAG >> 16, _STRUCTURE_SET_GROUP),
            specific_tags=_HEADER_TAGS,
        )
        is_directory = get_ascii(file_meta, "MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage
        if not is_directory and not get_ascii(header, "SeriesInstanceUID") and not stream.read(1):
            raise EOFError
        frame_count = int(get_float(header, "NumberOfFrames") or 1)
        shape = (frame_count, get_unsigned(header, "Rows"), get_unsigned(header, "Columns"))
        offset = _find_pixel_offset(file, header, math.prod(shape)) if syntax in _NATIVE_SYNTAXES else None
        return Instance(path, header, syntax, shape, offset)


def _find_pixel_offset(file: BinaryIO, header: Dataset, pixel_count: int) -> int | None:
    element = file.read(8 if header.original_encoding[0] else 12)
    padding = (
        int.from_bytes(element[-4:], "little") - pixel_count * get_unsigned(header, "BitsAllocated") // 8
    )
    return file.tell() if element.startswith(b"\xe0\x7f\x10\x00") and padding in (0, 1) else None


def _inflate_dataset(file: BinaryIO) -> BinaryIO:
    """Decompress a deflated dataset after checking its size, because pydicom has no size limit."""
    start, size = file.tell(), 0
    inflater = Inflater(file, -zlib.MAX_WBITS)
    while chunk := inflater.read(2**20):
        check_limit(size := size + len(chunk), MAX_DICOM_OBJECT_BYTES, "bytes in one inflated DICOM file")
    file.seek(start)
    return io.BytesIO(zlib.decompress(file.read(), -zlib.MAX_WBITS))
