"""An in-process target site whose active model thresholds the image."""

import pytest
from fastapi.testclient import TestClient

from target_site.app import create_app
from tests.support.dicom_routing import install_threshold_model


@pytest.fixture
def site(create_site, create_database_settings):
    target = create_site("target", **create_database_settings())
    target.model_id = install_threshold_model(target)
    return target


@pytest.fixture
def client(site):
    with TestClient(create_app(site), headers={"Authorization": f"Bearer {site.token}"}) as test_client:
        yield test_client
