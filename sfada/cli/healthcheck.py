"""`sfada healthcheck`: the health probe for a container's single process."""

import socket
from pathlib import Path
from typing import Annotated, Literal

import typer

from sfada.cli.sites.server import DataDirectory
from sfada.console import output
from shared.core.errors import InvalidInputError, SfadaError

ProcessKind = Literal["api", "worker", "inference", "listener", "publisher"]


def check_health(
    data_directory: DataDirectory, part: Annotated[ProcessKind, typer.Option(envvar="SFADA_PART")] = "api"
) -> None:
    """Exit 0 if this machine's process of the kind `--part` is healthy, and 1 otherwise."""
    try:
        _check_process(part, data_directory)
    except (SfadaError, OSError) as error:
        output.print_status(str(error))
        # Docker reserves exit status 2, which other commands use for errors.
        raise typer.Exit(1) from None


def _check_process(part: ProcessKind, data_directory: Path) -> None:
    if part == "inference":
        from target_site.prompting.transport import connect_to_inference

        with connect_to_inference(data_directory):
            return None
    if part == "listener":
        from target_site.site import TargetSettings

        dicom_settings = TargetSettings.from_directory(data_directory)
        address = _get_probe_host(dicom_settings.dicom_host), dicom_settings.dicom_port
        return socket.create_connection(address, timeout=5).close()
    if part == "publisher":
        from source_site.publisher.settings import PublisherSettings

        publisher_settings = PublisherSettings.from_directory(data_directory)
        return _check_health_endpoint(
            publisher_settings.publisher_host,
            publisher_settings.publisher_port,
            publisher_settings.publisher_certificate.exists(),
        )

    from sfada.server.launcher import load_settings
    from shared.service.jobs.readiness import list_workers, require_workers
    from shared.service.site import KIND_FILE, translate_database_outage
    from shared.service.storage.database import Database

    settings = load_settings((data_directory / KIND_FILE).read_text(), data_directory)
    if part == "api":
        return _check_health_endpoint(settings.host, settings.port, settings.api_certificate is not None)
    database = Database(settings.database)
    try:
        with translate_database_outage():
            workers = list_workers(database)
    finally:
        database.engine.dispose()
    require_workers([worker for worker in workers if worker.name == settings.worker_name], settings)
    return None


def _get_probe_host(bind_host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind_host, bind_host)


def _check_health_endpoint(host: str, port: int, uses_tls: bool) -> None:
    import httpx

    probe_host = _get_probe_host(host)
    url = httpx.URL(scheme="https" if uses_tls else "http", host=probe_host, port=port, path="/v1/health")
    try:
        # No verification: the certificate has the external host name, and the request has no secret.
        httpx.get(url, verify=False, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise InvalidInputError(f"{url} does not answer: {error}") from None
