"""The editor's server-side operations: load, save, preview an upload, export and submit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from fastapi import UploadFile
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError, UnauthenticatedError
from shared.imaging.model.formats import ContourFormat
from shared.imaging.model.labels import Label
from shared.service.cases import downloads
from shared.service.cases.labels import get_site_labels
from shared.service.cases.segmentations import Segmentation
from shared.service.editor import autosave, edit_conflicts, viewer_state
from shared.service.editor.autosave import EditorState, SubmissionResult
from shared.service.editor.edit_conflicts import EditConflict, SplittableSubmission
from shared.service.editor.upload_preview import UploadPreview, build_preview
from shared.service.editor.viewer_state import ViewerState
from shared.service.imports import uploads
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow

NO_LABELS_MESSAGE = "The site has no labels yet. An admin must import contours or pull a release first."

# Stores a prepared submission inside the write transaction.
StoreSubmission = Callable[[Session], SubmissionResult]


@dataclass(frozen=True)
class LoadResult:
    state: EditorState | None
    editable: bool
    warning: str | None


@dataclass(frozen=True)
class SaveResult:
    revision: int
    warning: str | None
    conflicting_slices: list[int]  # the edited slices that a submission would not put in use


class CaseEditor:
    """One user's editor for a case's current contour. Subclasses edit predictions and queue items."""

    def __init__(self, site: Site, actor: str, view_id: str) -> None:
        self.site, self.actor, self.view_id = site, actor, view_id

    def load_viewer_state(self) -> ViewerState:
        """Return the initial contour, without the actor's saved edits."""
        return viewer_state.load_case_state(self.site, self.view_id)

    def load_state(self) -> LoadResult:
        """Return the actor's saved state, remapped to the current labels, and whether editing is allowed."""
        with self.site.db.read() as session:
            case, labels = self._find_case_and_labels(session)
            state = autosave.load_editor_state(session, self.view_id, self.actor)
            if not labels:
                return LoadResult(None, editable=False, warning=NO_LABELS_MESSAGE)
            if not self._is_editable(session, state):
                return LoadResult(None, editable=False, warning=None)
            warnings = [conflict.message for conflict in self._find_conflicts(session, case, state)]
        if state and not state.uses_labels(labels):
            state = state.convert_labels(labels)
            warnings += [autosave.LABELS_CONVERTED_MESSAGE] if state.edits else []
        return LoadResult(state, editable=True, warning=" ".join(warnings) or None)

    def save_state(self, state: EditorState) -> SaveResult:
        """Store `state`, even if it conflicts with other edits, and return the conflicts."""
        if state.author != self.actor:
            raise UnauthenticatedError(
                f"These edits are {state.author}'s, but the browser is now signed in as {self.actor}."
            )
        with self.site.db.write() as session:
            case, labels = self._find_case_and_labels(session)
            revision = autosave.save_editor_state(session, self.view_id, case, labels, state)
            conflicts = self._find_conflicts(session, case, state)
            self._record_activity(session)
        warnings = [conflict.message for conflict in conflicts]
        warnings += [] if state.uses_labels(labels) else [autosave.LABELS_CHANGED_MESSAGE]
        conflicting_slices = edit_conflicts.select_conflicting_slices(conflicts, state.edits)
        return SaveResult(revision, " ".join(warnings) or None, conflicting_slices)

    def submit_edits(self, revision: int) -> SubmissionResult:
        """Store the accepted slices of `revision` as an annotation. A retry returns the same result."""
        with self.site.db.read() as session:
            try:
                state = autosave.require_revision(session, self.view_id, self.actor, revision)
            except ConflictError:
                if result := autosave.find_submission(session, self.view_id, self.actor, revision):
                    return result
                raise
        view = self.load_viewer_state()
        if not state.uses_labels(view.labels):
            raise ConflictError(autosave.LABELS_CHANGED_MESSAGE)
        store_submission = self._prepare_submission(view, _build_segmentation(view, state), state)
        with self.site.db.write() as session:
            # The request that this one retries may have committed since the first check.
            if result := autosave.find_submission(session, self.view_id, self.actor, revision):
                return result
            autosave.require_revision(session, self.view_id, self.actor, revision)
            result = store_submission(session)
            autosave.mark_submitted(session, self.view_id, self.actor, result)
            return result

    def preview_upload(self, upload: UploadFile) -> UploadPreview:
        """Return the contour file `upload` merged with the actor's saved edits. Nothing is stored."""
        view = self.load_viewer_state()
        segmentation = uploads.read_segmentation(
            self.site, view.case.id, upload, view.labels, accept_automatic=True
        )
        stored_unknown = viewer_state.load_unknown_mask(self.site, view)
        return build_preview(view, self.load_state().state, segmentation, stored_unknown)

    def export_contour(self, file_format: ContourFormat) -> downloads.Download:
        """Export the contour with unsubmitted edits applied. The file is tagged as automatic output."""
        view, state = self.load_viewer_state(), self.load_state().state
        classes = state.apply_edits(view.classes) if state else view.classes
        return downloads.export_contour(
            self.site,
            self.actor,
            view.case.id,
            "edits",
            classes,
            view.labels,
            file_format,
            list(view.requested_slices),
        )

    def _find_case_and_labels(self, session: Session) -> tuple[CaseRow, list[Label]]:
        case = get_row(session, CaseRow, self.view_id)
        return case, get_site_labels(session, case.task_id)

    def _is_editable(self, session: Session, state: EditorState | None) -> bool:
        return True

    def _find_conflicts(
        self, session: Session, case: CaseRow, state: EditorState | None
    ) -> list[EditConflict]:
        return edit_conflicts.find_unseen_reviews(case, state) if state else []

    def _record_activity(self, session: Session) -> None:
        """Record the actor's activity in the transaction of each save. Subclasses override this hook."""

    def _prepare_submission(
        self, view: ViewerState, segmentation: Segmentation, state: EditorState
    ) -> StoreSubmission:
        submission = SplittableSubmission(segmentation, self.actor, "correction")

        def store_submission(session: Session) -> SubmissionResult:
            case = get_row(session, CaseRow, view.case.id)
            return submission.append_version(
                self.site, session, case, self._find_conflicts(session, case, state)
            )

        return store_submission


def _build_segmentation(view: ViewerState, state: EditorState) -> Segmentation:
    if unaccepted := [index for index, (_, reviewed) in state.edits.items() if not reviewed]:
        raise InvalidInputError(
            f"Slice {min(unaccepted) + 1} was changed but not accepted. Accept it, or restore it."
        )
    if not state.edits:
        raise InvalidInputError("No slice has been accepted yet.")
    classes = state.apply_edits(view.classes)
    unknown = state.apply_unknown_edits(np.zeros(classes.shape, dtype=bool)) & (classes == 0)
    segmentation = Segmentation.from_fully_reviewed(view.labels, classes).restrict_to_slices(state.edits)
    return replace(segmentation, unknown=unknown if unknown.any() else None)
