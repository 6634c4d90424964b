"""Selection of the cases and labels that a source trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.imaging.ingest.matching import format_names
from shared.imaging.model.labels import Label
from shared.learning.config import cases as learning
from shared.release.manifest import MIN_PATIENTS_PER_REFERENCE, Acquisition, LabelEntry
from shared.service.cases import annotations
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.labels import find_label_index, get_site_labels
from shared.service.cases.learning_cases import create_learning_case
from shared.service.cases.records import get_all_cases, get_exclusion_reason
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.tables import FIRST_TASK_ID, CaseRow
from source_site.patients import get_patient_key
from source_site.site import SourceSite
from source_site.tables import Release

# The minimum for one reference vector, plus one validation patient.
MIN_PATIENTS = MIN_PATIENTS_PER_REFERENCE + 1


@dataclass(frozen=True)
class Cohort:
    """The training cases, their labels and majority acquisition, and the excluded cases."""

    cases: list[CaseRow]
    labels: list[Label]
    acquisition: Acquisition
    excluded_cases: list[RejectedCase]


def get_learning_cases(site: SourceSite, cohort: Cohort) -> list[learning.Case]:
    """Return the cohort's cases for training, grouped by `get_patient_key`."""
    return [
        replace(
            create_learning_case(site, case, cohort.labels, cohort.acquisition),
            patient=get_patient_key(case.patient),
        )
        for case in cohort.cases
    ]


def get_publishable_labels(session: Session, labels: list[Label]) -> list[LabelEntry]:
    """Return `labels` with only those aliases that were label names in a published release.

    Other aliases often come from one patient's file, and could identify that patient.
    """
    manifests = session.scalars(select(Release.manifest).where(Release.state != "draft"))
    published_names = {label.name for manifest in manifests for label in manifest.labels}
    return [
        LabelEntry(
            name=label.name,
            value=label.value,
            aliases=tuple(alias for alias in label.aliases if alias in published_names),
        )
        for label in labels
    ]


def find_corrupt_cases(site: SourceSite, attempt: Attempt) -> list[RejectedCase]:
    """Verify the files of the training cohort, and return the cases with corrupt files."""
    with site.db.read() as session:
        cases = select_training_cohort(site, session).cases
    return partition_cases(attempt, cases)[1]


def select_training_cohort(
    site: SourceSite, session: Session, corrupt_cases: Sequence[RejectedCase] = ()
) -> Cohort:
    """Select the annotated, intact cases of the majority acquisition, and their non-empty labels.

    Raise `ConflictError` if there are fewer than `MIN_PATIENTS` patients, or if every contour is empty.
    """
    cause_by_name = {case.name: case.cause for case in corrupt_cases}
    acquisition = site.get_expected_acquisition(session, FIRST_TASK_ID)
    cases, excluded_cases = [], []
    for case in get_all_cases(session):
        cause = (
            get_exclusion_reason(case, acquisition)
            if annotations.get_annotations_in_use(case)
            else "It has no contour."
        )
        if cause := cause or cause_by_name.get(case.name):
            excluded_cases.append(RejectedCase(name=case.name, cause=cause))
        else:
            cases.append(case)
    patient_count = len({get_patient_key(case.patient) for case in cases})
    if acquisition is None or patient_count < MIN_PATIENTS:
        raise ConflictError(
            f"Training needs contoured cases of at least {MIN_PATIENTS} patients, since each reference "
            f"must average {MIN_PATIENTS_PER_REFERENCE}. The site has {patient_count}, and excludes "
            f"{len(excluded_cases)} cases." + "".join(f" {case.cause}" for case in corrupt_cases[:1])
        )
    site_labels = get_site_labels(session, FIRST_TASK_ID)
    drawn_indices = {
        find_label_index(name, site_labels)
        for case in cases
        for row in annotations.get_annotations_in_use(case)
        for name in row.drawn
    }
    labels = [label for index, label in enumerate(site_labels) if index in drawn_indices]
    if not labels:
        raise ConflictError("Every contour is empty, so there is nothing to learn.")
    return Cohort(cases, labels, acquisition, excluded_cases)


def require_all_labels(session: Session, cohort: Cohort) -> None:
    """Raise `ConflictError` if a site label has no contour in `cohort`, since the release would lack it."""
    if empty_labels := [
        label for label in get_site_labels(session, FIRST_TASK_ID) if label not in cohort.labels
    ]:
        raise ConflictError(
            f"No training case has a contour of {format_names(empty_labels)}. Import contours for it, or "
            "remove the label with `sfada source label NAME --remove`."
        )
