"""Quality flags are stored with predictions, and shown in the API, the pages, DICOM and the metrics."""

import io

from pydicom import dcmread
from sqlalchemy import delete, update

from shared.service.storage.tables import CaseRow
from target_site.quality.flags import find_flags
from target_site.schemas import Predict
from target_site.tables import Prediction, PredictionFlag
from tests.support.box_lesions import import_box_case
from tests.support.imaging import builders
from tests.support.in_process_site import get_rows
from tests.support.stored_site import run_job

SKYRA = {
    "Manufacturer": "SIEMENS",
    "ManufacturerModelName": "Skyra",
    "MagneticFieldStrength": "3",
    "StationName": "MR01",
    "MRAcquisitionType": "2D",
    "ScanningSequence": "SE",
    "ReceiveCoilName": "HeadNeck_20",
}


def get_flags(site, case_id, volume_ml=5.0, stability=0.99, feature_distance=0.05):
    with site.db.read() as session:
        case = session.get(CaseRow, case_id)
        flags = find_flags(session, case, {"GTV": volume_ml}, [stability], feature_distance)
    return {flag.code: flag.message for flag in flags}


def predict_case(site, case_id):
    return run_job(site, Predict(cases=[case_id]))["predictions"][case_id]


def test_scanner_is_new_until_one_of_its_cases_has_contour(site, client):
    first_id = import_box_case(site, "1", true_width=6, **SKYRA)
    assert client.get(f"/v1/cases/{first_id}").json()["scanner"] == "SIEMENS Skyra 3 T MR01"
    assert get_flags(site, import_box_case(site, "2", **SKYRA)) == {}
    other_scanner = SKYRA | {"StationName": "MR02"}
    other_ids = [import_box_case(site, patient, **other_scanner) for patient in "34"]
    assert [list(get_flags(site, case_id)) for case_id in other_ids] == [["new-scanner"]] * 2
    import_box_case(site, "5", true_width=6, **other_scanner)
    assert get_flags(site, other_ids[0]) == {}


def test_site_without_contours_compares_with_earlier_cases(site):
    assert get_flags(site, import_box_case(site, "1", **SKYRA)) == {}
    other_coil_id = import_box_case(site, "2", **SKYRA | {"ReceiveCoilName": "Body"})
    assert "No earlier case has the protocol 2D SE Body" in get_flags(site, other_coil_id)["new-protocol"]
    thick_grid = builders.make_grid((32, 32, 8), (1.8, 1.8, 7.0))
    assert list(get_flags(site, import_box_case(site, "3", grid=thick_grid, **SKYRA))) == ["new-protocol"]
    assert get_flags(site, import_box_case(site, "4")) == {}


def test_volume_is_judged_against_reliable_predictions_of_other_cases(site):
    case_ids = [import_box_case(site, str(number)) for number in range(9)]
    assert get_flags(site, case_ids[0], volume_ml=142) == {}
    run_job(site, Predict())
    with site.db.write() as session:
        session.execute(update(PredictionFlag).values(code="new-scanner"))
    assert "142.0 ml, outside the 0.6 to 5.6 ml" in get_flags(site, case_ids[0], 142)["implausible-volume"]
    assert get_flags(site, case_ids[0], volume_ml=2) == {}
    with site.db.write() as session:
        session.execute(update(PredictionFlag).values(code="unstable"))
    assert get_flags(site, case_ids[0], volume_ml=142) == {}


def test_signals_beyond_their_thresholds_are_flagged(site):
    case_id = import_box_case(site, "1")
    assert list(get_flags(site, case_id, stability=0.4, feature_distance=0.9)) == [
        "unusual-image",
        "unstable",
    ]


def test_flags_appear_in_api_pages_rtstruct_and_metrics(site, client):
    import_box_case(site, "1", true_width=6, **SKYRA)
    case_id = import_box_case(site, "2", width=0, **SKYRA | {"StationName": "<b>MR02"})
    prediction_id = predict_case(site, case_id)
    (prediction,) = client.get("/v1/predictions?flagged=true").json()["items"]
    assert [(flag["code"], flag["label"]) for flag in prediction["flags"]] == [
        ("new-scanner", None),
        ("unusual-image", None),  # the thresholding model's statistics come from no training
        ("empty", "GTV"),
    ]
    assert client.get("/v1/predictions?flagged=false").json()["total"] == 0
    for path in "/predictions", "/predictions?flagged=true", f"/cases/{case_id}", f"/editor/{prediction_id}":
        page = client.get(path).text
        assert "The model found no GTV." in page
        assert "&lt;b&gt;MR02" in page
    rtstruct = dcmread(
        io.BytesIO(client.get(f"/v1/predictions/{prediction_id}/contour?format=rtstruct").content)
    )
    assert rtstruct.StructureSetDescription.startswith(
        "FLAGGED: new scanner; unusual image; empty (GTV). Model"
    )
    assert "FLAGGED" in rtstruct.SeriesDescription
    metrics = client.get("/metrics").text
    assert 'sfada_flagged_predictions{task="default"} 1.0' in metrics
    assert 'sfada_prediction_flags{flag="empty",task="default"} 1.0' in metrics
    assert 'sfada_prediction_flags{flag="unstable",task="default"} 0.0' in metrics
    assert client.delete(f"/v1/cases/{case_id}").is_success
    assert get_rows(site, PredictionFlag) == []


def test_prediction_of_earlier_version_gains_flags_and_keeps_its_file(site, client):
    case_id = import_box_case(site, "1", width=0)
    prediction_id = predict_case(site, case_id)
    with site.db.write() as session:
        session.execute(delete(PredictionFlag))
        session.execute(update(Prediction).values(is_quality_checked=False))
    assert client.get("/v1/predictions").json()["items"][0]["flags"] is None
    inode = site.get_contour_path(case_id, prediction_id).stat().st_ino
    assert predict_case(site, case_id) == prediction_id
    assert client.get("/v1/predictions").json()["items"][0]["flags"][-1]["code"] == "empty"
    assert site.get_contour_path(case_id, prediction_id).stat().st_ino == inode
