"""Rules and destinations through the API, the pages and the command line, and the operator role."""

import copy

import pytest

from sfada.cli.sites import routing as routing_commands
from shared.core.errors import ForbiddenError, InvalidInputError, NotFoundError
from shared.service.schemas.cases import ImportOptions
from shared.service.schemas.jobs import ImportDirectory
from target_site.schemas import Adapt, CheckDestination, Predict, SendContour
from target_site.spool.schemas import Destination
from tests.support.dicom_routing import make_small_mr
from tests.support.imaging.builders import save_dataset, zip_directory
from tests.support.in_process_site import run_cli


def test_secrets_are_never_returned(routing):
    destination = Destination(
        protocol="dicomweb", url="http://127.0.0.1/web", username="u", password="s3cret"
    )
    routing.admin.set_destination("archive", destination)
    for path in "/v1/destinations", "/rules", "/audit":
        assert "archive" in routing.get_page(path) and "s3cret" not in routing.get_page(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"protocol": "c-store", "host": "localhost"}, "requires port, ae_title"),
        ({"protocol": "dicomweb", "url": "http://u:p@localhost"}, "without a user name"),
        ({"protocol": "dicomweb", "url": "http://localhost", "tls": True}, "does not use tls"),
    ],
)
def test_invalid_destination_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        Destination(**fields)


def test_forms_save_destination_and_rule(routing):
    def post_form(path, **fields):
        return routing.admin.http.post(f"http://127.0.0.1{path}", data=fields)

    post_form("/destinations", name="second", protocol="c-store", ae_title="B", host="localhost", port="104")
    fields = {"destinations[]": ["planning", "second"], "descriptions": "t1*; t2*", "sender": ""}
    assert "t1*; t2*" in post_form("/rules", name="neck", planning_ct="true", **fields).text
    assert post_form("/rules", name="Bad Name", **fields).status_code == 422
    post_form("/rules/head/delete")
    (rule,) = routing.admin.list_rules()
    assert (rule.name, rule.planning_ct, rule.destinations) == ("neck", True, ["planning", "second"])
    with pytest.raises(NotFoundError, match="destination missing"):
        routing.set_rule(destinations=["missing"])


def test_commands_configure_and_report_routing(routing, monkeypatch):
    monkeypatch.setattr(routing_commands, "get_target_client", lambda _: routing.admin)
    address = "--host", "127.0.0.1", "--port", routing.destination.port
    run_cli("target", "set-destination", "planning", "--ae-title", "WRONG", *address)
    run_cli("target", "set-rule", "head", "--description", "T1 TRA", "--to", "planning", "--format", "seg")
    assert "T1 TRA" in run_cli("target", "rules").stdout
    assert routing.route(make_small_mr().slices) == []
    assert "WRONG rejected the association" in run_cli("target", "received", "--unfinished").output
    run_cli("target", "set-destination", "planning", "--ae-title", "PLANNING", *address)
    assert "PLANNING" in run_cli("target", "destinations").stdout
    assert [dataset.Modality for dataset in routing.route()] == ["SEG"]
    assert "SEG" in run_cli("target", "deliveries", "--state", "sent").stdout


def test_operator_imports_predicts_and_sends_and_nothing_else(routing, tmp_path):
    operator = routing.create_client("operator")
    archive = zip_directory(make_small_mr().write(tmp_path / "series"), tmp_path / "series.zip")
    assert "With contours" in routing.get_page("/import")
    assert "With contours" not in operator.http.get("http://127.0.0.1/import").text
    (case,) = operator.upload_cases(archive).cases
    operator.start_job(Predict(cases=[case.id]))
    check_id = operator.start_job(CheckDestination(destination="planning")).id
    routing.run_jobs()
    assert "planning is reachable" in routing.get_page(f"/jobs/{check_id}")
    assert f"/cases/{case.id}/send" in routing.get_page(f"/cases/{case.id}")
    send_request = SendContour(contour=next(operator.list_predictions()).id, destinations=["planning"])
    for _ in range(2):
        operator.start_job(send_request)
        routing.route()
    first, second = routing.destination.datasets
    assert first == second and len(list(operator.list_deliveries())) == 1

    for request in Adapt(), Predict(override=True), ImportDirectory(folder=".", contours=True):
        with pytest.raises(ForbiddenError, match="admin role"):
            operator.start_job(request)
    with pytest.raises(ForbiddenError, match="contours"):
        operator.upload_cases(archive, options=ImportOptions(contours=True))
    assert operator.http.post("http://127.0.0.1/jobs", data={"kind": "adapt"}).status_code == 403
    for action in (
        operator.claim_item,
        lambda: operator.activate_model(routing.model_id),
        lambda: operator.delete_case(case.id),
        lambda: operator.delete_rule("head"),
        lambda: routing.create_client("annotator").start_job(send_request),
    ):
        with pytest.raises(ForbiddenError):
            action()


def test_operator_import_records_no_approved_structure_set(routing, tmp_path):
    approved = copy.deepcopy(routing.route(make_small_mr().slices)[0])
    approved.ApprovalStatus = "APPROVED"
    save_dataset(approved, tmp_path / "approved" / "RS")
    archive = zip_directory(tmp_path / "approved", tmp_path / "approved.zip")
    operator = routing.create_client("operator")
    with pytest.raises(InvalidInputError):
        operator.upload_cases(archive)
    assert routing.admin.list_annotations(routing.get_run().case_id) == []
    routing.site.settings.import_root = tmp_path
    assert operator.start_job(ImportDirectory(folder="approved")).request["contours"] is False
    assert routing.admin.upload_cases(archive).cases[0].annotated
