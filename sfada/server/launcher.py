"""Create a site, and run its API, worker and inference processes."""

import gc
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sfada.server.supervisor import supervise_commands
from shared.core.logging_config import configure_logging
from shared.net.transport import serve_app, validate_bind_address
from shared.service import audit
from shared.service.auth import tokens
from shared.service.maintenance.initialisation import (
    create_data_directory,
    ensure_api_certificate,
    require_unused_database,
)
from shared.service.maintenance.orphan_cleanup import write_watermark
from shared.service.schemas.jobs import QueueName
from shared.service.settings import Settings
from shared.service.site import Site
from source_site.publishing.keys import create_keys, prepare_publisher_certificate
from source_site.site import SourceSettings, SourceSite
from target_site.site import TargetSettings, TargetSite

CONSOLE_ACTOR = "server console"
SITE_CLASSES: dict[str, type[Site]] = {"source": SourceSite, "target": TargetSite}


def load_settings(kind: str, data_directory: Path, **overrides: Any) -> Settings:
    """Load the settings of the site in `data_directory`. Overrides that are None are ignored."""
    explicit_overrides = {name: value for name, value in overrides.items() if value is not None}
    return (SourceSettings if kind == "source" else TargetSettings).from_directory(
        data_directory, **explicit_overrides
    )


def open_site(settings: Settings) -> Site:
    """Open the source or target site that `settings` describes."""
    return SourceSite(settings) if isinstance(settings, SourceSettings) else TargetSite(settings)


def create_site(
    kind: str, data_directory: Path, certificate: tuple[Path, Path] | None = None, **overrides: Any
) -> str:
    """Create the data directory, persist `overrides` in it, and return the first admin token.

    `certificate` is the `(certificate, key)` pair of PEM files for a source's publisher.
    """
    settings = load_settings(kind, data_directory, **overrides)
    pem = None
    if isinstance(settings, SourceSettings):
        pem = prepare_publisher_certificate(settings, certificate)
        validate_bind_address(settings.publisher_host, pem is not None, settings.behind_proxy)
    persisted_settings = {
        name: getattr(settings, name) for name, value in overrides.items() if value is not None
    }
    with create_data_directory(settings.data, kind, persisted_settings), open_site(settings) as site:
        require_unused_database(site)
        if isinstance(site, SourceSite):
            create_keys(site, pem)
    with open_site(settings) as site:
        with site.db.write() as session:
            audit.record_entry(session, CONSOLE_ACTOR, "made the site", "site")
            write_watermark(site, session)
        return issue_admin_token(site)


def issue_admin_token(site: Site) -> str:
    return tokens.issue_console_token(site, CONSOLE_ACTOR).secret


def serve_site(settings: Settings, api_only: bool) -> None:
    """Serve the API. Unless `api_only`, also supervise a worker and the site's other processes."""
    site = _initialise_process("api", settings)
    certificate = ensure_api_certificate(settings)
    validate_bind_address(settings.host, certificate is not None, settings.behind_proxy)
    child_commands = ["worker"]
    if isinstance(site, SourceSite):
        from source_site.app import create_app as source_app

        app = source_app(site)
        child_commands.append("publisher")
    elif isinstance(site, TargetSite):
        from target_site.app import create_app as target_app

        app = target_app(site)
        child_commands.append("inference")
        if site.settings.dicom_senders:
            child_commands.append("listener")
    gc.freeze()  # Exclude imported modules from full collections, which would stall requests.
    with supervise_commands(
        []
        if api_only
        else [[site.kind, process_kind, "--data", str(site.data)] for process_kind in child_commands]
    ):
        serve_app(app, settings.host, settings.port, certificate, settings.tls_key, settings.behind_proxy)


def run_worker(settings: Settings, queues: Sequence[QueueName]) -> None:
    """Process jobs from `queues` until the process is terminated."""
    from shared.service import worker

    worker.run_worker(_initialise_process("worker", settings), queues)


def create_inference_handler(data_directory: Path) -> Callable[[bytes], bytes]:
    """Open the target site in `data_directory`, and return the request handler of its inference process."""
    from target_site.prompting.engine import start_engine

    site = _initialise_process("inference", load_settings("target", data_directory))
    assert isinstance(site, TargetSite)
    engine = start_engine(site)
    gc.freeze()  # A full collection of torch's objects would stall a click.
    return engine.handle_message


def run_listener(settings: Settings) -> None:
    """Receive DICOM instances at a target until the process is terminated."""
    from target_site.routing import listener

    site = _initialise_process("listener", settings)
    assert isinstance(site, TargetSite)
    listener.run_listener(site)


def _initialise_process(process_kind: str, settings: Settings) -> Site:
    configure_logging(process_kind, settings)
    os.umask(0o077)
    site = open_site(settings)
    # Uploads and extracted archives are patient data, so keep them out of the system's temporary directory.
    tempfile.tempdir = str(site.temporary_directory)
    return site
