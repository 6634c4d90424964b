"""Import of the structure sets that a planning system returns for stored cases."""

from collections.abc import Callable
from functools import partial

from sqlalchemy import select

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.dicom.file_index import ContourFile
from shared.imaging.ingest.candidates import DiscoveryResult
from shared.imaging.ingest.discovery import exclude_contour_file
from shared.imaging.model.contours import Contours
from shared.service.imports.importer import import_candidates
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import (
    ImportChoices,
    ImportedCase,
    ImportOptions,
    ImportReport,
    RejectedCase,
)
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow


def import_discovery(
    site: Site,
    actor: str,
    discovery: DiscoveryResult,
    options: ImportOptions,
    choices: ImportChoices | None = None,
    attempt: Attempt | None = None,
) -> ImportReport:
    """Record the returned structure sets of `discovery`, and pass its images to `import_candidates`."""
    import_images = partial(import_candidates, site, actor, discovery, options, choices, attempt)
    return import_with_returned_contours(site, actor, discovery, options, import_images)


def import_with_returned_contours(
    site: Site,
    actor: str,
    discovery: DiscoveryResult,
    options: ImportOptions,
    import_images: Callable[[], ImportReport],
) -> ImportReport:
    """Record the returned structure sets of `discovery`, and call `import_images` if any image remains.

    The structure sets, and the planning CTs that came with them, are removed from `discovery`.
    """
    returned = ImportReport(cases=[], refused=[])
    is_matched = False
    for file, contours in _take_structure_sets(site, discovery, options):
        try:
            if (annotation := site.record_returned_contours(actor, contours, task=options.task)) is None:
                continue
            _add_annotation(site, discovery, returned, annotation)
        except SfadaError as error:
            is_left_to_import = options.contours or options.contour_series or not contours.approved
            image_uids = {item.series_uid for item in discovery.candidates if item.modality != "CT"}
            if is_left_to_import and image_uids:
                # After resampling from the CT, an import could not recognise unedited output.
                is_excluded = not contours.approved and image_uids.isdisjoint(contours.series_uids)
                if is_excluded:
                    exclude_contour_file(discovery, file)
                if is_excluded or not options.contours:
                    discovery.notes.append(f"{file.name}: {error}")
                continue
            returned.refused.append(RejectedCase(name=file.name, cause=str(error)))
        is_matched = True
        discovery.problems = [problem for problem in discovery.problems if problem[0] != file.name]
        discovery.candidates = [
            item
            for item in discovery.candidates
            if item.modality != "CT" or item.series_uid not in contours.series_uids
        ]
    if not discovery.candidates and is_matched:
        returned.refused += [RejectedCase(name=name, cause=cause) for name, cause in discovery.problems]
        return returned.model_copy(update={"notes": discovery.notes})
    if discovery.missing_image_cause:
        raise InvalidInputError(discovery.missing_image_cause)
    try:
        return _merge_reports(import_images(), returned)
    except SfadaError as error:
        if not returned.cases:
            raise
        returned.refused.append(RejectedCase(name="images", cause=str(error)))
        return returned


def _take_structure_sets(
    site: Site, discovery: DiscoveryResult, options: ImportOptions
) -> list[tuple[ContourFile, Contours]]:
    """Remove the structure sets from `discovery`, and read those of stored patients, oldest first."""
    files, discovery.structure_sets = discovery.structure_sets, []
    if options.contours is False or site.imports_define_labels:
        return []
    structure_sets = []
    for file in files:
        with site.db.read() as session:
            is_stored = session.scalar(select(CaseRow.id).filter_by(patient=file.patient_id).limit(1))
        if is_stored and (not options.contour_series or file.series_uid in options.contour_series):
            try:
                contours = file.read_contours()
            except SfadaError as error:
                if discovery.missing_image_cause:  # otherwise, pairing has already reported the file
                    discovery.missing_image_cause = f"{file.name}: {error}"
                    discovery.problems.append((file.name, str(error)))
            else:
                contours.registrations = discovery.registrations
                structure_sets.append((file, contours))
    return sorted(structure_sets, key=lambda pair: pair[1].review_time)


def _add_annotation(
    site: Site, discovery: DiscoveryResult, report: ImportReport, annotation: Annotation
) -> None:
    """Add the annotation's case to `report`, and keep the import from adding other contours to it."""
    with site.db.read() as session:
        case = get_row(session, CaseRow, annotation.case_id)
    for candidate in discovery.candidates:
        if candidate.series_uid == case.series_uid:
            candidate.read_contours, candidate.contour_files = list, ()
    note = f"The approved structure set is annotation version {annotation.version}."
    report.cases = [
        *(item for item in report.cases if item.id != case.id),
        ImportedCase(id=case.id, name=case.name, new=False, annotated=True, notes=[note, *annotation.notes]),
    ]


def _merge_reports(report: ImportReport, returned: ImportReport) -> ImportReport:
    returned_cases = {case.id: case for case in returned.cases}
    for case in report.cases:
        if returned_case := returned_cases.pop(case.id, None):
            case.annotated, case.notes = True, [*returned_case.notes, *case.notes]
    report.cases += returned_cases.values()
    report.refused += returned.refused
    return report
