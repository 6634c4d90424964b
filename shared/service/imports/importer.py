"""Import of cases from files. Each case is stored atomically or rejected with a cause."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.acquisition_terms import normalise_sequence
from shared.core.base_models import Name
from shared.core.errors import ConflictError, ForbiddenError, InvalidInputError, SfadaError
from shared.core.filesystem import atomic_directory, remove_directory
from shared.core.identifiers import generate_id
from shared.imaging.ingest.approval import describe_contour_choice, select_approved_contours
from shared.imaging.ingest.candidates import DiscoveryResult, ImportCandidate
from shared.imaging.ingest.label_inference import infer_candidate_labels
from shared.imaging.model.contours import Contours
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan, save_scan
from shared.learning.config.context import Progress
from shared.service import audit
from shared.service.cases import labels, segmentations
from shared.service.cases.annotations import Submission
from shared.service.cases.case_filters import IMPORT_ACTION
from shared.service.cases.exported_contours import reject_exported_contour
from shared.service.cases.tasks import resolve_task_id
from shared.service.imports.commissioning import extend_membership
from shared.service.imports.image_repair import reorient_scan, repair_image
from shared.service.imports.import_choices import (
    add_contour_choices,
    add_structure_choices,
    choose_series,
    find_unmatched_names,
)
from shared.service.jobs.attempt import Attempt, JobAbortedError
from shared.service.maintenance.orphan_cleanup import advance_watermark
from shared.service.maintenance.stored_files import compute_image_digests, record_digests
from shared.service.schemas.cases import (
    ImportChoices,
    ImportedCase,
    ImportOptions,
    ImportReport,
    RejectedCase,
)
from shared.service.site import Site
from shared.service.storage.disk_reserve import require_free_space
from shared.service.storage.tables import CaseRow

NAME_ADAPTER = TypeAdapter[str](Name)


def resolve_import_path(site: Site, directory: str) -> Path:
    """Resolve `directory` against the import root. Raise if it is outside the root or unreadable."""
    root = site.settings.import_root
    if root is None:
        raise ForbiddenError(
            "Directory imports are disabled. Set SFADA_IMPORT_ROOT on the server, or upload the files."
        )
    try:
        path = (root / directory).resolve()
        if not path.is_relative_to(root.resolve()):
            raise ForbiddenError("The directory is outside the site's import root.")
        path.stat()
    except OSError, RuntimeError:
        raise InvalidInputError(
            "The directory is not under the site's import root, or cannot be read."
        ) from None
    return path


def import_candidates(
    site: Site,
    actor: str,
    discovery: DiscoveryResult,
    options: ImportOptions,
    choices: ImportChoices | None = None,
    attempt: Attempt | None = None,
) -> ImportReport:
    """Import the candidates that `options` select, each in its own transaction.

    `choices` is populated even if an error is raised. A cancelled `attempt` commits no further case.
    """
    if options.commissioning and site.kind != "target":
        raise InvalidInputError("Only a target site has a commissioning set. Import without `commissioning`.")
    choices = choices or ImportChoices()
    with site.db.read() as session:
        task_id = resolve_task_id(session, options.task)
    candidates = choose_series(site, discovery, options, choices)
    if options.split:
        split_names = set(getattr(discovery, options.split))
        if not split_names:
            raise InvalidInputError(f"There is no dataset.json with cases under '{options.split}'.")
        candidates = [candidate for candidate in candidates if candidate.name in split_names]
    if options.patient and len(candidates) > 1:
        raise InvalidInputError(
            f"A patient ID applies to one case, but the import has {len(candidates)}. Use dataset.json."
        )
    if options.contour_series and options.contours is False:
        raise InvalidInputError(
            "contour_series names contours to import, but contours is false. Set only one of them."
        )
    contours_by_default = site.imports_define_labels or options.commissioning or bool(options.contour_series)
    with_contours = contours_by_default if options.contours is None else options.contours
    importer = _Importer(
        site,
        actor,
        task_id,
        options.patient,
        options.sequence or discovery.sequence,
        _resolve_labels(site, task_id, discovery, candidates, choices) if with_contours else None,
        choices,
        attempt,
        options.commissioning,
    )
    report = ImportReport(
        cases=[],
        refused=[RejectedCase(name=name, cause=cause) for name, cause in discovery.problems],
        notes=discovery.notes,
        with_contours=with_contours,
        choices=choices,
    )
    for index, candidate in enumerate(candidates):
        if attempt:
            attempt.report_progress(Progress("Importing cases", index / len(candidates)))
        try:
            report.cases.append(importer.import_candidate(candidate))
        except SfadaError as error:
            if len(candidates) == 1 and not report.refused:
                raise
            report.refused.append(RejectedCase(name=candidate.name, cause=str(error)))
    return report


def require_cases(report: ImportReport) -> ImportReport:
    """Return `report`, or raise `InvalidInputError` with its causes if it has no imported case."""
    if not report.cases:
        causes = " ".join(f"{rejected.name}: {rejected.cause}" for rejected in report.refused)
        raise InvalidInputError(f"No case was imported. {causes or 'No image was found.'}")
    return report


def _resolve_labels(
    site: Site,
    task_id: str,
    discovery: DiscoveryResult,
    candidates: Sequence[ImportCandidate],
    choices: ImportChoices,
) -> list[Label]:
    """Return the labels to match contours to: the data set's, else the site's, else inferred ones."""
    with site.db.read() as session:
        site_labels = labels.get_site_labels(session, task_id)
        try:
            site_labels = (
                labels.map_to_site_labels(site, session, task_id, discovery.labels)
                if discovery.labels
                else site_labels
            )
        except ConflictError:
            unmatched_labels = (
                label
                for label in discovery.labels
                if labels.find_label_index(label.name, site_labels) is None
            )
            add_structure_choices(choices, (label.name for label in unmatched_labels))
            raise
    if site_labels or not site.imports_define_labels:
        return site_labels
    return infer_candidate_labels(candidates)


@dataclass(frozen=True)
class _Importer:
    site: Site
    actor: str
    task_id: str
    patient: str | None
    sequence: str | None
    labels: list[Label] | None  # None disables the import of contours
    choices: ImportChoices
    attempt: Attempt | None
    is_commissioning: bool

    def import_candidate(self, candidate: ImportCandidate) -> ImportedCase:
        """Store `candidate` as a new case, or add its contours to the case with the same image digest."""
        scan = candidate.read_scan()
        digest = scan.compute_digest()
        if self.patient and scan.patient_id and self.patient != scan.patient_id:
            raise ConflictError("The files contain another patient ID than the `patient` option.")
        patient = self.patient or candidate.patient or scan.patient_id
        with self.site.db.read() as session:
            existing_case = _find_case_by_digest(session, self.task_id, digest)
        is_repaired = False
        if existing_case is not None:
            if existing_case.channel_names not in ((), scan.channel_names):
                raise ConflictError(
                    f"The same images are already {existing_case.id}, with the channels "
                    f"{', '.join(existing_case.channel_names)}. To rename them, delete that case first."
                )
            scan = reorient_scan(scan, existing_case.grid)
            is_repaired = repair_image(self.site, self.actor, existing_case.id, scan)
        submissions = self._create_submissions(candidate, scan, existing_case)
        case_id = generate_id("case", prefix=digest[:6])
        case = None
        try:
            file_digests = {}
            if existing_case is None:
                require_free_space(self.site.data, sum(channel.nbytes for channel in scan.channels))
                with atomic_directory(self.site.get_case_directory(case_id)) as directory:
                    save_scan(scan, directory)
                file_digests = compute_image_digests(self.site, case_id)
            with self.site.db.write() as session:
                if self.attempt:
                    self.attempt.get_running_job(session)
                case_row = _find_case_by_digest(session, self.task_id, digest)
                if case_row is None and existing_case is not None:
                    raise ConflictError("The case was deleted while it was being imported again.")
                if case_row is None:
                    case_row = self._add_case(session, case_id, candidate, patient, scan, digest)
                    record_digests(self.site, session, file_digests)
                elif patient not in (None, candidate.name, case_row.patient):
                    self._assign_patient(session, case_row, str(patient))
                case_row.is_routed = case_row.is_routed and candidate.is_routed
                self._set_acquisition(case_row, scan)
                extend_membership(session, self.actor, case_row, self.is_commissioning)
                annotation_rows = [
                    submission.append_version(self.site, session, case_row) for submission in submissions
                ]
                if annotation_rows and self.labels:
                    labels.add_missing_labels(session, self.task_id, self.labels)
            case = case_row
        except SfadaError, OSError, JobAbortedError:
            # After any other error the commit may have succeeded, so the directory must remain.
            remove_directory(self.site.get_case_directory(case_id))
            raise
        if case.id == case_id:
            advance_watermark(self.site)
        else:
            remove_directory(self.site.get_case_directory(case_id))
        notes = [*scan.notes, *(note for annotation in annotation_rows for note in annotation.notes)]
        if is_repaired:
            notes.append("The stored image was missing or corrupt, and was repaired.")
        return ImportedCase(
            id=case.id, name=case.name, new=case.id == case_id, annotated=bool(annotation_rows), notes=notes
        )

    def _set_acquisition(self, case: CaseRow, scan: Scan) -> None:
        """Use the stated sequence, else the stored one, else the one derived from the tags."""
        case.body_part = case.body_part or scan.body_part
        case.scanner, case.protocol = case.scanner or scan.scanner, case.protocol or scan.protocol
        stated = self.sequence or (scan.channel_names[0] if len(scan.channel_names) == 1 else None)
        case.sequence = _validate_name("sequence", stated) if stated else case.sequence or scan.sequence
        sequence_key, implied_contrast = normalise_sequence(case.sequence or "")
        derived_contrast = (scan.contrast or case.contrast) if sequence_key == "t1" else None
        case.contrast = implied_contrast or derived_contrast

    def _assign_patient(self, session: Session, case: CaseRow, patient: str) -> None:
        """Set the patient ID of a case that has no stated one, in every task that has its image."""
        if case.patient_stated and case.patient != case.name:
            raise ConflictError(f"The same image is already {case.id}, which belongs to another patient.")
        for row in session.scalars(select(CaseRow).filter_by(digest=case.digest)).all():
            row.patient, row.patient_stated = _validate_name("patient ID", patient), True
            audit.record_entry(session, self.actor, "named patient", row.id)
            extend_membership(session, self.actor, row, is_requested=False)

    def _create_submissions(
        self, candidate: ImportCandidate, scan: Scan, existing_case: CaseRow | None
    ) -> list[Submission]:
        """Return one submission per usable contour file. Raise if none is usable or if two conflict."""
        if self.labels is None:
            return []
        contour_sets = select_approved_contours(candidate.read_contours(), self.labels)
        if (
            not contour_sets
            and existing_case is None
            and self.site.imports_define_labels
            and not candidate.allow_missing_contours
        ):
            cause = "No contour was found for this image. To import it without one, turn contours off."
            raise InvalidInputError(" ".join([cause, *candidate.unused_contour_notes]))
        parsed_segmentations, errors = [], []
        for contours in contour_sets:
            add_structure_choices(self.choices, find_unmatched_names(contours, self.labels))
            try:
                parsed_segmentations.append(
                    self._create_segmentation(contours, candidate, scan, existing_case)
                )
            except SfadaError as error:
                errors.append(error)
        if errors and not parsed_segmentations:
            raise errors[0]
        for first, second in itertools.combinations(parsed_segmentations, 2):
            if (first.reviewed & second.reviewed).any() and (first.classes != second.classes).any():
                add_contour_choices(self.choices, candidate)
                raise InvalidInputError(
                    "Several contour files draw the same structure differently on this image. "
                    + describe_contour_choice(contour_sets)
                )
        for segmentation in parsed_segmentations[:1]:
            segmentation.notes.extend(f"Another contour file was skipped: {error}" for error in errors)
        return [Submission(segmentation, self.actor, "import") for segmentation in parsed_segmentations]

    def _create_segmentation(
        self, contours: Contours, candidate: ImportCandidate, scan: Scan, existing_case: CaseRow | None
    ) -> segmentations.Segmentation:
        segmentations.reject_unedited_prediction(contours)
        # An exported image also embeds its case ID, so an exported pair can be imported at another site.
        if contours.case_id != (scan.case_id or segmentations.parse_case_id(candidate.name)):
            segmentations.require_matching_case(existing_case.id if existing_case else None, contours)
        segmentation = segmentations.create_segmentation(
            contours, scan, self.labels or [], candidate.registrations
        )
        reject_exported_contour(
            self.site, existing_case.id if existing_case else None, contours, segmentation, scan.grid
        )
        return segmentation

    def _add_case(
        self,
        session: Session,
        case_id: str,
        candidate: ImportCandidate,
        patient: str | None,
        scan: Scan,
        digest: str,
    ) -> CaseRow:
        name = _find_unused_name(session, _validate_name("name", candidate.name))
        case = CaseRow(
            id=case_id,
            task_id=self.task_id,
            name=name,
            patient=_validate_name("patient ID", patient or name),
            patient_stated=patient is not None,
            digest=digest,
            grid=scan.grid,
            plane=scan.grid.plane,
            channel_names=scan.channel_names if scan.extra_channels else (),
            modality=scan.modality or candidate.modality,
            description=scan.description,
            study_date=scan.study_date,
            series_uid=scan.series_uid,
            frame_of_reference=scan.frame_of_reference,
            is_routed=candidate.is_routed,
        )
        if other_task_case := session.scalar(select(CaseRow).filter_by(digest=digest)):
            if patient not in (None, candidate.name, other_task_case.patient):
                self._assign_patient(session, other_task_case, str(patient))
            case.patient, case.patient_stated = other_task_case.patient, other_task_case.patient_stated
        session.add(case)
        audit.record_entry(
            session, self.actor, IMPORT_ACTION, case.id, self.attempt.job_id if self.attempt else ""
        )
        return case


def _find_case_by_digest(session: Session, task_id: str, digest: str) -> CaseRow | None:
    return session.scalar(select(CaseRow).filter_by(digest=digest, task_id=task_id))


def _find_unused_name(session: Session, name: str) -> str:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(
        option for option in names if not session.scalar(select(CaseRow.id).where(CaseRow.name == option))
    )


def _validate_name(field_name: str, text: str) -> str:
    try:
        return NAME_ADAPTER.validate_python(text)
    except ValidationError:
        raise InvalidInputError(f"A case's {field_name} must be one line of 1 to 200 characters.") from None
