"""Typed job results in the OpenAPI document and the API page, and their use as the next job's input."""

import re
from importlib.metadata import version

import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from shared.service.schemas.cases import ImportedCase
from shared.service.schemas.jobs import ImportFromPacs, JobRequest, SeriesInfo
from source_site.app import create_app as create_source_app
from target_site.app import create_app as create_target_app
from target_site.schemas import Predict, PredictionResult, StoreInPacs
from tests.support.in_process_site import run_cli

CASE_ID, PREDICTION_ID = "case-0123456789ab", "prediction-0123456789ab"


# FastAPI suppresses this warning only when it creates a route, and our models are built later.
@pytest.mark.parametrize(
    ("kind", "create_app"), [("source", create_source_app), ("target", create_target_app)]
)
def test_openapi_document_and_api_page_type_every_job_result(create_site, kind, create_app):
    site = create_site(kind)
    client = TestClient(create_app(site), headers={"Authorization": f"Bearer {site.token}"})
    document = client.get("/v1/openapi.json").json()
    schemas = document["components"]["schemas"]
    response = document["paths"]["/v1/jobs/{job_id}"]["get"]["responses"]["200"]
    references = response["content"]["application/json"]["schema"]["discriminator"]["mapping"]
    assert references.keys() == site.job_classes.keys()
    for job_kind, reference in references.items():
        assert site.job_classes[job_kind].result_model != JobRequest.result_model, job_kind
        result_schema = schemas[reference.rpartition("/")[2]]["properties"]["result"]["anyOf"][0]
        assert schemas[result_schema["$ref"].rpartition("/")[2]]["properties"], job_kind

    page = client.get("/api").text
    for path, operations in document["paths"].items():
        assert all(f"{method.upper()} {path}<" in page for method in operations), path
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))
    assert all(url.startswith(("/", "#")) for url in re.findall(r'(?:href|src)="(.*?)"', page))


@pytest.mark.parametrize("convert", [lambda model: model, lambda model: model.model_dump(mode="json")])
def test_result_field_is_accepted_by_next_request(convert):
    series = SeriesInfo(
        patient_id="P1", study_date=None, modality="MR", description=None, study_uid="1.2", series_uid="1.3"
    )
    request = ImportFromPacs(series=[convert(series)])
    assert request.model_dump()["series"] == [{"study_uid": "1.2", "series_uid": "1.3"}]
    case = ImportedCase(id=CASE_ID, name="P1", new=True, annotated=False, notes=[])
    assert Predict(cases=[convert(case)]).cases == [CASE_ID]
    result = PredictionResult(predictions={CASE_ID: PREDICTION_ID}, left_out=[])
    assert StoreInPacs(predictions=result.predictions).predictions == result.prediction_ids == [PREDICTION_ID]


@pytest.mark.parametrize("cases", [[], [{"name": "P1"}], {"id": CASE_ID}])
def test_malformed_case_list_is_rejected(cases):
    with pytest.raises(ValidationError):
        Predict(cases=cases)


def test_version_option_prints_installed_version():
    assert run_cli("--version").stdout == f"sfada {version('sfada')}\n"
