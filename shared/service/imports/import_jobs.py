"""Job handlers that import cases from a server directory or a PACS, and search the PACS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from shared.core.errors import ConflictError, SfadaError
from shared.imaging.dicom.pairing import PairingOptions
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.pacs.auth import ClientCredentials, TokenFile
from shared.imaging.pacs.client import Pacs
from shared.learning.config.context import Progress
from shared.service.cases.tasks import resolve_task_id
from shared.service.imports.import_choices import resolve_channels
from shared.service.imports.importer import require_cases, resolve_import_path
from shared.service.imports.returned_contours import import_discovery
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import (
    ImportChoices,
    ImportFailure,
    ImportOptions,
    ImportReport,
    RejectedCase,
)
from shared.service.schemas.jobs import (
    ImportDirectory,
    ImportFromPacs,
    JobRequest,
    PacsSearchResult,
    PacsSeriesId,
    SearchPacs,
    SeriesInfo,
)
from shared.service.settings import Settings
from shared.service.site import Site


def create_pacs_client(site: Site) -> Pacs:
    """Create a client from the site's PACS settings. Raise `ConflictError` if `pacs_url` is unset."""
    settings = site.settings
    if settings.pacs_url is None:
        raise ConflictError("No PACS is configured. Set SFADA_PACS_URL on the server.")
    return Pacs(
        settings.pacs_url,
        username=settings.pacs_username,
        password=settings.pacs_password.get_secret_value() if settings.pacs_password else None,
        token=settings.pacs_token.get_secret_value() if settings.pacs_token else None,
        ca_file=settings.pacs_ca_file,
        timeout=settings.pacs_timeout_seconds,
        auth=_create_pacs_auth(settings),
    )


def _create_pacs_auth(settings: Settings) -> ClientCredentials | TokenFile | None:
    if settings.pacs_oauth_token_url and settings.pacs_oauth_client_id and settings.pacs_oauth_client_secret:
        return ClientCredentials(
            settings.pacs_oauth_token_url,
            settings.pacs_oauth_client_id,
            settings.pacs_oauth_client_secret.get_secret_value(),
            settings.pacs_oauth_scope,
            settings.pacs_ca_file,
            settings.pacs_timeout_seconds,
        )
    return TokenFile(settings.pacs_token_file) if settings.pacs_token_file else None


def validate_import_directory(site: Site, request: ImportDirectory) -> None:
    """Require a directory under the site's import root, and an unambiguous task."""
    resolve_import_path(site, request.folder)
    with site.db.read() as session:
        resolve_task_id(session, request.task)


def validate_pacs_import(site: Site, request: ImportFromPacs) -> None:
    """Require a configured PACS and an unambiguous task."""
    validate_pacs_request(site, request)
    with site.db.read() as session:
        resolve_task_id(session, request.task)


def validate_pacs_request(site: Site, request: JobRequest) -> None:
    """Require a configured PACS."""
    create_pacs_client(site)


@contextmanager
def _collect_choices(attempt: Attempt) -> Iterator[ImportChoices]:
    """Yield the choices of an import. If it is rejected, store them as the failed job's result."""
    choices = ImportChoices()
    try:
        yield choices
    except SfadaError:
        if not choices.is_empty:
            with attempt.begin_write() as (_, job):
                job.result = ImportFailure(choices=choices).model_dump(mode="json")
        raise


def import_directory(site: Site, attempt: Attempt) -> None:
    """Run an `import` job, and store its `ImportReport` as the result."""
    request = ImportDirectory.model_validate(attempt.request)
    attempt.report_progress(Progress("Scanning the directory", 0))
    directory = resolve_import_path(site, request.folder)
    with (
        _collect_choices(attempt) as choices,
        discover_cases(
            directory,
            site.settings.import_root,
            PairingOptions(request.contour_series, allows_missing_images=True),
        ) as discovery,
    ):
        report = require_cases(import_discovery(site, attempt.author, discovery, request, choices, attempt))
    attempt.commit_result(lambda _: report)


def search_pacs(site: Site, attempt: Attempt) -> None:
    """Run a `pacs-search` job, and store the matching series as the result."""
    request = SearchPacs.model_validate(attempt.request)
    attempt.report_progress(Progress("Searching the PACS", 0))
    series = create_pacs_client(site).search_series(**request.model_dump(exclude={"kind"}))
    attempt.commit_result(
        lambda _: PacsSearchResult(series=[SeriesInfo.model_validate(item) for item in series])
    )


def import_from_pacs(site: Site, attempt: Attempt) -> None:
    """Run a `pacs-import` job, and store its `ImportReport` as the result."""
    request = ImportFromPacs.model_validate(attempt.request)
    pacs = create_pacs_client(site)
    pacs.check_contour_series(request.contour_series)
    with _collect_choices(attempt) as choices:
        report = require_cases(_import_all_pacs_series(site, attempt, pacs, request, choices))
    attempt.commit_result(lambda _: report)


def _import_all_pacs_series(
    site: Site, attempt: Attempt, pacs: Pacs, request: ImportFromPacs, choices: ImportChoices
) -> ImportReport:
    report = ImportReport(cases=[], refused=[], choices=choices)
    batches = _batch_pacs_series(site, request)
    for index, series in enumerate(batches):
        progress_callback = partial(
            attempt.report_progress, Progress("Fetching from the PACS", index / len(batches))
        )
        progress_callback()
        try:
            series_report = _import_pacs_series(
                site, attempt, pacs, request, series, choices, progress_callback
            )
        except SfadaError as error:
            report.refused += [RejectedCase(name=item.series_uid, cause=str(error)) for item in series]
        else:
            report.cases += series_report.cases
            report.refused += series_report.refused
            report.notes += series_report.notes
            report.with_contours = series_report.with_contours
    choices.series.clear()  # these can only be volumes, which a PACS import selects by `description`
    return report


def _batch_pacs_series(site: Site, request: ImportFromPacs) -> list[list[PacsSeriesId]]:
    """Return the series that are imported together: those of one study if cases have several channels."""
    if not resolve_channels(site, _create_import_options(request, request.series))[0]:
        return [[series] for series in request.series]
    series_by_study: dict[str, list[PacsSeriesId]] = {}
    for series in request.series:
        series_by_study.setdefault(series.study_uid, []).append(series)
    return list(series_by_study.values())


def _create_import_options(request: ImportFromPacs, series: list[PacsSeriesId]) -> ImportOptions:
    fields = request.model_dump(include=set(ImportOptions.model_fields) - {"series"})
    return ImportOptions(series=[item.series_uid for item in series], **fields)


def _import_pacs_series(
    site: Site,
    attempt: Attempt,
    pacs: Pacs,
    request: ImportFromPacs,
    series: list[PacsSeriesId],
    choices: ImportChoices,
    progress_callback: Callable[[], None],
) -> ImportReport:
    with site.create_scratch_directory() as directory:
        results = [
            pacs.fetch_series(
                item.study_uid,
                item.series_uid,
                directory,
                lambda _: progress_callback(),
                request.contour_series,
            )
            for item in series
        ]
        modalities = {uid: name for result in results for uid, name in result.modality_by_series_uid.items()}
        failures = list(dict.fromkeys(failure for result in results for failure in result.failures))
        contour_series = [uid for uid in request.contour_series if uid in modalities]
        options = _create_import_options(request, series).model_copy(
            update={"contour_series": contour_series}
        )
        pairing_options = PairingOptions(
            contour_series, modalities, pacs.find_series_by_instances, allows_missing_images=True
        )
        with discover_cases(directory, pairing_options=pairing_options) as discovery:
            discovery.problems += failures
            for candidate in discovery.candidates:
                candidate.allow_missing_contours = discovery.has_unreadable_files or bool(failures)
            return import_discovery(site, attempt.author, discovery, options, choices, attempt)
