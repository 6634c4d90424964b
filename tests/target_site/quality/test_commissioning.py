"""Commissioning patients never train, decide activation, and are scored by the evaluate job."""

import csv
import io

import pytest
import safetensors.numpy

from shared.core.errors import ConflictError, InvalidInputError
from shared.core.identifiers import generate_id
from shared.service.cases.records import delete_case
from shared.service.integrity import store_file
from shared.service.maintenance.verification import verify_site
from shared.service.storage.tables import FIRST_TASK_ID, CaseRow
from target_site.jobs import compare
from target_site.quality import commissioning_cases
from target_site.registry import models, pool
from target_site.schemas import Adapt, AdaptLabelFree, Compare, Evaluate, Select
from target_site.tables import Comparison, EvaluatedCase, HoldoutCase, ModelRow, QueueItem
from target_site.tasks.administration import create_task
from tests.support.box_lesions import import_box_case, import_directory, write_box_case
from tests.support.in_process_site import get_rows
from tests.support.stored_site import corrupt_file, run_job


def add_model(site, trained_case_ids=(), head_bias=-70):
    """Store a copy of the thresholding model as an adapted one. A very low `head_bias` contours nothing."""
    with site.db.write() as session:
        source = session.get(ModelRow, site.model_id)
        weights = safetensors.numpy.load_file(site.get_weights_path(source))
        weights["head.bias"][1] = head_bias
        model = ModelRow(id=generate_id("model"), release_id=source.release_id, kind="adapted")
        model.annotation_versions = {case_id: [] for case_id in trained_case_ids}
        store_file(site, session, site.get_weights_path(model), safetensors.numpy.save(weights))
        session.add(model)
    return model.id


def import_commissioning_set(site, true_widths=(6, 12, 3)):
    """Import one patient per true width. The model draws 6 columns, so Dice is 1, 2/3 and 2/3 by default."""
    return [
        import_box_case(site, f"=C{index}", true_width=width, commissioning=True)
        for index, width in enumerate(true_widths)
    ]


def get_pool_ids(site):
    with site.db.read() as session:
        return {
            case.id for case in pool.build_pool(session, session.get(ModelRow, site.model_id).release).cases
        }


def test_every_case_of_commissioning_patient_stays_out_of_pool(site):
    training_id, earlier_id = import_box_case(site, "T"), import_box_case(site, "C")
    reserved_id = import_box_case(site, "C", true_width=6, commissioning=True)
    later_id = import_box_case(site, "C", true_width=6)
    assert get_pool_ids(site) == {training_id}
    for case_id in reserved_id, earlier_id:
        delete_case(site, "admin", case_id)
    assert get_pool_ids(site) == {training_id}
    commissioning_cases.remove_patients(site, "admin", [later_id])
    assert get_pool_ids(site) == {training_id, later_id}


def test_commissioning_import_reads_contours_by_default(site, tmp_path):
    directory = write_box_case(tmp_path / "series", "C", true_width=6)
    import_directory(site, directory, commissioning=True, contours=None)
    assert len(get_rows(site, CaseRow)[0].annotations) == 1


def test_commissioning_import_needs_target(create_site, tmp_path):
    directory = write_box_case(tmp_path / "series", "C", true_width=6)
    with pytest.raises(InvalidInputError, match="Only a target site"):
        import_directory(create_site("source"), directory, commissioning=True)


def test_jobs_train_and_select_without_commissioning_patients(site):
    import_commissioning_set(site)
    training_ids = {import_box_case(site, "T1", true_width=6), unlabelled_id := import_box_case(site, "T2")}
    run_job(site, Select(share=1))
    assert {item.case_id for item in get_rows(site, QueueItem)} == {unlabelled_id}
    for request in AdaptLabelFree(method="batch-norm"), Adapt(steps=1):
        result = run_job(site, request)
        assert models.get_model(site, result["id"]).annotation_versions.keys() == training_ids
        (comparison,) = result["comparisons"]
        assert comparison["commissioning"]
        assert [patient["patient"] for patient in comparison["patients"]] == ["=C0", "=C1", "=C2"]
    assert get_rows(site, HoldoutCase) == []


def test_model_is_refused_if_its_patient_joined_set_during_training(site):
    import_box_case(site, "T")
    training_rows = get_rows(site, CaseRow)
    commissioning_cases.add_patients(site, "admin", [training_rows[0].id])
    with site.db.read() as session, pytest.raises(ConflictError, match="joined the commissioning set"):
        pool.require_disjoint_holdout(session, FIRST_TASK_ID, training_rows)


def test_activation_needs_comparison_on_current_commissioning_set(site):
    holdout_ids = [import_box_case(site, f"H{index}", true_width=6) for index in range(3)]
    with site.db.write() as session:
        session.add_all(HoldoutCase(case_id=case_id) for case_id in holdout_ids)
    model_id = add_model(site)
    assert run_job(site, Compare(model=model_id))["verdict"] == "passed"
    import_commissioning_set(site)
    with pytest.raises(ConflictError, match="current commissioning set"):
        models.activate_model(site, "admin", model_id, override=False)
    assert run_job(site, Compare(model=model_id))["verdict"] == "passed"
    import_box_case(site, "C3", true_width=6, commissioning=True)
    assert models.get_model(site, model_id).verdict == "unchecked"
    result = run_job(site, Compare(model=add_model(site, head_bias=-1000)))
    assert result["verdict"] == "worse"
    assert result["objection"].startswith("On the commissioning patients")
    assert sorted(len(row.by_case) for row in get_rows(site, Comparison)) == [3, 3, 4]


def test_patient_who_trained_model_is_excluded_even_after_reimport(site, client, tmp_path):
    directory = write_box_case(tmp_path / "series", "T", true_width=6)
    trained_id = import_directory(site, directory)
    model_id = add_model(site, [trained_id])
    delete_case(site, "admin", trained_id)
    case_id = import_directory(site, directory)
    (case,) = client.post("/v1/commissioning/cases", json={"cases": [case_id]}).json()["cases"]
    assert case["trained_model_ids"] == [model_id]
    response = client.post("/v1/jobs", json={"kind": "evaluate", "models": [model_id]})
    assert (response.status_code, f"trained {model_id}" in response.text) == (409, True)
    import_commissioning_set(site)
    for request in Evaluate(models=[site.model_id, model_id]), Compare(model=model_id):
        assert run_job(site, request)["left_out"] == [
            {"name": case["name"], "cause": f"The patient trained {model_id}."}
        ]
    assert run_job(site, Evaluate())["left_out"] == []


def test_evaluation_reports_metrics_differences_overlays_and_provenance(site, client):
    import_commissioning_set(site)
    import_box_case(site, "<i>uncontoured", commissioning=True)
    empty_id = add_model(site, head_bias=-1000)
    evaluation_id = run_job(site, Evaluate(models=[site.model_id, empty_id]))["evaluation_id"]
    evaluation = client.get(f"/v1/evaluations/{evaluation_id}").json()
    source, empty = evaluation["results"]
    assert source["metrics"]["dice"] == pytest.approx(
        {"mean": 7 / 9, "low": 2 / 3, "high": 1, "patient_count": 3}
    )
    assert source["metrics"]["predicted_ml"]["mean"] == pytest.approx(4 * 6 * 6 * 1.8 * 1.8 * 4 / 1000)
    assert (source["detected_lesion_count"], source["lesion_count"], source["differences"]) == (3, 3, {})
    assert empty["differences"]["dice"]["mean"] == pytest.approx(-7 / 9)
    assert (empty["missed_case_count"], "hd95_mm" in empty["metrics"]) == (3, False)

    report = client.get(f"/v1/evaluations/{evaluation_id}/report").text
    for page in report, client.get(f"/commissioning/{evaluation_id}").text:
        assert page.count("data:image/png;base64,iVBOR") == 2 + 3  # a perfect case has no overlay
        assert "<strong>-0.778</strong>" in page
        assert evaluation["models"][1]["weights_sha256"][:32] in page
        assert "It has no contour." in page
        assert "<i>" not in page
    assert "/static/" not in report
    scores = client.get(f"/v1/evaluations/{evaluation_id}/scores").content.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(scores)))
    assert [(row["patient"], row["dice"], row["assd_mm"]) for row in rows[:2]] == [
        ("'=C0", "1.0", "0.0"),
        ("'=C0", "0.0", ""),
    ]
    assert evaluation_id in client.get("/commissioning").text
    assert client.delete(f"/v1/models/{empty_id}").is_success
    assert client.get(f"/v1/evaluations/{evaluation_id}").json() == evaluation


def test_evaluation_follows_deletion_and_file_damage(site, client):
    case_ids = import_commissioning_set(site)
    evaluation_id = run_job(site, Evaluate())["evaluation_id"]
    assert verify_site(site) == {}
    delete_case(site, "admin", case_ids[1])
    evaluation = client.get(f"/v1/evaluations/{evaluation_id}").json()
    assert (evaluation["case_count"], evaluation["deleted_case_count"]) == (2, 1)
    assert evaluation["results"][0]["metrics"]["dice"]["mean"] == pytest.approx(5 / 6)
    (overlay_path,) = site.data.rglob(f"{evaluation_id}*")
    corrupt_file(overlay_path)
    assert len(verify_site(site)) == 1
    report = client.get(f"/v1/evaluations/{evaluation_id}/report").text
    assert ("=C1" in report, "overlay is damaged" in report) == (False, True)
    assert client.delete(f"/v1/evaluations/{evaluation_id}").is_success
    assert (overlay_path.exists(), get_rows(site, EvaluatedCase), verify_site(site)) == (False, [], {})


def test_pages_add_patient_and_start_evaluation(site, client):
    response = client.post("/v1/jobs", json={"kind": "evaluate"})
    assert (response.status_code, "no case to score" in response.text) == (409, True)
    case_id = import_box_case(site, "C", true_width=6)
    assert "Add to commissioning" in client.get(f"/cases/{case_id}").text
    assert case_id in client.post(f"/cases/{case_id}/commissioning", data={"is_member": "true"}).text
    response = client.post("/jobs", data={"kind": "evaluate", "models[]": site.model_id, "tolerance_mm": ""})
    assert "Evaluate models" in response.text
    assert case_id not in client.post(f"/cases/{case_id}/commissioning", data={"is_member": "False"}).text


def test_patient_added_during_comparison_invalidates_it(site, monkeypatch):
    import_commissioning_set(site)
    case_id, score_slices = import_box_case(site, "late", true_width=6), compare.score_reviewed_slices

    def add_patient_and_score(*arguments):
        commissioning_cases.add_patients(site, "admin", [case_id])
        return score_slices(*arguments)

    monkeypatch.setattr(compare, "score_reviewed_slices", add_patient_and_score)
    assert run_job(site, Compare(model=add_model(site)))["verdict"] == "unchecked"


def test_case_joins_set_when_import_into_other_task_states_its_patient(site, tmp_path):
    import_box_case(site, "C", true_width=6, commissioning=True)
    training_id = import_box_case(site, "T")
    directory = write_box_case(tmp_path / "series", "")
    anonymous_id = import_directory(site, directory)
    assert get_pool_ids(site) == {training_id, anonymous_id}
    import_directory(
        site, directory, task=create_task(site, "admin", "glioma").id, patient="C", contours=False
    )
    assert get_pool_ids(site) == {training_id}
