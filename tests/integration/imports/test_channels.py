"""Imports of studies and data directories whose cases have several sequences."""

import pytest

from shared.core.errors import ConflictError, InvalidInputError
from shared.imaging.ingest.discovery import discover_cases
from shared.release.manifest import Acquisition
from shared.service.cases.acquisitions import describe_mismatch, find_majority_acquisition
from shared.service.cases.learning_cases import load_model_input
from shared.service.cases.records import get_exclusion_reason
from shared.service.imports.importer import import_candidates
from shared.service.schemas.cases import ImportOptions
from shared.service.storage.tables import CaseRow
from tests.support.imaging.builders import make_rectangle, make_rtstruct, save_dataset
from tests.support.imaging.studies import REFERENCE_GRID, StudyWriter, compute_ramp, convert_to_channels
from tests.support.in_process_site import get_rows
from tests.support.running_site import edit_dataset, write_small_phantoms

OFFSETS = {"T1": 10, "T1c": 20, "T2": 30}


def write_study(directory, patient, sequences=tuple(OFFSETS), offset=0):
    """Write a study whose last series is contoured, and return its directory."""
    study = StudyWriter(directory / patient, patient)
    series = [study.add_series(name, offset=offset + OFFSETS[name]) for name in sequences]
    structure_set = make_rtstruct(series[-1], {"GTVp": [make_rectangle(REFERENCE_GRID, 4)]})
    return save_dataset(structure_set, study.directory / "contours.dcm").parent


def import_case(site, directory, **options):
    with discover_cases(directory) as discovery:
        [imported] = import_candidates(site, "admin", discovery, ImportOptions(**options)).cases
    return next(case for case in get_rows(site, CaseRow) if case.id == imported.id)


def test_source_declares_channels_once_and_later_imports_follow(create_site, tmp_path):
    site, directory = create_site("source"), write_study(tmp_path, "A")
    with pytest.raises(InvalidInputError, match="several series for one patient"):
        import_case(site, directory)
    case = import_case(site, directory, channels=["t1ce,T1", "T2"])
    assert case.channel_names == ("T1c", "T1", "T2")
    assert case.annotations[0].drawn == {"GTVp": [4]}
    assert import_case(site, directory).id == case.id
    series_uids = [path.name for path in directory.iterdir() if path.is_dir()]
    assert import_case(site, directory, series=series_uids, description="W").id == case.id
    assert import_case(site, write_study(tmp_path, "B", ["T1", "T2"], 1)).channel_names == ("T1", "T2")
    single = import_case(site, write_study(tmp_path, "C", ["T2"], 2))
    assert (single.channel_names, single.sequence) == ((), "T2")

    for row, expected, names, offset in (
        (case, Acquisition(plane="axial", sequence="T2"), ("T2",), 30),
        (case, Acquisition(plane="axial", channel_names=("T1", "FLAIR", "T2")), ("T1", "T2"), 10),
        (single, Acquisition(plane="axial", channel_names=("T1c", "T2")), ("T2",), 32),
    ):
        image, channel_names = load_model_input(site, row, expected)
        assert get_exclusion_reason(row, expected) is None and channel_names == names
        assert (image[0] == REFERENCE_GRID.to_stack(compute_ramp(REFERENCE_GRID, offset))).all()
    single.confirmed = True
    assert "at least one of T1c, T1" in get_exclusion_reason(
        single, Acquisition(plane="axial", channel_names=("T1c", "T1"))
    )


def test_reimport_with_other_channel_names_is_rejected(create_site, tmp_path):
    site = create_site("source")
    directory = convert_to_channels(write_small_phantoms(tmp_path / "data", "source", 1), ["T1", "T2"])
    assert import_case(site, directory).channel_names == ("T1", "T2")
    assert import_case(site, directory, channels=["T2"]).sequence == "T2"
    edit_dataset(directory, channel_names={"0": "T2", "1": "T1"})
    with pytest.raises(ConflictError, match="with the channels T1, T2"):
        import_case(site, directory)


@pytest.mark.parametrize(
    ("case_counts", "expected"),
    [
        ({("T1c", "T1", "T2"): 5, ("T1c", "T2"): 5, (): 3}, ("T1c", "T1", "T2")),
        ({("T1c", "T2", "FLAIR"): 1, ("T1c", "T2"): 9}, ("T1c", "T2")),
        ({("T1c", "T2"): 2, (): 9}, ()),
    ],
)
def test_majority_acquisition_has_channels_of_most_cases(case_counts, expected):
    rows = [(Acquisition(plane="axial", channel_names=names), count) for names, count in case_counts.items()]
    assert find_majority_acquisition(rows).channel_names == expected


def test_case_without_sequence_of_single_channel_model_is_mismatch():
    actual = Acquisition(plane="axial", channel_names=("T1c", "T2"))
    assert "the model's is FLAIR" in describe_mismatch(actual, Acquisition(plane="axial", sequence="FLAIR"))
