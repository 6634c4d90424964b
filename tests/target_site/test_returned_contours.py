"""Approved structure sets that come back become corrections, and their agreement is trended."""

import io
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pydicom
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.contours import Registration
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.planning.export import export_on_planning_ct
from shared.imaging.writers import write_contours
from shared.learning.data.lesions import label_components
from shared.learning.evaluation.metrics import compute_dice
from shared.service.cases import annotations
from shared.service.cases.records import load_case_scan
from shared.service.storage.tables import CaseRow
from target_site.app import create_app
from target_site.planning import trend
from target_site.planning.links import record_planning_link
from target_site.quality import commissioning_cases
from target_site.registry.pool import build_pool
from target_site.site import TargetSite
from target_site.tables import Agreement, ModelRow, PlanningLinkRow
from tests.support.imaging import builders
from tests.support.in_process_site import get_rows
from tests.support.predicted_case import (
    LABELS,
    approve_rtstruct,
    import_series,
    make_predicted_classes,
    store_prediction,
)

# FastAPI suppresses this warning only for models that are built eagerly, and sfada's use `defer_build`.
PREDICTED = make_predicted_classes()
MR, _, MR_TO_CT = builders.make_planning_pair()
CT = builders.make_series(builders.make_grid((70, 70, 30), (1.0, 1.0, 2.5), (-10, -75, 64)), Modality="CT")


@dataclass
class PredictedCase:
    site: TargetSite
    http: TestClient
    directory: Path
    id: str
    prediction_id: str
    model_id: str

    def export_on_mr(self, classes=PREDICTED):
        scan, metadata = load_case_scan(self.site, self.id), ExportMetadata(model_id=self.model_id)
        return write_contours(classes, scan, LABELS, "rtstruct", self.id, metadata=metadata, split_nodes=True)

    def export_on_ct(self, classes=PREDICTED):
        mr, ct = load_case_scan(self.site, self.id), read_scan(CT.write(self.directory / "ct"))
        registration = Registration({mr.frame_of_reference: MR_TO_CT, ct.frame_of_reference: np.eye(4)})
        export = export_on_planning_ct(classes, mr, ct, LABELS, self.id, [registration], split_nodes=True)
        with self.site.db.write() as session:
            record_planning_link(session, self.id, export.link)
        return export.rtstruct

    def upload(self, *datasets, path="/v1/cases", field="image", **form):
        directory = self.directory / f"upload-{len(list(self.directory.iterdir()))}"
        for index, dataset in enumerate(datasets):
            builders.save_dataset(dataset, directory / str(index))
        archive = builders.zip_directory(directory, directory.with_suffix(".zip"))
        return self.http.post(path, files={field: archive.read_bytes()}, data=form)

    def get_row(self):
        with self.site.db.read() as session:
            return session.get(CaseRow, self.id)

    def load_annotation(self):
        """Return the merged classes and the mask of unknown voxels."""
        row = self.get_row()
        arguments = self.site, row, row.annotations, LABELS
        return annotations.load_merged_labels(*arguments), annotations.load_unknown_mask(*arguments)

    def list_agreements(self):
        return self.http.get(f"/v1/cases/{self.id}/agreements").json()


@pytest.fixture
def case(create_site, tmp_path):
    target = create_site("target")
    case_id = import_series(target, MR, tmp_path / "mr")
    prediction = store_prediction(target, case_id, PREDICTED)
    headers = {"Authorization": f"Bearer {target.token}"}
    http = TestClient(create_app(target), headers=headers)
    return PredictedCase(target, http, tmp_path, case_id, prediction.id, prediction.model_id)


def edit_prediction():
    """Return the prediction without its smaller node, and with a new node."""
    edited = PREDICTED.copy()
    edited[7:10, 30:36, 29:35], edited[5:8, 29:35, 5:11] = 0, 2
    return edited


def remove_tags(dataset):
    del dataset.StructureSetDescription, dataset.SeriesDescription
    for roi in dataset.StructureSetROISequence:
        roi.ROIDescription = roi.ROIGenerationDescription = ""
    return dataset


def test_approved_edit_on_mr_is_recorded_once_against_named_model(case):
    store_prediction(case.site, case.id, np.zeros_like(PREDICTED))
    approved = approve_rtstruct(case.export_on_mr(edit_prediction()))
    for _ in range(2):
        (imported,) = case.upload(approved).json()["cases"]
        assert (imported["id"], imported["new"], imported["annotated"]) == (case.id, False, True)
    assert [row.origin for row in case.get_row().annotations] == ["correction"]
    assert np.array_equal(case.load_annotation()[0], edit_prediction())
    (agreement,) = case.list_agreements()
    assert agreement["prediction_id"] == case.prediction_id
    primary, nodes = agreement["scores"]["GTVp"], agreement["scores"]["GTVn"]
    assert (primary["dice"], primary["added_path_mm"]) == (1, 0)
    assert nodes["dice"] == pytest.approx(196 / 304)
    assert nodes["added_path_mm"] == pytest.approx(3 * 24)
    assert (nodes["lesion_count"], nodes["detected_lesion_count"], nodes["false_positive_count"]) == (2, 1, 1)


def test_unapproved_and_foreign_structure_sets_are_not_recorded(case):
    for content in case.export_on_mr(), case.export_on_ct(), case.export_on_mr(edit_prediction()):
        dataset = pydicom.dcmread(io.BytesIO(content))
        assert "is not APPROVED" in case.upload(dataset).text
        assert "is not APPROVED" in case.upload(remove_tags(dataset)).text
    assert case.upload(dataset, *MR.slices).json()["cases"][0]["annotated"] is False
    untagged = remove_tags(pydicom.dcmread(io.BytesIO(case.export_on_ct())))
    report = case.upload(
        untagged, builders.make_registration(CT, MR, MR_TO_CT), *MR.slices, contours="true"
    ).json()
    assert "is not APPROVED" in report["notes"][-1]
    approved = approve_rtstruct(content)
    assert case.upload(approved, contours="false").status_code == 422
    approved.ApprovalStatus = "REJECTED"
    assert "is REJECTED" in case.upload(approved).text
    approved.ApprovalStatus, approved.PatientID = "APPROVED", "P002"
    assert case.upload(approved).status_code == 422
    assert case.get_row().annotations == case.list_agreements() == []


def test_approved_edit_on_ct_is_transferred_and_ct_is_not_imported(case):
    case_count = len(get_rows(case.site, CaseRow))
    approved = remove_tags(approve_rtstruct(case.export_on_ct(edit_prediction())))
    report = case.upload(approved, *CT.slices).json()
    assert ([item["id"] for item in report["cases"]], report["refused"]) == ([case.id], [])
    assert len(get_rows(case.site, CaseRow)) == case_count
    classes, unknown = case.load_annotation()
    assert all(compute_dice(classes == value, edit_prediction() == value) > 0.85 for value in (1, 2))
    assert label_components(classes == 2)[1] == 2 and not unknown.any()
    (agreement,) = case.list_agreements()
    assert agreement["ct_series_uid"] == CT.first.SeriesInstanceUID
    assert (agreement["scores"]["GTVp"]["dice"], agreement["scores"]["GTVp"]["added_path_mm"]) == (1, 0)


def test_approval_without_edits_on_ct_stores_prediction_exactly(case):
    approved = approve_rtstruct(case.export_on_ct())
    response = case.upload(approved, path=f"/v1/cases/{case.id}/annotations", field="contour")
    assert response.json()["origin"] == "correction"
    assert np.array_equal(case.load_annotation()[0], PREDICTED)
    assert case.http.delete(f"/v1/cases/{case.id}").status_code == 200
    assert get_rows(case.site, Agreement) == get_rows(case.site, PlanningLinkRow) == []


def test_contradicting_registration_is_rejected(case):
    shifted = MR_TO_CT.copy()
    shifted[0, 3] += 4
    approved = approve_rtstruct(case.export_on_ct())
    assert "differs by 4.0 mm" in case.upload(approved, builders.make_registration(CT, MR, shifted)).text
    assert case.upload(approved, builders.make_registration(CT, MR, MR_TO_CT)).status_code == 201


def test_untagged_structure_set_on_ct_of_two_cases_is_rejected(case):
    other_series = builders.make_series(MR.grid, MR.voxels[::-1])
    other = replace(case, id=import_series(case.site, other_series, case.directory / "other"))
    store_prediction(case.site, other.id, PREDICTED)
    other.export_on_ct()
    approved = approve_rtstruct(case.export_on_ct())
    assert [item["id"] for item in case.upload(approved).json()["cases"]] == [case.id]
    assert "could belong to" in case.upload(remove_tags(approved)).text
    assert other.get_row().annotations == []


@pytest.mark.parametrize("has_tags", [True, False])
def test_renamed_structures_are_matched_by_position(case, has_tags):
    approved = approve_rtstruct(case.export_on_mr())
    for roi, name in zip(approved.StructureSetROISequence, ["GTV_7000", "LN II L", "Boost"], strict=True):
        roi.ROIName = name
    if not has_tags:
        remove_tags(approved).StructureSetROISequence[1].ROIName = "Node level II"
    assert case.upload(approved).status_code == 201
    classes, unknown = case.load_annotation()
    # Without its tag, "Boost" could be an organ that the model mistook for a node.
    is_boost = np.zeros(PREDICTED.shape, bool)
    is_boost[7:10, 30:36, 29:35] = not has_tags
    assert np.array_equal(classes, PREDICTED * ~is_boost)
    assert np.array_equal(unknown, is_boost)


def test_older_approval_does_not_replace_newer_one(case):
    older = approve_rtstruct(case.export_on_mr(), "20250101")
    assert case.upload(approve_rtstruct(case.export_on_mr(edit_prediction()), "20250102")).status_code == 201
    assert "approved later" in case.upload(older).text
    assert np.array_equal(case.load_annotation()[0], edit_prediction())


def test_reimported_mr_with_contours_adds_only_approved_version(case):
    approved = approve_rtstruct(case.export_on_mr(edit_prediction()))
    (imported,) = case.upload(approved, *MR.slices, contours="true").json()["cases"]
    assert imported["annotated"]
    assert [row.origin for row in case.get_row().annotations] == ["correction"]


def test_correction_trains_unless_patient_is_in_commissioning_set(case):
    other_series = builders.make_series(MR.grid, MR.voxels[::-1], PatientID="P002")
    other_id = import_series(case.site, other_series, case.directory / "other")

    def get_pool_ids():
        with case.site.db.read() as session:
            return {row.id for row in build_pool(session, session.get(ModelRow, case.model_id).release).cases}

    assert case.upload(approve_rtstruct(case.export_on_mr(), "20250101")).status_code == 201
    assert get_pool_ids() == {case.id, other_id}
    commissioning_cases.add_patients(case.site, "admin", [case.id])
    assert case.upload(approve_rtstruct(case.export_on_mr(edit_prediction()), "20250102")).status_code == 201
    assert get_pool_ids() == {other_id}


def test_export_routes_split_nodes(case):
    case.upload(approve_rtstruct(case.export_on_mr()))
    for path in f"predictions/{case.prediction_id}", f"annotations/{case.get_row().annotations[0].id}":
        content = case.http.get(f"/v1/{path}/contour?format=rtstruct&split_nodes=true").content
        rois = pydicom.dcmread(io.BytesIO(content)).StructureSetROISequence
        assert [roi.ROIName for roi in rois] == ["GTVp", "GTVn1", "GTVn2"]


def read_metric(case, name):
    families = text_string_to_metric_families(case.http.get("/metrics").text)
    samples = next(family.samples for family in families if family.name == name)
    return {(sample.labels["scanner"], sample.labels["label"]): sample.value for sample in samples}


def test_trend_has_latest_approval_by_month_and_scanner(case, monkeypatch):
    assert case.http.get("/v1/trend").json() == []
    case.upload(approve_rtstruct(case.export_on_mr(), "20250101"))
    case.upload(approve_rtstruct(case.export_on_mr(edit_prediction()), "20250102"))
    earlier = datetime.now(UTC) - timedelta(days=70)
    with case.site.db.write() as session:
        session.execute(update(CaseRow).filter_by(id=case.id).values(scanner="<b>Aera</b>"))
        session.execute(update(Agreement).values(predicted=earlier))
    nodes, primary = case.http.get("/v1/trend").json()
    assert (nodes["month"], nodes["scanner"], nodes["label"]) == (f"{earlier:%Y-%m}", "<b>Aera</b>", "GTVn")
    assert (nodes["case_count"], nodes["dice"], primary["dice"]) == (1, pytest.approx(196 / 304), 1)
    assert case.http.get("/v1/trend?months=2").json() == []
    page = case.http.get("/trend").text
    assert "&lt;b&gt;Aera" in page and "0.645" in page and "1 of 2" in page
    assert read_metric(case, "sfada_agreement_dice")["<b>Aera</b>", "GTVp"] == 1
    monkeypatch.setattr(trend, "MAX_METRIC_SCANNER_COUNT", 0)
    assert read_metric(case, "sfada_agreement_cases") == {("other", "GTVp"): 1, ("other", "GTVn"): 1}

    case.http.patch(f"/v1/annotations/{case.get_row().annotations[1].id}", json={"in_use": False})
    assert [point["dice"] for point in case.http.get("/v1/trend").json()] == [1, 1]
