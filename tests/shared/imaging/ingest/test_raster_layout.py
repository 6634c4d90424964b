import json
import shutil

import numpy as np
import pytest
from PIL import Image

from shared.imaging.files.nifti import write_nifti
from shared.imaging.ingest.datasets import read_dataset
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.model.grid import Grid

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)


def write_files(directory, *names):
    for name in names:
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".nii"):
            path.write_bytes(write_nifti(PIXELS, Grid.from_affine((3, 12, 8), np.eye(4)), "", "", False))
        else:
            Image.fromarray(PIXELS[..., 0] > 127 if "mask" in name or "label" in name else PIXELS).save(path)
    return directory


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["images/a.JPG", "labels/a.png", "images/b.tiff"], {"a": (None, 1), "b": (None, 0)}),
        (["a.jpeg", "a_mask.png", "b.png"], {"a": (None, 1), "b": (None, 0)}),
        (
            ["images/v1/1.jpg", "images/v1/2.jpg", "images/v2/1.jpg", "masks/v1/2.png"],
            {"v1_1": ("v1", 0), "v1_2": ("v1", 1), "v2_1": ("v2", 0)},
        ),
        (["v1_frame01.jpg", "v1_frame02.jpg"], {"v1_frame01": ("v1", 0), "v1_frame02": ("v1", 0)}),
        (["images/a.nii", "images/a.png", "images/preview.jpg"], {"a": (None, 0)}),
        (["a.nii", "a.png"], {"a": (None, 0)}),
    ],
)
def test_cases_patients_and_masks_are_discovered(tmp_path, names, expected, is_zip):
    path = write_files(tmp_path / "data", *names)
    if is_zip:
        path = path.with_name(shutil.make_archive(path, "zip", tmp_path, "data").rpartition("/")[2])
    with discover_cases(path) as discovery:
        assert not discovery.problems
        assert all(candidate.read_scan().voxels.any() for candidate in discovery.candidates)
        assert expected == {
            candidate.name: (candidate.patient, len(candidate.read_contours()))
            for candidate in discovery.candidates
        }


def test_nnunet_colour_data_set_has_one_file_per_case_and_stated_patients(tmp_path):
    write_files(tmp_path, "imagesTr/v_frame1_0000.png", "labelsTr/v_frame1.png")
    content = {"channel_names": {"0": "R", "1": "G", "2": "B"}, "patients": {"v_frame1": "P7"}}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    (case,) = read_dataset(tmp_path).cases
    assert (case.name, case.patient, case.channel_names) == ("v_frame1", "P7", ()) and case.label
