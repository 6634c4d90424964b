"""Selection of a run's spooled series: the case's sequences, the planning CT and registrations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.imaging.dicom.file_index import DicomIndex, index_dicom_files
from shared.imaging.dicom.series import Series
from shared.imaging.ingest.alignment import find_registration_matrix
from shared.imaging.model.contours import Registration
from shared.imaging.model.scan import Scan
from shared.service.integrity import verify_files
from shared.service.storage.database import get_row
from target_site.routing.rules import match_description, match_series
from target_site.site import TargetSite
from target_site.spool.schemas import OutputOptions, Rule
from target_site.spool.storage import list_instance_files
from target_site.spool.tables import SpooledSeries


class MissingInputError(ConflictError):
    """A series that is required has not arrived yet."""


def list_complete_series(session: Session, patient: str, modality: str) -> Sequence[SpooledSeries]:
    """Return the patient's complete series of `modality`, oldest first."""
    query = select(SpooledSeries).filter_by(patient=patient, modality=modality, state="complete")
    return session.scalars(query.order_by(SpooledSeries.created)).all()


def select_case_series(session: Session, rule: Rule, reference: SpooledSeries) -> list[SpooledSeries]:
    """Return `reference` and, for each further description of `rule`, the study's latest match."""
    selected = [reference]
    study_series = [
        series
        for series in list_complete_series(session, reference.patient, rule.modality)
        if series.study_uid == reference.study_uid
    ]
    for pattern in rule.descriptions[1:]:
        matches = [
            item for item in study_series if item not in selected and match_series(rule, item, pattern)
        ]
        if not matches:
            raise MissingInputError(f'The study has no complete series that matches "{pattern}" yet.')
        selected.append(matches[-1])
    return selected


def _get_verified_paths(site: TargetSite, series: Sequence[SpooledSeries]) -> list[Path]:
    with site.db.read() as session:
        files = [file for item in series for file in list_instance_files(site, session, item.id)]
    verify_files(site, files)
    return [file.path for file in files]


@contextmanager
def link_series_files(site: TargetSite, series: Sequence[SpooledSeries]) -> Iterator[Path]:
    """Yield a directory of symbolic links to a snapshot of the instances of `series`."""
    with site.create_scratch_directory() as directory:
        for path in _get_verified_paths(site, series):
            (directory / path.name).symlink_to(path)
        yield directory


def _index_series(site: TargetSite, series: Sequence[SpooledSeries]) -> DicomIndex:
    return index_dicom_files(_get_verified_paths(site, series))


def load_planning_inputs(
    site: TargetSite, image: Scan, options: OutputOptions, ct_id: str | None = None
) -> tuple[Scan, list[Registration]]:
    """Return the planning CT for `image`, and the registrations that were received for its patient.

    `ct_id` names the CT's received series. Without it, exactly one CT must fit `options` or, if several do,
    exactly one of them must be registered to `image`.
    """
    if not image.patient_id:
        raise ConflictError("The image has no PatientID, so no planning CT can be matched to it.")
    with site.db.read() as session:
        registration_series = list_complete_series(session, image.patient_id, "REG")
        ct_series = list_complete_series(session, image.patient_id, "CT")
        if ct_id and get_row(session, SpooledSeries, ct_id) not in ct_series:
            raise ConflictError(f"{ct_id} is not a complete CT series of the case's patient.")
        if not ct_id:
            _require_no_incomplete_ct(session, image, options)
    registration_index = _index_series(site, registration_series)
    if registration_index.damaged_count:
        raise ConflictError("A REG series of the patient cannot be read. Send it again, or delete it.")
    registrations = [item for item in registration_index.registrations if not item.is_automatic]
    volumes = [
        (series, volume)
        for series in ct_series
        if (series.id == ct_id if ct_id else _is_eligible_ct(series, image, options))
        for volume in _index_series(site, [series]).series
    ]
    if not volumes:
        raise MissingInputError(
            f'No complete CT that matches "{options.ct_description}" has arrived from within '
            f"{options.max_ct_days} days of the image."
        )
    registered = [item for item in volumes if _is_registered(item[0], image, registrations)]
    if options.require_registration and not registered:
        raise MissingInputError("No REG object that links the image to the planning CT has arrived.")
    return _get_only_volume(registered or volumes).read_scan(), registrations


def _require_no_incomplete_ct(session: Session, image: Scan, options: OutputOptions) -> None:
    """Raise `MissingInputError` if an incomplete series could be the planning CT."""
    query = select(SpooledSeries).filter_by(patient=image.patient_id, modality="CT")
    for series in session.scalars(query.where(SpooledSeries.state != "complete")):
        if _is_eligible_ct(series, image, options):
            raise MissingInputError(
                f"{series.id} could be the planning CT, but is incomplete. Send it again, or delete it."
            )


def _is_eligible_ct(series: SpooledSeries, image: Scan, options: OutputOptions) -> bool:
    try:
        interval = date.fromisoformat(series.study_date or "") - date.fromisoformat(image.study_date or "")
    except ValueError:  # an anonymiser removed a date
        is_recent = True
    else:
        is_recent = abs(interval.days) <= options.max_ct_days
    return is_recent and match_description(series, options.ct_description)


def _is_registered(series: SpooledSeries, image: Scan, registrations: list[Registration]) -> bool:
    frame = series.frame_of_reference
    return (
        frame == image.frame_of_reference or find_registration_matrix(frame, image, registrations) is not None
    )


def _get_only_volume(volumes: list[tuple[SpooledSeries, Series]]) -> Series:
    if len(volumes) > 1:
        names = ", ".join(f'{series.id} ("{volume.description or ""}")' for series, volume in volumes)
        raise ConflictError(
            f"Several CT series could be the planning CT: {names}. Narrow ct_description, delete the others "
            "from the spool, or send the contour with `ct` set to one of them."
        )
    return volumes[0][1]
