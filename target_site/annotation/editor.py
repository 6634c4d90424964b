"""The target site's editors: for a case, a prediction and a queue item."""

from functools import partial

from sqlalchemy.orm import Session

from shared.core.errors import InvalidInputError
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Labels
from shared.service.cases import annotations
from shared.service.cases.segmentations import Segmentation, merge_label_maps
from shared.service.editor import edit_conflicts, viewer_state
from shared.service.editor.autosave import EditorState
from shared.service.editor.edit_conflicts import EditConflict
from shared.service.editor.editing import CaseEditor, StoreSubmission
from shared.service.editor.viewer_state import ViewerState
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.annotation import drafts, queue
from target_site.annotation.submissions import QueueSubmission
from target_site.registry.candidates import load_candidate_labels
from target_site.registry.models import get_active_model
from target_site.registry.predictions import get_prediction_path
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import Prediction, QueueItem


class TargetCaseEditor(CaseEditor):
    """A case editor that also reports another user's claim on the case as a conflict."""

    site: TargetSite

    def get_task_id(self, session: Session) -> str:
        """Return the ID of the edited case's task."""
        return self._find_case_and_labels(session)[0].task_id

    def _find_conflicts(
        self, session: Session, case: CaseRow, state: EditorState | None
    ) -> list[EditConflict]:
        conflicts = super()._find_conflicts(session, case, state)
        if holder := queue.find_other_holder(session, self.actor, case.id):
            conflicts.append(
                EditConflict(frozenset(), f"{holder} is working on this case from the worklist.")
            )
        return conflicts

    def _build_viewer_state(
        self, title: str, export_url: str, draft: Labels, requested_slices: dict[int, str]
    ) -> ViewerState:
        """Return a view of the annotations merged over `draft`, so that accepting it preserves them."""
        with self.site.db.read() as session:
            case, labels = self._find_case_and_labels(session)
        versions = annotations.get_annotations_in_use(case)
        annotated = annotations.load_merged_labels(self.site, case, versions, labels)
        return ViewerState(
            self.view_id,
            title,
            case,
            labels,
            merge_label_maps(draft, annotated, annotations.compute_reviewed_mask(case, versions, labels)),
            export_url,
            reviewed_slices=viewer_state.get_fully_reviewed_slices(case, versions, labels),
            requested_slices=requested_slices,
            has_model_contour=True,
            candidates=load_candidate_labels(self.site, case.id, self.view_id),
        )


class PredictionEditor(TargetCaseEditor):
    """An editor that stores a corrected prediction as an annotation."""

    def load_viewer_state(self) -> ViewerState:
        with self.site.db.read() as session:
            prediction = get_row(session, Prediction, self.view_id)
            active_model = get_active_model(session, prediction.case.task_id)
        draft = masks.load_stack(get_prediction_path(self.site, prediction.case_id, prediction.id))
        is_active = active_model is not None and active_model.id == prediction.model_id
        return self._build_viewer_state(
            "Prediction by " + ("the active model" if is_active else "a model that is not active"),
            f"/v1/predictions/{self.view_id}/contour",
            draft,
            dict.fromkeys(masks.find_nonempty_slices(draft), "drawn by the model"),
        )

    def _find_case_and_labels(self, session: Session) -> tuple[CaseRow, list[Label]]:
        prediction = get_row(session, Prediction, self.view_id)
        return prediction.case, get_release_labels(session, prediction.model.release)


class QueueItemEditor(TargetCaseEditor):
    """An editor for a queue item's draft. Each save renews the claim."""

    def load_viewer_state(self) -> ViewerState:
        with self.site.db.read() as session:
            item = self._find_item(session)
        reasons = {index: reason for reason, slices in item.wanted.items() for index in slices}
        return self._build_viewer_state(
            "Worklist", f"/v1/queue/{item.id}/draft", drafts.load_draft(self.site, item), reasons
        )

    def _find_item(self, session: Session) -> QueueItem:
        return get_row(session, QueueItem, self.view_id)

    def _find_case_and_labels(self, session: Session) -> tuple[CaseRow, list[Label]]:
        item = self._find_item(session)
        return item.case, get_release_labels(session, item.round.release)

    def _is_editable(self, session: Session, state: EditorState | None) -> bool:
        item, has_edits = self._find_item(session), bool(state and state.edits)
        if item.holder != self.actor:
            return has_edits  # Saved edits remain submittable after a takeover.
        return item.state == "open" and (
            has_edits or not queue.find_other_holder(session, self.actor, item.case_id)
        )

    def _find_conflicts(
        self, session: Session, case: CaseRow, state: EditorState | None
    ) -> list[EditConflict]:
        takeover = queue.find_takeover(session, self.actor, self._find_item(session))
        unseen_reviews = edit_conflicts.find_unseen_reviews(case, state) if state else []
        return [takeover, *unseen_reviews] if takeover else unseen_reviews

    def _record_activity(self, session: Session) -> None:
        queue.renew_claim(self.site, session, self.actor, self._find_item(session))

    def _prepare_submission(
        self, view: ViewerState, segmentation: Segmentation, state: EditorState
    ) -> StoreSubmission:
        if unreviewed_slices := view.requested_slices.keys() - view.reviewed_slices - state.edits.keys():
            raise InvalidInputError(
                f"Slice {min(unreviewed_slices) + 1} is requested and has not been accepted yet."
            )
        with self.site.db.read() as session:
            item = self._find_item(session)
        return partial(
            QueueSubmission(self.site, self.actor, item, segmentation).store_annotation, editor_state=state
        )


def create_editor(site: TargetSite, actor: str, view_id: str) -> CaseEditor:
    """Return `actor`'s editor for a queue item, a prediction or a case, by the prefix of `view_id`."""
    editor_classes = {"item": QueueItemEditor, "prediction": PredictionEditor}
    return editor_classes.get(view_id.partition("-")[0], TargetCaseEditor)(site, actor, view_id)
