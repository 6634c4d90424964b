"""Schemathesis tests that no valid or malformed request gets a 5xx from a site or the publisher.

Only workers open outbound connections, and none runs during the requests. Generated invitations and jobs are
therefore stored but never executed.
"""

from contextlib import ExitStack

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from sfada.server.local_site import find_free_port
from shared.service.schemas.cases import NewToken
from shared.service.storage.tables import FIRST_TASK_ID
from source_site.schemas import NewPartner, TrainRequest
from target_site.schemas import Predict, Select
from tests.support.running_site import get_label_path
from tests.support.system.postgres import start_postgres
from tests.support.system.processes import create_multi_process_site, kill_process

EXAMPLE_COUNTS = {"sqlite": 4, "postgresql": 12}  # per route; four times as many if it has a body


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.system)])
def servers(request, tmp_path_factory):
    """Yield the example count, and each server's URL, token and existing IDs."""
    directory = tmp_path_factory.mktemp("fuzzing")
    with ExitStack() as stack:
        postgres = stack.enter_context(start_postgres()) if request.param == "postgresql" else None

        def start_server(kind, **overrides):
            url = postgres and postgres.create_database()
            site = stack.enter_context(
                create_multi_process_site(kind, directory / kind, database_url=url, **overrides)
            )
            site.worker = site.start_worker()
            site.start_api()
            site.import_phantoms(6)
            return site

        source, target = start_server("source", publisher_port=find_free_port()), start_server("target")
        source.start_command("publisher")
        target.start_command("inference")
        source.release_id = source.run_job(TrainRequest(steps=1))["release_id"]
        source.admin.publish_release(source.release_id, distinct_patients=True, override=True)
        model_id = target.pull_from(source)["model_id"]
        round_id = target.run_job(Select())["round_id"]
        prediction_ids = target.run_job(Predict(model=model_id))["predictions"]
        for site in source, target:
            kill_process(site.worker)

        partner = source.admin.invite_partner(NewPartner(name="Partner")).invitation
        release = {"release_id": source.release_id}
        source_ids = {"partner_id": source.admin.invite_partner(NewPartner(name="Spare")).id}
        target_ids = {
            "task_id": FIRST_TASK_ID,
            "model_id": model_id,
            "round_id": round_id,
            "item_id": next(target.admin.list_queue_items()).id,
            "prediction_id": min(prediction_ids.values()),
        }
        yield (
            EXAMPLE_COUNTS[request.param],
            {
                "publisher": (partner.url, partner.token, release | {"name": "manifest.json"}),
                "source": (
                    source.url,
                    issue_admin_token(source),
                    release | source_ids | create_common_ids(source),
                ),
                "target": (
                    target.url,
                    issue_admin_token(target),
                    release | target_ids | create_common_ids(target),
                ),
            },
        )


def issue_admin_token(site):
    return site.admin.issue_token(NewToken(name="fuzzer", role="admin")).secret


def create_common_ids(site):
    case = next(site.admin.list_cases())
    account = site.admin.request("POST", "/accounts", json={"name": "spare", "role": "viewer"})
    return {
        "case_id": case.id,
        "annotation_id": site.admin.add_annotation(case.id, get_label_path(site.phantoms, case.name), [0]).id,
        "job_id": next(site.admin.list_jobs()).id,
        "token_id": site.admin.issue_token(NewToken(name="spare", role="viewer")).id,
        "account_id": account.json()["id"],
    }


def fuzz_operation(operation, url, session, existing_ids, example_count):
    statuses = []
    modes = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])
    has_body = bool(operation.body)

    @settings(
        max_examples=example_count * (4 if has_body else 1),
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(case=modes, uses_random_ids=st.sampled_from([False, False, False, True]))
    def send_request(case, uses_random_ids):
        # A random ID only exercises the 404 response.
        if not uses_random_ids:
            case.path_parameters = {
                name: existing_ids.get(name, value) for name, value in (case.path_parameters or {}).items()
            }
        response = case.call(url, session, headers=dict(session.headers), allow_redirects=False)
        statuses.append(response.status_code)
        assert response.status_code < 500, case.as_curl_command()

    send_request()
    return statuses


@pytest.mark.parametrize("name", ["publisher", "source", "target"])
def test_fuzzed_requests_cause_no_server_error(servers, name):
    example_count, servers_by_name = servers
    url, token, existing_ids = servers_by_name[name]
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {token}"
        schema = schemathesis.openapi.from_dict(session.get(f"{url}/v1/openapi.json").json())
        schema.config.generation.update(with_security_parameters=False)
        operations = [result.ok() for result in schema.get_all_operations()]
        statuses = [
            status
            for operation in operations
            for status in fuzz_operation(operation, url, session, existing_ids, example_count)
        ]
    print(f"{name}: {len(statuses)} requests to {len(operations)} routes")
    assert 401 not in statuses
    assert {200, 404, 422} <= set(statuses)
