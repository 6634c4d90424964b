"""From a received series to its delivery, over real DICOM associations."""

import copy

import numpy as np
import pytest
from pydicom import uid
from sqlalchemy import update

from shared.core.errors import ConflictError
from shared.service.storage.tables import Job
from target_site.registry.pool import build_pool
from target_site.routing.scheduler import schedule_runs
from target_site.routing.senders import send_due_deliveries
from target_site.schemas import SendContour
from target_site.tables import ModelRow, Release
from tests.support.dicom_routing import (
    compute_contour_centroid,
    get_referenced_series_uid,
    install_threshold_model,
    make_small_ct,
    make_small_mr,
)
from tests.support.imaging import builders
from tests.support.in_process_site import get_rows
from tests.support.predicted_case import import_series

LESION_CENTRE = np.array([-0.1, -0.1, 0])


def update_rows(routing, table, **values):
    with routing.site.db.write() as session:
        session.execute(update(table).values(**values))


def list_pool_cases(routing):
    with routing.site.db.read() as session:
        return build_pool(session, get_rows(routing.site, Release)[0]).cases


def test_series_is_delivered_once_despite_resending_reprocessing_and_model_change(routing):
    mr = make_small_mr()
    (rtstruct,) = routing.route([*mr.slices, *make_small_mr(1, SeriesDescription="T2 <b>").slices])
    assert get_referenced_series_uid(rtstruct) == mr.first.SeriesInstanceUID
    assert compute_contour_centroid(rtstruct) == pytest.approx(LESION_CENTRE, abs=0.2)
    page = routing.get_page("/routing")
    assert "RTSTRUCT to planning" in page and "T2 &lt;b&gt;" in page and "No rule" in page

    assert len(routing.route(mr.slices)) == len(get_rows(routing.site, Job)) == 1
    install_threshold_model(routing.site)
    for series in routing.admin.list_received_series():
        routing.admin.process_series(series.id)
    assert len(routing.route()) == 1
    for series in routing.admin.list_received_series():
        routing.admin.delete_series(series.id)
    assert len(routing.route(mr.slices)) == 1
    assert "already routed" in routing.get_run().detail
    assert "Rule head" in routing.get_page("/deliveries")


def test_routed_case_joins_pool_only_if_rule_allows_it(routing):
    routing.route(make_small_mr().slices)
    with pytest.raises(ConflictError, match="add_to_pool"):
        list_pool_cases(routing)
    routing.set_rule(add_to_pool=True)
    routing.route(make_small_mr(1, PatientID="P2").slices)
    assert [case.patient for case in list_pool_cases(routing)] == ["P2"]


def test_series_with_gap_is_not_sent_until_missing_slice_arrives(routing):
    slices = make_small_mr().slices
    assert routing.route(slices[:4] + slices[5:]) == []
    assert routing.get_run().state == "failed"
    assert "A slice is missing" in routing.get_page("/routing?unfinished=true")
    assert len(routing.route(slices[4:5])) == 1


def test_series_below_declared_count_is_held(routing):
    slices = make_small_mr(ImagesInAcquisition=8).slices
    assert routing.route(slices[:6]) == []
    assert "Only 6 of 8" in next(routing.admin.list_received_series(unfinished=True)).detail
    assert len(routing.route(slices[6:])) == 1


def test_late_slices_supersede_pending_delivery_and_queued_job(routing):
    slices = make_small_mr().slices
    routing.destination.status = 0xA700
    routing.route(slices[:4])
    routing.push(slices[4:6])
    schedule_runs(routing.site)
    routing.destination.status = 0
    (rtstruct,) = routing.route(slices[6:])
    assert compute_contour_centroid(rtstruct) == pytest.approx(LESION_CENTRE, abs=0.2)
    assert [delivery.state for delivery in routing.admin.list_deliveries()] == ["sent", "cancelled"]


def test_truncated_final_slice_is_not_routed(routing):
    slices = make_small_mr().slices
    slices[-1].PixelData = slices[-1].PixelData[:100]
    assert routing.route(slices) == []
    assert routing.get_run().state == "failed"


def test_failed_delivery_is_retried_with_same_object(routing):
    routing.destination.status = 0xA700
    assert routing.route(make_small_mr().slices) == []
    (delivery,) = routing.admin.list_deliveries("pending")
    assert "sfada_deliveries_pending 1.0" in routing.get_page("/metrics")
    assert "A700H" in delivery.error and delivery.next_attempt > delivery.created
    with pytest.raises(ConflictError, match="rule head"):
        routing.admin.delete_destination("planning")
    routing.destination.status = 0
    routing.admin.retry_delivery(delivery.id)
    assert [dataset.SOPInstanceUID for dataset in routing.route()] == [delivery.instance_uid]


def test_withdrawal_stops_pending_and_new_deliveries_despite_override(routing):
    routing.push(make_small_mr().slices)
    routing.run_jobs()
    update_rows(routing, Release, withdrawn=True)
    update_rows(routing, ModelRow, withdrawal_overridden=True)
    assert routing.route(make_small_mr(1, PatientID="P2").slices) == []
    (delivery,) = routing.admin.list_deliveries()
    assert delivery.state == "cancelled" and "withdrawn" in delivery.error
    assert "withdrawn" in next(routing.admin.list_received_series()).runs[0].detail
    with pytest.raises(ConflictError, match="withdrawn"):
        routing.admin.retry_delivery(delivery.id)
    with pytest.raises(ConflictError, match="withdrawn"):
        routing.admin.start_job(SendContour(contour=delivery.contour_id, destinations=["planning"]))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_mr_ct_and_registration_arrive_in_any_order(routing, order):
    routing.set_rule(planning_ct=True, require_registration=True)
    mr, ct, mr_to_ct = make_small_mr(), make_small_ct(), np.eye(4)
    mr_to_ct[:3, 3] = shift = (10, -6, 4)
    transfers = mr.slices, ct.slices, [builders.make_registration(ct, mr, mr_to_ct)]
    assert [len(routing.route(transfers[index])) for index in order] == [0, 0, 1]
    (rtstruct,) = routing.destination.datasets
    assert get_referenced_series_uid(rtstruct) == ct.first.SeriesInstanceUID
    assert compute_contour_centroid(rtstruct) == pytest.approx(LESION_CENTRE + shift, abs=0.5)


def test_other_patients_old_and_unregistrable_cts_get_no_contour(routing):
    routing.set_rule(planning_ct=True)
    mr = make_small_mr()
    frame = mr.first.FrameOfReferenceUID
    other_ct = make_small_ct(PatientID="P2", FrameOfReferenceUID=frame)
    old_ct = make_small_ct(StudyDate="20220305", FrameOfReferenceUID=frame)
    assert routing.route([*mr.slices, *other_ct.slices, *old_ct.slices]) == []
    assert routing.get_run().state == "waiting"
    assert routing.route(make_small_ct().slices) == []
    assert routing.get_run().state == "failed" and "registration" in routing.get_run().detail


def test_ambiguous_ct_is_chosen_on_request(routing):
    routing.set_rule(planning_ct=True)
    mr = make_small_mr()
    cts = [make_small_ct(FrameOfReferenceUID=mr.first.FrameOfReferenceUID) for _ in range(2)]
    assert routing.route([*mr.slices, *cts[0].slices, *cts[1].slices]) == []
    assert "Several CT series" in routing.get_run().detail
    ct, prediction = next(routing.admin.list_received_series()), next(routing.admin.list_predictions())
    assert ct.id in routing.get_page(f"/cases/{prediction.case_id}/send")
    routing.admin.start_job(SendContour(contour=prediction.id, destinations=["planning"], ct=ct.id))
    assert [get_referenced_series_uid(dataset) for dataset in routing.route()] == [ct.series_uid]


def test_rule_waits_for_every_sequence(routing):
    install_threshold_model(routing.site, ("T1", "T2"))
    routing.set_rule(descriptions=["t1*", "t2*"])
    t1 = make_small_mr()
    study = {keyword: t1.first.get(keyword) for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
    assert routing.route(t1.slices) == []
    assert "t2*" in routing.get_run().detail
    (rtstruct,) = routing.route(make_small_mr(1, SeriesDescription="T2 tra", **study).slices)
    assert get_referenced_series_uid(rtstruct) == t1.first.SeriesInstanceUID
    assert len(list(routing.admin.list_cases())) == 1


def test_returned_structure_set_is_recorded_only_if_approved_and_can_be_sent(routing):
    (rtstruct,) = routing.route(make_small_mr().slices)
    case_id = routing.get_run().case_id
    routing.route([copy.deepcopy(rtstruct)])
    assert routing.admin.list_annotations(case_id) == []

    approved = copy.deepcopy(rtstruct)
    approved.SOPInstanceUID = approved.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    approved.SeriesInstanceUID, approved.ApprovalStatus = uid.generate_uid(), "APPROVED"
    for contour in approved.ROIContourSequence[0].ContourSequence:
        points = np.reshape(contour.ContourData, (-1, 3)) + np.array([3.6, 0, 0])
        contour.ContourData = builders.format_decimals(points)
    routing.route([approved])
    (run,) = next(routing.admin.list_received_series()).runs
    assert run.state == "done", run.detail
    (annotation,) = routing.admin.list_annotations(case_id)
    assert [case.id for case in list_pool_cases(routing)] == [case_id]

    routing.admin.start_job(SendContour(contour=annotation.id, destinations=["planning"]))
    routing.run_jobs()
    send_due_deliveries(routing.site, "planning")
    expected_centre = LESION_CENTRE + np.array([3.6, 0, 0])
    assert compute_contour_centroid(routing.destination.datasets[1]) == pytest.approx(
        expected_centre, abs=0.2
    )


def test_run_fails_if_its_pending_delivery_can_no_longer_be_sent(routing):
    routing.push(make_small_mr().slices)
    routing.run_jobs()
    update_rows(routing, Release, withdrawn=True)
    assert routing.route() == []
    (series,) = routing.admin.list_received_series(unfinished=True)
    assert "withdrawn" in routing.get_run().detail
    assert "sfada_routing_runs_failed 1.0" in routing.get_page("/metrics")
    install_threshold_model(routing.site)
    routing.admin.process_series(series.id)
    assert len(routing.route()) == 1


def test_rule_uses_channels_of_active_model_instead_of_latest_release(routing):
    active_id = install_threshold_model(routing.site, ("T1", "T2"))
    install_threshold_model(routing.site)
    routing.admin.roll_back_model()
    assert [model.id for model in routing.admin.list_models() if model.active] == [active_id]
    routing.set_rule(descriptions=["t1*", "t2*"])
    t1 = make_small_mr()
    study = {keyword: t1.first.get(keyword) for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
    assert len(routing.route(t1.slices + make_small_mr(1, SeriesDescription="T2 tra", **study).slices)) == 1


def test_deleting_superseded_case_keeps_series_that_waits_for_ct(routing):
    routing.set_rule(planning_ct=True)
    mr = make_small_mr()
    routing.route(mr.slices[:6])
    superseded_id = routing.get_run().case_id
    routing.route(mr.slices[6:])
    routing.admin.delete_case(superseded_id)
    assert len(routing.route(make_small_ct(FrameOfReferenceUID=mr.first.FrameOfReferenceUID).slices)) == 1


def test_routed_case_joins_pool_when_it_is_imported(routing, tmp_path):
    mr = make_small_mr()
    routing.route(mr.slices)
    case_id = import_series(routing.site, mr, tmp_path / "series")
    assert [case.id for case in list_pool_cases(routing)] == [case_id] == [routing.get_run().case_id]


@pytest.mark.parametrize(("correction_mm", "annotation_count"), [(0, 1), (4, 0)])
def test_returned_structure_set_is_checked_against_received_registration(
    routing, correction_mm, annotation_count
):
    routing.set_rule(planning_ct=True)
    mr, ct, mr_to_ct = make_small_mr(), make_small_ct(), np.eye(4)
    (rtstruct,) = routing.route([*mr.slices, *ct.slices, builders.make_registration(ct, mr, mr_to_ct)])
    approved = copy.deepcopy(rtstruct)
    approved.ApprovalStatus, mr_to_ct[0, 3] = "APPROVED", correction_mm
    routing.route([builders.make_registration(ct, mr, mr_to_ct), approved])
    assert len(routing.admin.list_annotations(routing.get_run().case_id)) == annotation_count
    assert ("differs by 4.0 mm" in routing.get_page("/routing")) == bool(correction_mm)
