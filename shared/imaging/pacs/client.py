"""Search, retrieve and store DICOM objects over DICOMweb (QIDO-RS, WADO-RS and STOW-RS)."""

import re
import secrets
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from shared.core.errors import InvalidInputError, NotFoundError, PacsError, TooLargeError
from shared.imaging.dicom.tags import format_iso_date, get_tag
from shared.imaging.model.labels import normalise_name
from shared.imaging.pacs.dicomweb import (
    DICOM_JSON,
    DicomWebServer,
    Match,
    check_status,
    query_all_pages,
    read_json,
    save_parts,
)

_UID_PATTERN = re.compile(r"[0-9]+(\.[0-9]+)+")
_INCLUDED_KEYWORDS = (
    "PatientID",
    "StudyDate",
    "StudyInstanceUID",
    "SeriesDescription",
    "NumberOfSeriesRelatedInstances",
)
_IMAGE_MODALITIES = ("MR", "CT", "PT")
_CONTOUR_MODALITIES = ("RTSTRUCT", "SEG")
_MAX_INSTANCE_QUERIES = 3
_MULTIPART_DICOM = 'multipart/related; type="application/dicom"'


@dataclass(frozen=True)
class PacsSeries:
    """One result of a series search."""

    study_uid: str
    series_uid: str
    patient_id: str | None
    study_date: str | None  # YYYY-MM-DD
    modality: str | None
    description: str | None
    instances: int | None


@dataclass(frozen=True)
class FetchResult:
    modality_by_series_uid: dict[str, str]  # every series of the study and the patient, fetched or not
    failures: list[tuple[str, str]]  # name and cause of each contour or registration series that failed


@dataclass(frozen=True)
class Pacs(DicomWebServer):
    """A client for the DICOMweb services of one PACS."""

    def search_series(
        self,
        patient_id: str | None = None,
        study_date: str | None = None,
        description: str | None = None,
        modality: str | None = "MR",
    ) -> list[PacsSeries]:
        """Return the series that match all given filters, sorted by patient ID and study date.

        `study_date` is YYYYMMDD or a range. `description` matches a substring, ignoring case and separators.
        """
        with self.open_client() as client:
            matches = _find_series(client, PatientID=patient_id, StudyDate=study_date, Modality=modality)
        # Case sensitivity is server-dependent, so descriptions are filtered on the client.
        matches = [
            series
            for series in matches
            if normalise_name(description or "") in normalise_name(series.description or "")
        ]
        return sorted(
            matches, key=lambda series: (series.patient_id or "", series.study_date or "", series.series_uid)
        )

    def check_contour_series(self, series_uids: Collection[str]) -> None:
        """Raise `NotFoundError` unless each of `series_uids` is an RTSTRUCT or SEG series in the PACS."""
        with self.open_client() as client:
            for series_uid in series_uids:
                matches = _find_series(client, SeriesInstanceUID=_validate_uid(series_uid))
                if not any(
                    match.series_uid == series_uid and match.modality in _CONTOUR_MODALITIES
                    for match in matches
                ):
                    raise NotFoundError(
                        f"contour_series: the PACS has no RTSTRUCT or SEG series {series_uid}."
                    )

    def find_series_by_instances(self, instance_uids: Sequence[str]) -> dict[str, str]:
        """Return the modality by UID of the series that contains `instance_uids`, or `{}` if none does.

        Only the first few well-formed UIDs are queried, because a PACS stores complete series.
        """
        included_fields = [
            ("includefield", f"{get_tag(keyword):08X}") for keyword in ("SeriesInstanceUID", "Modality")
        ]
        with self.open_client() as client:
            for instance_uid in list(filter(_UID_PATTERN.fullmatch, instance_uids))[:_MAX_INSTANCE_QUERIES]:
                parameters = [("SOPInstanceUID", instance_uid), *included_fields]
                if matches := [
                    _parse_series(match, None)
                    for match in query_all_pages(client, "instances", parameters)
                    if _get_first_value(match, "SOPInstanceUID") == instance_uid
                ]:
                    return {series.series_uid: series.modality or "" for series in matches}
        return {}

    def fetch_series(
        self,
        study_uid: str,
        series_uid: str,
        directory: Path,
        progress_callback: Callable[[float], None] = lambda _: None,
        contour_series: Collection[str] = (),
    ) -> FetchResult:
        """Save the series under `directory`, with the contours and registrations that may apply to it.

        If the image series or one of `contour_series` fails, nothing is saved. Any other failed series is
        listed in the result. `progress_callback` receives the completed fraction, and may raise to cancel.
        """
        failures: list[tuple[str, str]] = []
        with self.open_client() as client:
            matches = _find_series(client, study_uid, SeriesInstanceUID=_validate_uid(series_uid))
            image = next((series for series in matches if series.series_uid == series_uid), None)
            if image is None:
                raise NotFoundError("The PACS has no such series in that study.")
            known_series = _list_patient_series(client, image, failures)
        requested = [image, *_select_related_series(image, known_series, contour_series)]
        result = FetchResult({series.series_uid: series.modality or "" for series in known_series}, failures)
        total_count, received_count = sum(series.instances or 1 for series in requested), 0

        def report_file() -> None:
            nonlocal received_count
            progress_callback(min(received_count / total_count, 1.0))
            received_count += 1

        output_directory = directory / secrets.token_hex(8)
        try:
            for index, series in enumerate(requested):
                series_directory = output_directory / str(index)
                try:
                    with self.open_client() as client:
                        _retrieve_series(client, series, series_directory, report_file)
                except (PacsError, TooLargeError) as error:
                    if series is image or series.series_uid in contour_series:
                        raise
                    shutil.rmtree(series_directory, ignore_errors=True)
                    result.failures.append((f"{series.modality} series {series.series_uid}", str(error)))
        except BaseException:
            shutil.rmtree(output_directory, ignore_errors=True)
            raise
        return result

    def check_connection(self) -> None:
        """Search for a study that does not exist. Raise `PacsError` unless the PACS accepts the request."""
        with self.open_client() as client:
            query_all_pages(client, "studies", [("StudyInstanceUID", "2.25.0")])

    def store_instance(self, instance: bytes) -> None:
        """Upload the encoded DICOM `instance`. Raise `PacsError` unless the PACS confirms its storage."""
        boundary = secrets.token_hex(16)
        part_header = (
            f"--{boundary}\r\nContent-Type: application/dicom\r\nContent-Length: {len(instance)}\r\n\r\n"
        )
        body = b"".join([part_header.encode(), instance, f"\r\n--{boundary}--\r\n".encode()])
        headers = {"Content-Type": f"{_MULTIPART_DICOM}; boundary={boundary}", "Accept": DICOM_JSON}
        with (
            self.open_client() as client,
            client.stream("POST", "studies", content=body, headers=headers) as response,
        ):
            # After a 301, 302 or 303 the request is repeated as a GET, whose success stores nothing.
            if response.request.method != "POST":
                raise PacsError("The PACS redirected the upload. Configure the URL that it redirects to.")
            check_status(response, 200, 202, 409)
            result = read_json(response) if "json" in response.headers.get("Content-Type", "") else None
        # 202 means stored with a warning, or failed; only the list of stored instances distinguishes them.
        failure = _get_first_value(result, "FailedSOPSequence") or _get_first_value(
            result, "OtherFailuresSequence"
        )
        is_stored = _get_first_value(result, "ReferencedSOPSequence") or (
            response.status_code == 200 and _is_non_html(response)
        )
        if failure or not is_stored or response.status_code == 409:
            reason = _get_first_value(failure, "FailureReason")
            detail = (
                f"failure reason {reason:04X}H" if isinstance(reason, int) else f"HTTP {response.status_code}"
            )
            raise PacsError(f"The PACS did not confirm that it stored the contours ({detail}).")


def _is_non_html(response: httpx.Response) -> bool:
    """Return whether `response` is not HTML. A proxy's login page also has status 200."""
    return "html" not in response.headers.get("Content-Type", "")


def _get_first_value(match: Any, keyword: str) -> Any:
    element = match.get(f"{get_tag(keyword):08X}") if isinstance(match, dict) else None
    values = element.get("Value") if isinstance(element, dict) else None
    return values[0] if isinstance(values, list) and values else None


def _validate_uid(value: object) -> str:
    """Return `value` if it is a UID, and therefore safe in a URL path. Else raise `InvalidInputError`."""
    if not isinstance(value, str) or not _UID_PATTERN.fullmatch(value):
        raise InvalidInputError(
            "A study or series UID is missing, or contains characters other than digits and dots."
        )
    return value


def _parse_series(match: Match, study_uid: str | None) -> PacsSeries:
    def get_text(keyword: str) -> str | None:
        return str(_get_first_value(match, keyword) or "").strip() or None

    count = get_text("NumberOfSeriesRelatedInstances") or ""
    return PacsSeries(
        study_uid=study_uid or get_text("StudyInstanceUID") or "",
        series_uid=get_text("SeriesInstanceUID") or "",
        patient_id=get_text("PatientID"),
        study_date=format_iso_date(get_text("StudyDate")),
        modality=get_text("Modality"),
        description=get_text("SeriesDescription"),
        instances=int(count) if count.isdecimal() else None,
    )


def _find_series(
    client: httpx.Client, study_uid: str | None = None, **filters: str | None
) -> list[PacsSeries]:
    path = f"studies/{_validate_uid(study_uid)}/series" if study_uid is not None else "series"
    parameters = [(keyword, value) for keyword, value in filters.items() if value]
    parameters += [("includefield", f"{get_tag(keyword):08X}") for keyword in _INCLUDED_KEYWORDS]
    return [_parse_series(match, study_uid) for match in query_all_pages(client, path, parameters)]


def _list_patient_series(
    client: httpx.Client, image: PacsSeries, failures: list[tuple[str, str]]
) -> list[PacsSeries]:
    """Return the series of the study and the patient of `image`, and append failed searches to `failures`.

    One damaged instance can fail a whole search (Orthanc returns 500), so a failed search is repeated for
    each modality. Pairing needs the complete list of image series; without it the result is empty.
    """

    def find_series(modality: str | None) -> list[PacsSeries]:
        matches = (
            _find_series(client, PatientID=image.patient_id, Modality=modality) if image.patient_id else []
        )
        matches = [series for series in matches if series.patient_id == image.patient_id]
        matches += _find_series(client, image.study_uid, Modality=modality)
        return list({series.series_uid: series for series in matches}.values())

    with suppress(PacsError):
        return find_series(None)
    patient_series = []
    for modality in (*_IMAGE_MODALITIES, *_CONTOUR_MODALITIES, "REG"):
        try:
            patient_series += [series for series in find_series(modality) if series.modality == modality]
        except PacsError as error:
            if modality in _IMAGE_MODALITIES:
                failures.append(
                    ("contours", f"The search for the patient's {modality} series failed. {error}")
                )
                return []
            failures.append((f"{modality} series", f"The search for them failed. {error}"))
    return patient_series


def _select_related_series(
    image: PacsSeries, patient_series: Collection[PacsSeries], contour_series: Collection[str]
) -> list[PacsSeries]:
    """Return the patient's registrations, and the contour series that may apply to `image`.

    A planning CT is usually in another study, so a registration makes every study's contours relevant.
    """
    registrations = [series for series in patient_series if series.modality == "REG"]
    contours = [series for series in patient_series if series.modality in _CONTOUR_MODALITIES]
    selected = [series for series in contours if series.series_uid in contour_series] or [
        series for series in contours if registrations or series.study_uid == image.study_uid
    ]
    return [series for series in selected + registrations if series.series_uid != image.series_uid]


def _retrieve_series(
    client: httpx.Client, series: PacsSeries, output_directory: Path, file_callback: Callable[[], None]
) -> None:
    path = f"studies/{_validate_uid(series.study_uid)}/series/{_validate_uid(series.series_uid)}"
    accept = f"{_MULTIPART_DICOM}; transfer-syntax=*"  # the stored syntax, to avoid lossy transcoding
    with client.stream("GET", path, headers={"Accept": accept}) as response:
        check_status(response, 200)
        file_count = save_parts(response, output_directory, file_callback)
    if file_count < (series.instances or 1):
        raise PacsError(f"The PACS sent {file_count} of the series' {series.instances} instances. Try again.")
