"""Authorisation of every route for every role. Routes are enumerated from the application."""

import re
import socket

import httpx
import psutil
import pytest
from fastapi.routing import iter_route_contexts

from shared.service.api.authorisation import ROLES, VIEWER
from shared.service.schemas.cases import NewToken
from source_site.app import create_app as create_source_app
from source_site.publisher.app import create_app as create_publisher_app
from source_site.publisher.settings import PublisherSettings
from source_site.schemas import NewPartner
from target_site.app import create_app as create_target_app
from tests.support.system.processes import create_multi_process_site

PUBLIC_ROUTES = {("GET", "/v1/health"), ("GET", "/v1/ready")}
PUBLIC_PAGES = {
    ("GET", "/sign-in"),
    ("POST", "/sign-in"),
    ("GET", "/monai-label/auth/"),
    ("POST", "/monai-label/auth/token"),
    ("GET", "/monai-label/datastore/image"),  # takes a single-use handle; see test_monai_label.py
}
# An independent specification, so that a wrong role in a route's declaration fails a test.
ANNOTATOR_WRITE_PATHS = (
    r"/v1/(claims|queue/\{item_id\}/[a-z-]+|cases/\{case_id\}/(annotations|prompts/[a-z]+))"
)
OPERATOR_WRITE_PATHS = {
    "source": r"/v1/cases",  # the handler then requires an admin
    "target": r"/v1/(cases|jobs|received-series/\{series_id\}/process|deliveries/\{delivery_id\}/[a-z]+)",
}
ADMIN_READ_PATHS = r"/v1/(tokens|accounts|audit|releases/\{release_id\}/archive)"


@pytest.fixture(scope="module", params=["source", "target"])
def site(request, tmp_path_factory):
    with create_multi_process_site(request.param, tmp_path_factory.mktemp("roles")) as site:
        site.api = site.start_api()
        site.app = (create_source_app if request.param == "source" else create_target_app)(site.site)
        site.schema = site.admin.request("GET", "/openapi.json").json()
        site.tokens = {role: site.admin.issue_token(NewToken(name=role, role=role)).secret for role in ROLES}
        revoked = site.admin.issue_token(NewToken(name="revoked", role="admin"))
        site.admin.revoke_token(revoked.id)
        site.invalid_tokens = [None, "sfada_unknown", revoked.secret]
        with httpx.Client(base_url=site.url, trust_env=False) as site.http:
            yield site


def get_operations(schema):
    return {
        (method.upper(), path): operation
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }


def get_route_rules(app):
    return {
        (method, route.path): route.openapi_extra
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ()
    }


def fill_path_parameters(path):
    return re.sub(r"\{\w+\}", "unknown-0123456789ab", path)


def send_request(http, method, path, token):
    return http.request(
        method, fill_path_parameters(path), headers={"Authorization": f"Bearer {token}"} if token else {}
    )


def is_role_below(role, required_role):
    return role not in ("admin", required_role) and required_role != "viewer"


def test_schema_lists_every_api_route(site):
    served_routes = {route for route in get_route_rules(site.app) if route[1].startswith("/v1")}
    assert served_routes - PUBLIC_ROUTES == set(get_operations(site.schema)) - PUBLIC_ROUTES


def test_routes_declare_expected_roles(site):
    for (method, path), operation in get_operations(site.schema).items():
        if (method, path) not in PUBLIC_ROUTES:
            if method == "GET":
                expected = "admin" if re.fullmatch(ADMIN_READ_PATHS, path) else "viewer"
            elif re.fullmatch(OPERATOR_WRITE_PATHS[site.kind], path):
                expected = "operator"
            else:
                expected = "annotator" if re.fullmatch(ANNOTATOR_WRITE_PATHS, path) else "admin"
            assert operation["x-role"] == expected, (method, path)


def test_api_routes_enforce_declared_roles(site):
    protected_routes = {
        route: rules for route, rules in get_operations(site.schema).items() if route not in PUBLIC_ROUTES
    }
    assert len(protected_routes) > 25
    for route, rules in protected_routes.items():
        for token in site.invalid_tokens:
            assert send_request(site.http, *route, token).status_code == 401, route
        for role, token in site.tokens.items():
            status = send_request(site.http, *route, token).status_code
            assert (status == 403) == is_role_below(role, rules["x-role"]), (route, role, status)
            assert status != 401 and status < 500, (route, role, status)


def test_undocumented_routes_enforce_declared_roles(site):
    # `/metrics` authenticates in its handler, because it also accepts the metrics token.
    rules = get_route_rules(site.app) | {("GET", "/metrics"): VIEWER}
    undocumented_routes = set(rules) - set(get_operations(site.schema)) - PUBLIC_ROUTES - PUBLIC_PAGES
    for route in sorted(undocumented_routes):
        for token in site.invalid_tokens:
            response = send_request(site.http, *route, token)
            is_redirect = response.headers.get("location", "").startswith("/sign-in")
            assert response.status_code == 401 or is_redirect, route
        for role, token in site.tokens.items():
            status = send_request(site.http, *route, token).status_code
            assert (status == 403) == is_role_below(role, rules[route]["x-role"]), (route, role, status)
            assert status < 500, (route, role, status)


def send_headers_only(site, method, path, token, size):
    """Send only a request's headers, and return the status. Time out if the server reads the body."""
    header_block = (
        f"{method} {fill_path_parameters(path)} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {token}\r\n"
        f"Content-Type: multipart/form-data; boundary=edge\r\nContent-Length: {size}\r\n\r\n"
    )
    with socket.create_connection(
        (site.http.base_url.host, site.http.base_url.port), timeout=30
    ) as connection:
        connection.sendall(header_block.encode())
        return int(connection.recv(4096).split()[1])


def test_unauthorised_or_oversized_request_is_rejected_before_body_is_read(site):
    routes_with_body = {
        route: rules for route, rules in get_operations(site.schema).items() if "requestBody" in rules
    }
    assert ("POST", "/v1/cases") in routes_with_body
    for route, rules in routes_with_body.items():
        limit = rules["x-max-bytes"]
        assert send_headers_only(site, *route, "sfada_unknown", limit) == 401, route
        assert send_headers_only(site, *route, site.tokens["viewer"], limit) == 403, route
        assert send_headers_only(site, *route, site.tokens["admin"], limit + 1) == 413, route


def test_unauthorised_upload_is_not_written_to_disk(site):
    def upload_and_detect_disk_write(token):
        api = psutil.Process(site.api.pid)
        initial_byte_count = api.io_counters().write_chars
        headers = {"Authorization": f"Bearer {token}"}
        status = site.http.post("/v1/cases", files={"image": bytes(2**23)}, headers=headers).status_code
        return status, api.io_counters().write_chars - initial_byte_count >= 2**20

    assert upload_and_detect_disk_write("sfada_unknown") == (401, False)
    assert upload_and_detect_disk_write(site.tokens["annotator"]) == (403, False)
    assert upload_and_detect_disk_write(site.tokens["admin"]) == (422, True)


def test_chunked_body_over_limit_returns_413(site):
    megabytes = get_operations(site.schema)["POST", "/v1/tokens"]["x-max-bytes"] // 2**20 + 1
    response = site.admin.http.post("/tokens", content=(b" " * 2**20 for _ in range(megabytes)))
    assert response.status_code == 413


def test_publisher_routes_require_valid_partner_token(published_source):
    partner, revoked_partner = (
        published_source.admin.invite_partner(NewPartner(name=name)) for name in ("Partner", "Former")
    )
    published_source.admin.revoke_partner(revoked_partner.id)
    site_tokens = [
        published_source.admin.issue_token(NewToken(name=role, role=role)).secret for role in ROLES
    ]
    token = partner.invitation.token
    with httpx.Client(base_url=partner.invitation.url, trust_env=False) as http:
        documented_routes = set(get_operations(send_request(http, "GET", "/v1/openapi.json", token).json()))
        assert documented_routes == set(
            get_route_rules(
                create_publisher_app(PublisherSettings.from_directory(published_source.site.data))
            )
        )
        assert {method for method, _ in documented_routes} == {"GET"}
        for route in documented_routes - PUBLIC_ROUTES:
            expected_status = 200 if route == ("GET", "/v1/withdrawals") else 401
            assert (
                send_request(http, *route, revoked_partner.invitation.token).status_code == expected_status
            ), route
            for invalid_token in None, "sfada_unknown", *site_tokens:
                assert send_request(http, *route, invalid_token).status_code == 401, route
            assert send_request(http, *route, token).status_code in (200, 404), route

    with httpx.Client(base_url=published_source.site.url, trust_env=False) as http:
        for route in (
            set(get_operations(published_source.admin.request("GET", "/openapi.json").json())) - PUBLIC_ROUTES
        ):
            assert send_request(http, *route, token).status_code == 401, route
