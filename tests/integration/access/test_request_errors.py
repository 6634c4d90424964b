"""Filters, and the errors that invalid requests produce in the API and the pages."""

import pytest
from fastapi.testclient import TestClient

from shared.core.errors import SfadaError
from shared.release.invitation import get_loopback_warning, read_invitation
from shared.service.api.authorisation import MAX_BODY_BYTES
from shared.service.cases import records
from shared.service.storage.tables import Job
from target_site.app import create_app
from tests.support.in_process_site import get_rows, import_phantoms

# FastAPI suppresses this warning only for models that are built eagerly, and sfada's use `defer_build`.


@pytest.fixture
def site(create_site, tmp_path):
    return create_site("target", import_root=tmp_path)


@pytest.fixture
def client(site):
    headers = {"Authorization": f"Bearer {site.token}"}
    return TestClient(create_app(site), headers=headers, raise_server_exceptions=False)


def test_cases_are_filtered(site, client):
    def list_names(**filters):
        return [case["name"] for case in client.get("/v1/cases", params=filters).json()["items"]]

    first_name, second_name = (case.name for case in import_phantoms(site, 2))
    assert list_names(patient=second_name) == [second_name]
    assert list_names(patient=second_name[:-1]) == []
    assert list_names(search=second_name[:-1].upper()) == [first_name, second_name]
    assert list_names(search="%") == list_names(annotated=True) == []
    assert list_names(annotated=False) == [first_name, second_name]
    page = client.get("/cases", params={"patient": second_name}).text
    assert (first_name in page, second_name in page) == (False, True)
    first_page = client.post("/case-search", data={"search": "phantom", "limit": 1}).text
    assert "Next" in first_page
    assert "search=" not in first_page


@pytest.mark.parametrize("path", ["/v1/cases", "/v1/jobs", "/v1/labels", "/v1/predictions", "/cases", "/"])
def test_unknown_query_parameter_is_rejected(client, path):
    response = client.get(path, params={"patinet": "X"})
    assert response.status_code == 422
    assert "Unknown query parameter: patinet" in response.text


def test_declared_query_parameters_are_accepted(client):
    assert client.get("/v1/cases?offset=0&limit=5").status_code == 200
    assert client.get("/v1/jobs/job-0123456789ab?wait=0").status_code == 404
    assert client.get("/v1/predictions/prediction-0123456789ab/contour?format=seg").status_code == 404
    assert client.get("/sign-in?next=/cases").status_code == 200


@pytest.mark.parametrize("path", ["/nothing", "/cases/not-an-id", "/sign-out", "/static/nothing.js"])
def test_unknown_page_is_html(client, path):
    response = client.get(path)
    assert response.status_code in (404, 405)
    assert response.headers["content-type"].startswith("text/html")
    assert "There is no page at this address" in response.text


def test_unexpected_error_is_html_for_pages_and_json_for_api(client, monkeypatch):
    monkeypatch.setattr(records, "list_cases", None)
    page = client.get("/cases")
    assert (page.status_code, page.headers["content-type"]) == (500, "text/html; charset=utf-8")
    assert client.get("/v1/cases").json()["status"] == 500
    assert client.get("/v1/nothing").json()["status"] == 404


@pytest.mark.parametrize(
    ("request_body", "expected"),
    [
        ({"kind": "pacs-search", "study_date": "last week"}, "must be a date such as 20250131"),
        ({"kind": "compare", "model": "newest"}, "must be an ID"),
        ({"kind": "import", "folder": "a\tb"}, "must be one line"),
        ({"kind": "pacs-import", "series": [{"study_uid": "x", "series_uid": "1.2"}]}, "must be a DICOM UID"),
    ],
)
def test_pattern_mismatch_message_omits_regular_expression(client, request_body, expected):
    detail = client.post("/v1/jobs", json=request_body).json()["detail"]
    assert expected in detail
    assert "^" not in detail


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"\x1f\x8b\x08\xff", "not UTF-8 text"), (b"{", "line 1, column 2"), (b"[" * 10**6, "nesting")],
    ids=["binary", "truncated", "nested"],
)
def test_malformed_invitation_error_names_cause(content, expected):
    with pytest.raises(SfadaError, match=expected):
        read_invitation(content)


def test_only_loopback_publisher_url_has_warning():
    assert "SFADA_PUBLISHER_URL" in get_loopback_warning("http://127.0.0.1:8001")
    assert get_loopback_warning("https://sfada.hospital.example") is None


def test_repeated_form_submission_starts_one_job(site, client, tmp_path):
    def submit_form(directory_name):
        (tmp_path / directory_name).mkdir(exist_ok=True)
        return client.post("/jobs", data={"kind": "import", "folder": directory_name}).url.path

    assert submit_form("a") == submit_form("a") != submit_form("b")
    assert len(get_rows(site, Job)) == 2


@pytest.mark.parametrize("is_chunked", [False, True])
def test_oversized_body_returns_problem_with_route_limit(client, is_chunked):
    def post_body(byte_count):
        body = b'{"name": "reader", "role": "viewer"}'.ljust(byte_count)
        content = iter([body]) if is_chunked else body
        return client.post("/v1/tokens", content=content, headers={"Content-Type": "application/json"})

    assert post_body(MAX_BODY_BYTES).status_code == 201
    response = post_body(MAX_BODY_BYTES + 1)
    assert (response.status_code, response.json()["code"]) == (413, "too_large")
    assert "limit of 8 MiB" in response.json()["detail"]


def test_oversized_form_returns_html_with_route_limit(client):
    response = client.post("/sign-in", data={"name": "x" * 5000}, headers={"Sec-Fetch-Site": "same-origin"})
    assert (response.status_code, response.headers["content-type"]) == (413, "text/html; charset=utf-8")
    assert "limit of 4096 bytes" in response.text
