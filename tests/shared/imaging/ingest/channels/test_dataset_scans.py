import json

import nibabel
import numpy as np
import pytest

from sfada.evaluation.inspection import inspect_path
from shared.core.errors import InvalidInputError
from shared.imaging.ingest.channels.dataset_scans import (
    read_case_scan,
    select_source_channels,
    select_target_channels,
)
from shared.imaging.ingest.datasets import Dataset, read_dataset
from shared.imaging.model.grid import RAS_TO_LPS
from shared.imaging.model.scan import HEADER_FILE, load_scan, save_scan
from tests.support.imaging.builders import make_grid, make_lesion_mask, make_scan, write_volume

GRID = make_grid()
CHANNELS = [make_scan(GRID, seed).voxels for seed in range(3)]
NAMES = {"2": "t2w", "0": "T1", "1": "t1gd"}


def write_dataset(directory, image_names, label_names=("a",), **dataset_json):
    """Write each image as the channel of its suffix, or else as a 4D file of every channel."""
    (directory / "imagesTr").mkdir()
    for name in image_names:
        path = directory / "imagesTr" / f"{name}.nii.gz"
        if name.startswith("4d"):
            nibabel.save(nibabel.Nifti1Image(np.stack(CHANNELS).T, RAS_TO_LPS @ GRID.affine), path)
        else:
            write_volume(path, CHANNELS[int(name[-4:])], GRID)
    for name in label_names:
        write_volume(directory / "labelsTr" / f"{name}.nii.gz", make_lesion_mask(GRID), GRID)
    (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return read_dataset(directory)


def test_nnunet_files_and_decathlon_volume_give_same_scan(tmp_path):
    (tmp_path / "nnunet").mkdir()
    (tmp_path / "decathlon").mkdir()
    datasets = [
        write_dataset(tmp_path / "nnunet", ["a_0000", "a_0001", "a_0002"], channel_names=NAMES),
        write_dataset(tmp_path / "decathlon", ["4d_0000", "4d_0001"], ["4d_0000", "4d_0001"], modality=NAMES),
    ]
    scans = [read_case_scan(dataset.cases[0]) for dataset in datasets]
    assert [(len(dataset.cases), dataset.problems) for dataset in datasets] == [(1, []), (2, [])]
    for scan in scans:
        assert scan.channel_names == ("T1", "T1c", "T2") and np.array_equal(scan.channels, CHANNELS)
    assert scans[0].compute_digest() == scans[1].compute_digest()
    subset = read_case_scan(datasets[1].cases[0], channel_names=["T2", "FLAIR", "T1"])
    assert subset.channel_names == ("T2", "T1") and np.array_equal(subset.channels, CHANNELS[::-2])
    assert inspect_path(tmp_path / "nnunet").channel_names == ("T1", "T1c", "T2")


def test_missing_channel_file_does_not_shift_later_channels(tmp_path):
    dataset = write_dataset(tmp_path, ["a_0000", "a_0002"], channel_names=NAMES)
    scan = read_case_scan(dataset.cases[0])
    assert scan.channel_names == ("T1", "T2") and np.array_equal(scan.extra_channels[0], CHANNELS[2])
    assert dataset.notes == ["a has no file for T1c."]


def test_volume_without_channel_names_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match=r"3 volumes or channels.*channel_names"):
        read_case_scan(write_dataset(tmp_path, ["4d"], ["4d"]).cases[0])


def test_volume_with_wrong_channel_count_is_rejected(tmp_path):
    dataset = write_dataset(tmp_path, ["4d"], ["4d"], modality={"0": "T1", "1": "T2"})
    with pytest.raises(InvalidInputError, match="names 2 channels, but the image file holds 3"):
        read_case_scan(dataset.cases[0])


def test_stored_scan_keeps_channels_and_older_header_loads(tmp_path):
    dataset = write_dataset(tmp_path, ["a_0000", "a_0001", "a_0002"], channel_names=NAMES)
    scan, single = read_case_scan(dataset.cases[0]), make_scan(GRID, 0)
    save_scan(scan, tmp_path / "several")
    loaded = load_scan(tmp_path / "several")
    assert (loaded.channel_names, loaded.compute_digest()) == (scan.channel_names, scan.compute_digest())
    assert np.array_equal(loaded.get_channel_stack([2])[0], GRID.to_stack(CHANNELS[2]))
    save_scan(single, tmp_path / "single")
    header = json.loads((tmp_path / "single" / HEADER_FILE).read_text())
    del header["channel_names"]
    (tmp_path / "single" / HEADER_FILE).write_text(json.dumps(header))
    assert load_scan(tmp_path / "single").compute_digest() == single.compute_digest() != scan.compute_digest()


def test_source_and_target_channels_are_restricted_by_name():
    dataset = Dataset(channel_names=("T1", "T1c", "T2"))
    assert select_source_channels(dataset, ["T2", "T1"]) == ("T2", "T1")
    assert select_target_channels(dataset, ["T2"]) == ("T2",)
    assert select_target_channels(dataset, dataset.channel_names, ["T2", "T1"]) == ("T1", "T2")
    assert select_target_channels(Dataset(sequence="t1ce"), dataset.channel_names) == ("T1c",)
    with pytest.raises(InvalidInputError, match="no channel FLAIR"):
        select_source_channels(dataset, ["FLAIR"])
    with pytest.raises(InvalidInputError, match="--target-channels"):
        select_target_channels(dataset, [])
