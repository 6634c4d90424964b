import json
import re
from importlib import import_module

import pytest

from shared.service.api.authorisation import AuthorisedRoute
from shared.web import rendering
from tests.support.accounts import create_anonymous_client, execute_sql, open_signed_in_client
from tests.support.running_site import write_small_phantoms

SHARED_MODULES = [
    f"shared.web.pages.{name}"
    for name in ("access", "cases", "editor", "jobs", "labels", "sign_in", "viewer")
]
SITE_MODULES = {
    "source": ["source_site.pages.routes"],
    "target": [
        f"target_site.pages.{name}"
        for name in ("commissioning", "deletion", "editor", "models", "overview", "worklist")
    ],
}
MARKUP = "<img src=x>'\"&{{7*7}}"


def iter_routes(kind):
    for module in map(import_module, SHARED_MODULES + SITE_MODULES[kind]):
        for router in filter(None, (module.router, getattr(module, "data_router", None))):
            yield from router.routes


def crawl_pages(client):
    """Return the response of every page that is reachable by links from the home page, by path pattern."""
    pages, pending_paths = {}, ["/"]
    while pending_paths:
        path = pending_paths.pop()
        path_pattern = re.sub(r"-[0-9a-f]{12}", "", path)
        if path_pattern not in pages and not path.startswith("/v1/"):
            pages[path_pattern] = page = client.get(path, follow_redirects=True)
            assert page.status_code == 200, path
            pending_paths += (
                re.findall(r'(?:href|src)="(/[^"]*)"', page.text)
                if "html" in page.headers["content-type"]
                else []
            )
    return pages


@pytest.fixture(params=["source", "target"])
def site(request, published_source, target):
    return published_source if request.param == "source" else target


def test_routes_except_sign_in_reject_anonymous_and_insufficient_roles(site):
    with (
        create_anonymous_client(site) as anonymous,
        open_signed_in_client(site, "viewer", "viewer") as viewer,
    ):
        for route in iter_routes(site.site.kind):
            assert isinstance(route, AuthorisedRoute)
            if route.path == "/sign-in":
                continue
            (method,), path = route.methods, re.sub(r"{\w+}", "case-0123456789ab", route.path)
            response = anonymous.request(method, path)
            assert response.status_code == 401 or response.headers["location"].startswith("/sign-in?"), path
            if method != "GET" and path not in ("/sign-out", "/password", "/case-search"):
                assert viewer.request(method, path).status_code == 403, path
        assert [viewer.get(path).status_code for path in ("/accounts", "/audit")] == [403, 403]
        assert all(path.startswith("/v1/") for path in viewer.get("/v1/openapi.json").json()["paths"])


def test_annotator_can_write_only_contours_and_own_account(site):
    allowed_prefixes = ("/worklist/", "/editor/", "/sign-in", "/sign-out", "/password", "/case-search")
    with open_signed_in_client(site, "annotator") as annotator:
        for route in iter_routes(site.site.kind):
            (method,), path = route.methods, re.sub(r"{\w+}", "case-0123456789ab", route.path)
            if method != "GET" and not path.startswith(allowed_prefixes):
                assert annotator.request(method, path).status_code == 403, path
        assert [annotator.get(path).status_code for path in ("/accounts", "/audit")] == [403, 403]


@pytest.mark.parametrize("role", ["viewer", "annotator", "operator", "admin"])
def test_links_resolve_and_pages_load_only_same_origin_resources(site, role):
    with open_signed_in_client(site, f"crawling {role}", role) as client:
        pages = crawl_pages(client)
    assert {"/cases/case", "/cases/case/view", "/static/base.css"} <= set(pages)
    for path, page in pages.items():
        assert page.headers["content-security-policy"].startswith("default-src 'self'; ")
        assert page.headers["cache-control"] == ("no-cache" if path.startswith("/static") else "no-store")
        if "html" in page.headers["content-type"]:
            assert not re.search(r'<style|\sstyle=|\son[a-z]+=|<script(?![^>]* src="/static/)', page.text), (
                path
            )


def test_markup_in_names_is_escaped(target, admin, tmp_path):
    image = next((write_small_phantoms(tmp_path, "target", 1, seed=5) / "images").iterdir())
    fields = {"name": MARKUP, "patient": MARKUP, "sequence": MARKUP}
    case_id = admin.post("/v1/cases", data=fields, files={"image": image.read_bytes()}).json()["cases"][0][
        "id"
    ]
    admin.post("/accounts", data={"name": MARKUP, "role": "viewer"})
    for path in (
        "/cases",
        f"/cases/{case_id}",
        f"/cases/{case_id}/view",
        f"/editor/{case_id}",
        "/accounts",
        "/audit",
    ):
        page = admin.get(path).text
        assert "&lt;img src=x&gt;&#39;&#34;&amp;{{7*7}}" in page
        assert "<img src=x>" not in page

    deletion = f"/cases/{case_id}/delete-patient"
    assert "Nothing was deleted" in admin.post(deletion, data={"patient": "another"}).text
    assert "Removed 1 case" in admin.post(deletion, data={"patient": MARKUP}).text


def test_invalid_htmx_form_returns_problem_naming_field(admin):
    response = admin.post("/jobs", data={"kind": "select", "share": "7"}, headers={"HX-Request": "true"})
    assert response.status_code == 422
    assert "share" in response.json()["detail"]


def test_pages_list_missing_vendor_libraries(monkeypatch, tmp_path):
    class Site:
        kind, job_classes = "target", {}
        settings = type("Settings", (), {"import_root": None, "pacs_url": None})

    monkeypatch.setattr(rendering, "STATIC_DIRECTORY", tmp_path)
    template = rendering.create_template_environment(tmp_path, Site, []).get_template("sign_in.html")
    page = template.render(actor=None, has_no_accounts=True, next_path="/")
    assert "installed without htmx and NiiVue" in page
    assert "htmx.min.js" not in page
    assert "sfada target add-account" in page


def test_pacs_search_result_checkbox_submits_valid_import_request(target, admin):
    job = next(job for job in target.admin.list_jobs() if job.kind == "import")
    series = dict.fromkeys(["study_date", "modality", "description"]) | {
        "study_uid": "1.2",
        "series_uid": "1.3",
    }
    result = json.dumps({"series": [series | {"patient_id": "P7"}]})
    execute_sql(target, "UPDATE jobs SET kind = 'pacs-search', result = ? WHERE id = ?", result, job.id)
    name, value = re.search(r'name="(series.*?)" value="(.*?)"', admin.get(f"/jobs/{job.id}").text).groups()
    # The request passes validation, and fails only because no PACS is configured.
    assert "No PACS is configured" in admin.post("/jobs", data={"kind": "pacs-import", name: value}).text
