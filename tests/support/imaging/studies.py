"""Build synthetic multi-sequence DICOM studies and data directories."""

import json
import shutil

import numpy as np
from pydicom import uid

from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.grid import apply_affine
from tests.support.imaging.builders import make_grid, make_series, write_volume

SEQUENCE_TAGS = {
    "T1": {"RepetitionTime": 550, "EchoTime": 11},
    "T1c": {"RepetitionTime": 550, "EchoTime": 11, "ContrastBolusAgent": "Gadovist"},
    "T2": {"RepetitionTime": 4000, "EchoTime": 95},
    "FLAIR": {"RepetitionTime": 9000, "EchoTime": 110, "InversionTime": 2500},
}
REFERENCE_GRID = make_grid((20, 16, 12), (2.0, 2.0, 3.0), (-19.0, -15.0, -16.5))


def compute_ramp(grid, offset=0):
    """Return (z, y, x) voxels that are a linear function of LPS position, so interpolation is exact."""
    positions = apply_affine(grid.affine, np.indices(grid.shape)[::-1].transpose(1, 2, 3, 0))
    return np.rint(positions @ [7.0, -11.0, 13.0] + 2000 + offset).astype(np.int16)


class StudyWriter:
    """Writes series of one patient, study and frame of reference under `directory`."""

    def __init__(self, directory, patient="P001"):
        self.directory = directory
        self._attributes = {
            "PatientID": patient,
            "StudyInstanceUID": uid.generate_uid(),
            "FrameOfReferenceUID": uid.generate_uid(),
            "SeriesDescription": "protocol",
        }

    def add_series(self, sequence, grid=REFERENCE_GRID, offset=0, **attributes):
        """Write a ramp with the tags of `sequence`, and return the series."""
        tags = self._attributes | SEQUENCE_TAGS[sequence] | attributes
        series = make_series(grid, compute_ramp(grid, offset), **tags)
        series.write(self.directory / series.first.SeriesInstanceUID)
        return series


def convert_to_channels(directory, channel_names):
    """Rewrite a phantom data set in nnU-Net's layout, with each channel a power of the original image."""
    for path in sorted((directory / "images").iterdir()):
        scan = read_scan(path)
        intensities = np.maximum(scan.voxels, 0) / scan.voxels.max()
        for index, name in enumerate(channel_names):
            voxels = 1000 * intensities ** (0.5 + 0.4 * list(SEQUENCE_TAGS).index(name))
            file_name = path.name.replace(".nii", f"_{index:04}.nii")
            write_volume(directory / "imagesTr" / file_name, voxels.astype(np.int16), scan.grid)
    shutil.rmtree(directory / "images")
    content = json.loads((directory / "dataset.json").read_text())
    content = {key: value for key, value in content.items() if key not in ("modality", "sequence")}
    (directory / "dataset.json").write_text(
        json.dumps(content | {"channel_names": dict(enumerate(channel_names))})
    )
    return directory
