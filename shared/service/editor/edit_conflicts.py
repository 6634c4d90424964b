"""Detection of conflicting edits. Conflicting slices are stored as an annotation version not in use."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sqlalchemy.orm import Session

from shared.service.cases import annotations
from shared.service.cases.annotations import Submission
from shared.service.cases.segmentations import Segmentation
from shared.service.editor.autosave import EditorState, SubmissionResult
from shared.service.schemas.cases import Origin
from shared.service.site import Site
from shared.service.storage.tables import CaseRow


@dataclass(frozen=True)
class EditConflict:
    """The indices of the conflicting slices, and the warning that the editor displays."""

    slices: frozenset[int]
    message: str


def format_slices(slices: Collection[int]) -> str:
    """Format zero-based slice indices as one-based text: "slice 3" or "slices 3, 4"."""
    numbers = ", ".join(str(index + 1) for index in sorted(slices))
    return f"slices {numbers}" if len(slices) > 1 else f"slice {numbers}"


def find_unseen_reviews(case: CaseRow, state: EditorState) -> list[EditConflict]:
    """Return a conflict for each version that reviewed an edited slice after the editor had loaded it."""
    base_versions = {index: state.slices[index].over_version for index in state.edits}
    return find_later_reviews(case, state.author, base_versions)


def find_later_reviews(case: CaseRow, author: str, base_versions: Mapping[int, int]) -> list[EditConflict]:
    """Return a conflict for each version that reviewed a slice after the version that `author` loaded.

    `base_versions` maps each slice index to check to the case's latest version when it was loaded.
    """
    conflicts = []
    for version in annotations.get_annotations_in_use(case):
        reviewed = {index for slices in version.reviewed.values() for index in slices}
        unseen_slices = frozenset(
            index for index in base_versions.keys() & reviewed if base_versions[index] < version.version
        )
        if unseen_slices:
            subject = "In another window, you have" if version.author == author else f"{version.author} has"
            message = (
                f"{subject} meanwhile reviewed {format_slices(unseen_slices)}. That contour stays in use, "
                "and yours is kept as a version not in use. To edit it, reload and restore the slice."
            )
            conflicts.append(EditConflict(unseen_slices, message))
    return conflicts


def select_conflicting_slices(conflicts: Sequence[EditConflict], slices: Collection[int]) -> list[int]:
    """Return the sorted subset of `slices` that any of `conflicts` covers."""
    return sorted(index for index in slices if any(index in conflict.slices for conflict in conflicts))


class SplittableSubmission:
    """A submission that is stored as two versions if some of its slices conflict."""

    def __init__(self, segmentation: Segmentation, author: str, origin: Origin) -> None:
        self._segmentation, self._author, self._origin = segmentation, author, origin
        self._unsplit = Submission(segmentation, author, origin)  # encoded before the write lock is taken

    def append_version(
        self, site: Site, session: Session, case: CaseRow, conflicts: Sequence[EditConflict]
    ) -> SubmissionResult:
        """Append the conflicting slices as a version not in use, then the rest as a version in use."""
        reviewed = set(np.flatnonzero(self._segmentation.reviewed.any(axis=1)).tolist())
        conflicting = select_conflicting_slices(conflicts, reviewed)
        if len(conflicting) in (0, len(reviewed)):
            row = self._unsplit.append_version(site, session, case, in_use=not conflicting)
        else:
            unused = self._select_slices(conflicting).append_version(site, session, case, in_use=False)
            note = f"Version {unused.version}, which is not in use, contains {format_slices(conflicting)}."
            row = self._select_slices(reviewed.difference(conflicting), note).append_version(
                site, session, case
            )
        return SubmissionResult.model_validate(row).model_copy(update={"conflicting_slices": conflicting})

    def _select_slices(self, slices: Collection[int], *notes: str) -> Submission:
        segmentation = replace(
            self._segmentation.restrict_to_slices(slices), notes=[*self._segmentation.notes, *notes]
        )
        return Submission(segmentation, self._author, self._origin)
