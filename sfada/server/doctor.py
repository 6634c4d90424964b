"""Diagnostic checks for `doctor`. Each check returns a status message, or raises an error or warning."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal
from urllib.parse import urlsplit

import torch

from sfada.server.launcher import open_site
from shared.core.cpu_limit import get_cpu_limit
from shared.core.errors import InvalidInputError, SfadaError
from shared.learning.config.device import select_device
from shared.net.certificates import read_certificate_expiry, verify_certificate_host
from shared.service import audit
from shared.service.jobs.readiness import list_workers, require_workers
from shared.service.maintenance.orphan_cleanup import is_database_current
from shared.service.maintenance.verification import verify_site
from shared.service.settings import Settings
from shared.service.site import Site
from shared.service.storage.tables import get_utc_now
from source_site.publishing.reopening import require_open_publisher
from source_site.site import SourceSite
from target_site.registry.models import get_active_models
from target_site.sources import connections, publisher_client
from target_site.sources.withdrawals import require_unblocked

GIB = 2**30
MIN_FREE_BYTES, RECOMMENDED_FREE_BYTES = 1 * GIB, 10 * GIB
MAX_BACKUP_AGE = timedelta(days=7)
CERTIFICATE_WARNING_PERIOD = timedelta(days=30)


class DiagnosticWarning(Exception):
    """A check found a problem that does not prevent the site from working."""


@dataclass(frozen=True)
class DiagnosticResult:
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


def run_diagnostics(settings: Settings) -> Iterator[DiagnosticResult]:
    """Run every check that applies to the site's kind, and yield the results."""
    yield _run_check("device", partial(_check_device, settings))
    yield _run_check("disk", partial(_check_disk, settings.data))
    try:
        site = open_site(settings)
    except (SfadaError, OSError) as error:
        yield DiagnosticResult("database", "failed", str(error))
        return
    with site:
        checks = {"database": _check_database, "workers": _check_workers, "backup": _check_backup_age}
        for name, check in checks.items():
            yield _run_check(name, partial(check, site))
        check_files = partial(_check_files, site, cache(partial(verify_site, site)))
        yield _run_check("cases", partial(check_files, "cases"))
        if settings.tls_certificate:
            yield _run_check("certificate", partial(_check_certificate_expiry, settings.tls_certificate))
        if isinstance(site, SourceSite):
            yield _run_check("releases", partial(check_files, "releases"))
            yield _run_check("publisher", partial(_check_publisher, site))
        else:
            yield _run_check("models", partial(check_files, "models", "releases"))
            yield _run_check("source", partial(_check_sources, site))
            yield _run_check("model", partial(_check_active_model, site))


def _run_check(name: str, check: Callable[[], str]) -> DiagnosticResult:
    try:
        return DiagnosticResult(name, "ok", check())
    except DiagnosticWarning as warning:
        return DiagnosticResult(name, "warning", str(warning))
    except (SfadaError, OSError, ValueError) as error:
        return DiagnosticResult(name, "failed", str(error))


def _check_device(settings: Settings) -> str:
    device = select_device(settings.device)
    try:
        # PyTorch may detect a GPU but have no kernels for its compute capability.
        torch.nn.Conv2d(1, 1, 3, device=device)(torch.ones(1, 1, 8, 8, device=device)).sum().item()
    except RuntimeError as error:
        raise InvalidInputError(f"PyTorch cannot compute on the {device}: {error}") from None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, with {gpu.total_memory / GIB:.0f} GiB"
    limit = f", under a limit of {cores} cores" if (cores := get_cpu_limit()) else ""
    return f"The CPU, with {torch.get_num_threads()} threads{limit}"


def _check_disk(data_directory: Path) -> str:
    with TemporaryFile(dir=data_directory, buffering=0) as file:
        file.write(b"written")
    free_bytes = shutil.disk_usage(data_directory).free
    detail = f"{free_bytes / GIB:.1f} GiB free"
    if free_bytes < RECOMMENDED_FREE_BYTES:
        raise (InvalidInputError if free_bytes < MIN_FREE_BYTES else DiagnosticWarning)(
            f"Only {detail}. Free up disk space in {data_directory}."
        )
    return detail


def _check_database(site: Site) -> str:
    with site.db.write() as session:
        if not is_database_current(site, session):
            raise InvalidInputError(
                "The database is older than the data directory, or belongs to another site."
            )
        dialect = session.connection().dialect
        return f"{dialect.name} {'.'.join(map(str, dialect.server_version_info or ()))}, writable"


def _check_files(site: Site, find_damaged_files: Callable[[], dict[Path, str]], *directory_names: str) -> str:
    """Raise an error that lists every corrupt file in the data directory's `directory_names`."""
    messages = [
        message
        for path, message in find_damaged_files().items()
        if path.relative_to(site.data).parts[0] in directory_names
    ]
    if messages:
        raise InvalidInputError(f"Missing or corrupt files: {len(messages)}. {' '.join(messages)}")
    return "Every file matches its digest"


def _check_workers(site: Site) -> str:
    workers = list_workers(site.db)
    live_workers = require_workers(workers, site.settings)
    detail = ", ".join(f"{worker.name} on {worker.device}" for worker in live_workers)
    if unresponsive := [worker.name for worker in workers if worker not in live_workers]:
        raise DiagnosticWarning(f"{detail}. No heartbeat from: {', '.join(unresponsive)}.")
    return detail


def _check_backup_age(site: Site) -> str:
    with site.db.read() as session:
        last_backup_time = audit.get_last_action_time(session, audit.BACKUP_ACTION)
    detail = (
        f"The last backup was created on {last_backup_time:%Y-%m-%d}"
        if last_backup_time
        else "No backup has been created"
    )
    if last_backup_time is None or get_utc_now() - last_backup_time > MAX_BACKUP_AGE:
        raise DiagnosticWarning(f"{detail}. Run `sfada {site.kind} backup`.")
    return detail


def _check_certificate_expiry(certificate: Path) -> str:
    expiry = read_certificate_expiry(certificate)
    detail = f"The certificate expires on {expiry:%Y-%m-%d}"
    if expiry < get_utc_now() + CERTIFICATE_WARNING_PERIOD:
        raise (InvalidInputError if expiry < get_utc_now() else DiagnosticWarning)(f"{detail}. Replace it.")
    return detail


def _check_publisher(site: SourceSite) -> str:
    require_open_publisher(site)
    url, certificate = site.settings.partners_url, site.settings.publisher_certificate
    if not certificate.exists():
        if url.startswith("https") and not site.settings.behind_proxy:
            raise InvalidInputError(f"{url} has no certificate. Run `sfada source replace-certificate`.")
        return f"The URL for partners is {url}"
    verify_certificate_host(urlsplit(url).hostname or "", certificate)
    return f"The URL for partners is {url}. {_check_certificate_expiry(certificate)}"


def _check_sources(site: Site) -> str:
    """Fetch each source's release list. A failure is an error only for the most recently connected source."""
    if not (sources := connections.list_sources(site)):
        raise DiagnosticWarning("The site has no source yet. Run `sfada target connect`.")
    results, failed_sources = [], []
    for source in sources:
        try:
            offers = publisher_client.PublisherClient(site, source, retry_delays=()).fetch_listings()
            offer_count = sum(not offer.withdrawn for offer in offers)
            results.append(f"{source.invitation.url} offers {offer_count} releases")
        except SfadaError as error:
            results.append(f"{source.id}: {error}")
            failed_sources.append(source)
    if failed_sources:
        raise (InvalidInputError if sources[0] in failed_sources else DiagnosticWarning)("; ".join(results))
    return "; ".join(results)


def _check_active_model(site: Site) -> str:
    with site.db.read() as session:
        active_models = get_active_models(session)
        for model in active_models:
            require_unblocked(model, override=False)
        if overrides := [
            f"{model.id} is active by override. The source has withdrawn {model.release_id}."
            for model in active_models
            if model.release.withdrawn
        ]:
            raise DiagnosticWarning(" ".join(overrides))
        return "; ".join(f"{model.id} is active" for model in active_models) or "No model is active"
