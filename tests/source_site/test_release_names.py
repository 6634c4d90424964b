"""A release's name, description and publisher."""

from fastapi.testclient import TestClient

from source_site.app import create_app
from source_site.publishing import releases
from source_site.schemas import TrainRequest
from tests.support.in_process_site import import_phantoms
from tests.support.signed_releases import publish_untrained_release
from tests.support.stored_site import run_job

MARKUP = "<script>alert(1)</script>"


def test_release_inherits_publisher_and_pages_escape_its_text(create_site):
    site = create_site("source")
    publish_untrained_release(site, name="Old name", description="Old description", publisher=MARKUP)
    import_phantoms(site, 7)
    release_id = run_job(site, TrainRequest(name="Nasopharynx", steps=1, network="light"))["release_id"]
    manifest = releases.get_release_contents(site, release_id).manifest
    assert (manifest.name, manifest.description, manifest.publisher) == ("Nasopharynx", None, MARKUP)
    client = TestClient(create_app(site), headers={"Authorization": f"Bearer {site.token}"})
    for path in "/", f"/releases/{release_id}":
        page = client.get(path).text
        assert "&lt;script&gt;" in page and MARKUP not in page, path
