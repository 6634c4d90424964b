import numpy as np
import pytest

from shared.core.errors import InvalidInputError
from shared.imaging.ingest.alignment import rasterise_contours
from shared.imaging.ingest.channels.selection import select_channel_candidates
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.model.grid import apply_affine
from shared.imaging.model.labels import Label
from tests.support.imaging.builders import (
    CORONAL,
    OBLIQUE,
    make_grid,
    make_rectangle,
    make_rtstruct,
    save_dataset,
)
from tests.support.imaging.studies import REFERENCE_GRID, StudyWriter, compute_ramp

CHANNELS = ("T1c", "T1", "T2")


def make_centred_grid(size, spacing, axes):
    return make_grid(size, spacing, -axes @ ((np.array(size) - 1) / 2 * spacing), axes)


CORONAL_GRID = make_centred_grid((30, 30, 12), (2.0, 2.0, 4.0), CORONAL)


def read_cases(directory, channel_names=CHANNELS, **options):
    """Return each case's scan and contours, and the discovery result."""
    with discover_cases(directory) as discovery:
        candidates = select_channel_candidates(discovery, channel_names, **options)
        return [(candidate.read_scan(), candidate.read_contours()) for candidate in candidates], discovery


def test_series_are_resampled_to_reference_by_position(tmp_path):
    study = StudyWriter(tmp_path)
    study.add_series("T2", CORONAL_GRID, 200)
    study.add_series("T1", make_centred_grid((44, 44, 16), (1.5, 1.5, 4.0), OBLIQUE), 100)
    reference = study.add_series("T1c")
    study.add_series("FLAIR")
    [(scan, _)], discovery = read_cases(tmp_path)
    assert scan.channel_names == CHANNELS and scan.series_uid == reference.first.SeriesInstanceUID
    for channel, offset in zip(scan.channels, (0, 100, 200), strict=True):
        assert np.abs(channel - compute_ramp(REFERENCE_GRID, offset)).max() <= 1
    assert len(discovery.notes) == 1 and "was not imported" in discovery.notes[0]


@pytest.mark.parametrize("keyword", ["PatientID", "StudyInstanceUID", "FrameOfReferenceUID"])
def test_series_of_another_patient_study_or_frame_is_not_combined(tmp_path, keyword):
    study = StudyWriter(tmp_path)
    study.add_series("T1c")
    study.add_series("T2", offset=5, **{keyword: "1.2.3"})
    cases, discovery = read_cases(tmp_path)
    assert cases and not any(scan.extra_channels for scan, _ in cases)
    assert any("Frame of Reference" in note for note in discovery.notes) == (keyword == "FrameOfReferenceUID")


def test_repeated_sequence_is_resolved_by_plane_or_by_series_uid(tmp_path):
    study = StudyWriter(tmp_path)
    study.add_series("T1c", CORONAL_GRID)
    uids = [study.add_series(name).first.SeriesInstanceUID for name in ("T1c", "T2")]
    assert read_cases(tmp_path)[0][0][0].series_uid == uids[0]
    assert read_cases(tmp_path, plane="coronal")[0][0][0].grid.plane == "coronal"
    study.add_series("T2", offset=9)
    with pytest.raises(InvalidInputError, match="several T2 series"):
        read_cases(tmp_path)
    [(scan, _)], _ = read_cases(tmp_path, series=uids)
    assert np.array_equal(scan.extra_channels, [compute_ramp(REFERENCE_GRID)])


def test_series_outside_reference_field_of_view_is_omitted(tmp_path):
    study = StudyWriter(tmp_path)
    study.add_series("T1c")
    study.add_series("T2", make_grid(origin=(0, 0, 500)))
    [(scan, _)], _ = read_cases(tmp_path)
    assert scan.channel_names == ("T1c",) and "T2 covers 0%" in scan.notes[0]


def test_unrecognised_name_matches_series_description(tmp_path):
    study = StudyWriter(tmp_path)
    study.add_series("T1", SeriesDescription="Dixon fat")
    study.add_series("T1", offset=50, SeriesDescription="Dixon water")
    [(scan, _)], _ = read_cases(tmp_path, ["water", "fat"])
    assert scan.description == "Dixon water" and scan.channel_names == ("water", "fat")


def test_contours_on_thicker_series_keep_position_thickness_and_field_of_view(tmp_path):
    study = StudyWriter(tmp_path)
    study.add_series("T1c")
    # Every third slice of the reference, from slice 1 to slice 7, with the columns shifted by 2 voxels.
    origin = apply_affine(REFERENCE_GRID.affine, (-2, 0, 1))
    thick_grid = make_grid((24, 16, 3), (2.0, 2.0, 9.0), origin)
    structure_set = make_rtstruct(
        study.add_series("T2", thick_grid), {"GTV": [make_rectangle(thick_grid, 1)]}
    )
    save_dataset(structure_set, tmp_path / "contours.dcm")
    [(scan, [contours])], _ = read_cases(tmp_path)
    rasterised = rasterise_contours(contours, scan, [Label("GTV", 1)])
    expected = np.zeros(REFERENCE_GRID.shape, np.uint8)
    expected[3:6, 2:6, 1:6] = 1
    assert scan.grid.matches(REFERENCE_GRID) and np.array_equal(rasterised.classes, expected)
    assert rasterised.reviewed[:, 0].tolist() == [True] * 9 + [False] * 3
