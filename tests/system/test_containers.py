"""Isolation and settings in the Compose files. image_check.py builds the image and runs the services."""

import json
import subprocess

import pytest
from sqlalchemy import NullPool, create_engine, make_url, text

from target_site.site import TargetSettings
from tests.support.system.compose import GPU_COMPOSE_FILE, load_compose_config, run_compose_config

pytestmark = pytest.mark.system

PROFILES = ["source", "target"]


@pytest.mark.parametrize(("profile", "public_services"), [("source", {"publisher"}), ("target", set())])
def test_profile_starts_one_site_and_exposes_only_publisher(profile, public_services):
    services = load_compose_config(profile)["services"]
    assert set(services) == {f"{profile}-{component}" for component in ("api", "worker", "database")} | (
        public_services or {"target-inference"}
    )
    exposed_services = {
        name
        for name, service in services.items()
        for port in service.get("ports", [])
        if port.get("host_ip") != "127.0.0.1"
    }
    assert exposed_services == public_services


def test_dicom_profile_adds_listener_on_loopback_by_default():
    for settings, expected_address in ({}, "127.0.0.1"), ({"SFADA_DICOM_ADDRESS": "192.0.2.5"}, "192.0.2.5"):
        (port,) = load_compose_config("target dicom", **settings)["services"]["target-listener"]["ports"]
        assert (port["host_ip"], port["target"]) == (expected_address, 11112)


def test_publisher_has_no_access_to_site_data_network_or_secrets():
    secrets = {"SFADA_DATABASE_PASSWORD": "secret-one", "SFADA_PACS_PASSWORD": "secret-two"}
    services = load_compose_config("source", **secrets)["services"]
    publisher = services.pop("publisher")
    mounts = {(mount["source"], mount.get("read_only", False)) for mount in publisher["volumes"]}
    assert mounts == {("source-outbox", True), ("source-downloads", False)}
    assert not any(set(publisher["networks"]) & set(other["networks"]) for other in services.values())
    for secret in secrets.values():
        assert secret in json.dumps(services["source-worker"])
        assert secret not in json.dumps(publisher)


@pytest.mark.parametrize("profile", PROFILES)
def test_compose_requires_password_drops_privileges_and_defaults_to_tls(profile):
    result = run_compose_config(profile)
    assert result.returncode != 0
    assert "SFADA_DATABASE_PASSWORD" in result.stderr
    configuration = load_compose_config(profile)
    for service in configuration["services"].values():
        assert service["cap_drop"] == ["ALL"]
        assert not {"privileged", "shm_size", "ipc", "network_mode"} & set(service)
        assert service["environment"].get("SFADA_BEHIND_PROXY", "false") == "false"
    networks = configuration["services"][f"{profile}-database"]["networks"]
    assert [configuration["networks"][name]["internal"] for name in networks] == [True]


@pytest.mark.parametrize("profile", PROFILES)
def test_gpu_override_assigns_gpu_to_worker_only(profile):
    assert "nvidia" not in json.dumps(load_compose_config(profile))
    services = load_compose_config(profile, GPU_COMPOSE_FILE)["services"]
    worker = services.pop(f"{profile}-worker")
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert worker["environment"]["SFADA_DEVICE"] == "cuda"
    assert "/cpu" not in worker["build"]["args"]["TORCH_INDEX"]
    assert "nvidia" not in json.dumps(services)


@pytest.mark.parametrize(
    ("behind_proxy", "expected_host"),
    [("", None), ("false", None), ("0", None), ("true", "127.0.0.1"), ("True", "127.0.0.1")],
)
def test_publisher_binds_loopback_only_behind_proxy(behind_proxy, expected_host):
    publisher = load_compose_config("source", SFADA_BEHIND_PROXY=behind_proxy)["services"]["publisher"]
    assert [port.get("host_ip") for port in publisher["ports"]] == [expected_host]


def test_dollar_sign_in_dotenv_password_reaches_site_and_database(tmp_path):
    password = "first$second/@ #third"
    services = load_compose_config("target", SFADA_DATABASE_PASSWORD=password, SFADA_PACS_PASSWORD=password)[
        "services"
    ]
    # The output of `config` escapes each $ as $$.
    services = json.loads(json.dumps(services).replace("$$", "$"))
    environment = services["target-worker"]["environment"]
    assert environment["SFADA_PACS_PASSWORD"] == password
    settings = TargetSettings.from_directory(
        tmp_path,
        database_url=environment["SFADA_DATABASE_URL"],
        database_password=environment["SFADA_DATABASE_PASSWORD"],
    )
    assert make_url(settings.database).password == password

    image_entrypoint = tmp_path / "docker-entrypoint.sh"
    image_entrypoint.write_text('#!/bin/sh\nprintf "%s\\n" "$POSTGRES_PASSWORD" "$@"')
    image_entrypoint.chmod(0o755)
    database = services["target-database"]
    output = subprocess.check_output(
        [*database["entrypoint"], *database["command"]],
        env=database["environment"] | {"PATH": f"{tmp_path}:/bin"},
        text=True,
    )
    assert output.splitlines() == [password, *database["command"]]


def test_postgresql_process_receives_no_site_settings(tmp_path):
    database = load_compose_config("target", SFADA_PACS_PASSWORD="pacs-secret")["services"]["target-database"]
    image_entrypoint = tmp_path / "docker-entrypoint.sh"
    image_entrypoint.write_text("#!/bin/sh\nenv")
    image_entrypoint.chmod(0o755)
    output = subprocess.check_output(
        [argument.replace("$$", "$") for argument in database["entrypoint"]],
        env=database["environment"] | {"PATH": f"{tmp_path}:/bin"},
        text=True,
    )
    assert "POSTGRES_PASSWORD=" in output
    assert "SFADA_" not in output


def test_database_password_setting_opens_postgresql(postgres, tmp_path):
    url = make_url(postgres.create_database())
    without_password = url._replace(password=None).render_as_string()
    settings = TargetSettings.from_directory(
        tmp_path, database_url=without_password, database_password=url.password
    )
    with create_engine(settings.database, poolclass=NullPool).connect() as connection:
        assert connection.scalar(text("SELECT current_database()")) == url.database
