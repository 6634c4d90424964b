"""Append-only annotation versions, which are merged when they are read."""

import hashlib
from collections.abc import Sequence

import numpy as np
from sqlalchemy.orm import Session

from shared.core.errors import InvalidInputError
from shared.core.identifiers import generate_id
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Labels, Mask
from shared.service import audit
from shared.service.cases.labels import find_label_index
from shared.service.cases.segmentations import Segmentation, merge_label_maps
from shared.service.integrity import StoredFile, find_integrity_error, get_verified_path, store_file
from shared.service.maintenance.stored_files import get_annotation_file
from shared.service.schemas.cases import AnnotationInfo, Origin
from shared.service.site import Site
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow

_UNKNOWN_CLASS = 255  # marks unknown voxels in a stored stack; greater than every label's class


class Submission:
    """An annotation that is encoded and hashed before the write transaction begins."""

    def __init__(self, segmentation: Segmentation, author: str, origin: Origin) -> None:
        if not segmentation.reviewed.any():
            raise InvalidInputError(
                " ".join(["The contour covers none of the requested slices.", *segmentation.notes])
            )
        classes = segmentation.get_reviewed_classes()
        unknown_slices = []
        if segmentation.unknown is not None:
            unknown = segmentation.unknown & segmentation.reviewed.any(axis=1)[:, None, None]
            unknown_slices = np.flatnonzero(unknown.any(axis=(1, 2))).tolist()
            classes[unknown] = _UNKNOWN_CLASS
        nonempty_slices = masks.find_nonempty_slices(classes)
        names = [label.name for label in segmentation.labels]
        reviewed = {
            name: np.flatnonzero(segmentation.reviewed[:, index]).tolist() for index, name in enumerate(names)
        }
        self._content = masks.encode_stack(classes)
        self._row = Annotation(
            id=generate_id("annotation"),
            author=author,
            origin=origin,
            digest=hashlib.sha256(
                repr((reviewed, nonempty_slices)).encode() + classes[nonempty_slices].tobytes()
            ).hexdigest(),
            labels=names,
            reviewed={name: slices for name, slices in reviewed.items() if slices},
            drawn={
                name: slices
                for value, name in enumerate(names, 1)
                if (slices := [index for index in nonempty_slices if (classes[index] == value).any()])
            },
            unknown_slices=unknown_slices,
            notes=segmentation.notes,
        )

    @property
    def digest(self) -> str:
        """The hash of the reviewed slices and their voxels."""
        return self._row.digest

    def append_version(self, site: Site, session: Session, case: CaseRow, in_use: bool = True) -> Annotation:
        """Store the annotation as the next version of `case`. For a duplicate, return the existing row."""
        row = self._row
        self._repair_identical_versions(site, session, case)
        # Compare an import with every version, so that a reimport does not override later corrections.
        previous_versions = case.annotations if row.origin == "import" else case.annotations[-1:]
        for previous in previous_versions:
            has_same_source = row.origin == "import" or (previous.author, previous.in_use) == (
                row.author,
                in_use,
            )
            if previous.digest == row.digest and has_same_source:
                return previous
        row.case_id, row.version, row.in_use = case.id, len(case.annotations) + 1, in_use
        store_file(site, session, _get_stored_file(site, row).path, self._content)
        case.annotations.append(row)
        session.flush()
        audit.record_entry(session, row.author, "annotated", case.id, f"version {row.version}")
        site.on_annotation_added(session, case)
        return row

    def _repair_identical_versions(self, site: Site, session: Session, case: CaseRow) -> None:
        for version in case.annotations:
            is_identical = (version.digest, version.labels) == (self._row.digest, self._row.labels)
            if is_identical and find_integrity_error(site, file := _get_stored_file(site, version)):
                store_file(site, session, file.path, self._content)
                audit.record_entry(session, self._row.author, "repaired annotation", case.id, version.id)


def get_annotations_in_use(case: CaseRow) -> list[Annotation]:
    """Return the annotation versions of `case` that are not excluded, oldest first."""
    return [annotation for annotation in case.annotations if annotation.in_use]


def get_reviewed_slices(case: CaseRow) -> set[int]:
    """Return the indices of the slices on which an annotation in use reviewed any label."""
    return {
        index
        for annotation in get_annotations_in_use(case)
        for slices in annotation.reviewed.values()
        for index in slices
    }


def compute_reviewed_mask(case: CaseRow, versions: Sequence[Annotation], labels: Sequence[Label]) -> Mask:
    """Return the (slices, labels) boolean mask of the pairs that any of `versions` reviewed."""
    reviewed = np.zeros((case.grid.slice_count, len(labels)), dtype=bool)
    for annotation in versions:
        for name, slices in annotation.reviewed.items():
            if (label_index := find_label_index(name, labels)) is not None:
                reviewed[slices, label_index] = True
    return reviewed


def load_merged_labels(
    site: Site, case: CaseRow, versions: Sequence[Annotation], labels: Sequence[Label]
) -> Labels:
    """Merge `versions`, in order, into a (slices, rows, columns) stack where i + 1 is `labels[i]`.

    Each version replaces only the labels and slices that it reviewed.
    """
    stack = np.zeros(case.grid.stack_shape, dtype=np.uint8)
    for annotation in versions:
        stored = masks.load_stack(get_verified_path(site, _get_stored_file(site, annotation)))
        class_lookup = np.zeros(_UNKNOWN_CLASS + 1, dtype=np.uint8)
        for stored_class, name in enumerate(annotation.labels, 1):
            if (label_index := find_label_index(name, labels)) is not None:
                class_lookup[stored_class] = label_index + 1
        reviewed = compute_reviewed_mask(case, [annotation], labels)
        # One slice at a time, so that no further copy of the stack is allocated.
        for index in np.flatnonzero(reviewed.any(axis=1)):
            window = slice(index, index + 1)
            stack[window] = merge_label_maps(stack[window], class_lookup[stored[window]], reviewed[window])
    return stack


def load_unknown_mask(
    site: Site, case: CaseRow, versions: Sequence[Annotation], labels: Sequence[Label]
) -> Mask:
    """Return the stack of voxels that `versions` mark as neither a label nor background.

    A version's unknown voxels apply to a slice until later versions have reviewed all of its labels there.
    """
    unknown = np.zeros(case.grid.stack_shape, dtype=bool)
    superseded = np.zeros((case.grid.slice_count, len(labels)), dtype=bool)
    for annotation in reversed(versions):
        reviewed = compute_reviewed_mask(case, [annotation], labels)
        is_current = (reviewed & ~superseded).any(axis=1)
        if slices := [index for index in annotation.unknown_slices if is_current[index]]:
            stored = masks.load_stack(get_verified_path(site, _get_stored_file(site, annotation)))
            unknown[slices] |= stored[slices] == _UNKNOWN_CLASS
        superseded |= reviewed
    return unknown & (load_merged_labels(site, case, versions, labels) == 0)


def list_annotations(site: Site, case_id: str) -> list[AnnotationInfo]:
    with site.db.read() as session:
        return [AnnotationInfo.model_validate(row) for row in get_row(session, CaseRow, case_id).annotations]


def set_annotation_in_use(site: Site, actor: str, annotation_id: str, in_use: bool) -> AnnotationInfo:
    """Include or exclude a version from the merged annotations. An excluded version can still be viewed."""
    with site.db.write() as session:
        row = get_row(session, Annotation, annotation_id)
        row.in_use = in_use
        audit.record_entry(
            session, actor, "restored" if in_use else "set aside", row.case_id, f"version {row.version}"
        )
        site.on_annotation_added(session, get_row(session, CaseRow, row.case_id))
        return AnnotationInfo.model_validate(row)


def _get_stored_file(site: Site, annotation: Annotation) -> StoredFile:
    return get_annotation_file(site, annotation.case_id, annotation.id)
