"""The three ways to close a queue item: submit a contour, confirm "no tumour", or skip it."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
from fastapi import UploadFile
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Labels
from shared.learning.evaluation.metrics import compute_dice
from shared.service import audit
from shared.service.cases.segmentations import Segmentation
from shared.service.editor.autosave import EditorState, SubmissionResult
from shared.service.editor.edit_conflicts import SplittableSubmission, find_later_reviews, find_unseen_reviews
from shared.service.imports import uploads
from shared.service.jobs import lifecycle
from shared.service.schemas.cases import AnnotationInfo
from shared.service.storage.database import get_row
from shared.service.storage.tables import get_utc_now
from target_site.annotation import drafts, queue
from target_site.annotation.effort import measure_changed_outline
from target_site.schemas import Select, SkipResult
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import QueueItem


def _get_item_and_labels(site: TargetSite, item_id: str) -> tuple[QueueItem, list[Label]]:
    with site.db.read() as session:
        item = get_row(session, QueueItem, item_id)
        return item, get_release_labels(session, item.round.release)


def submit_file(
    site: TargetSite, actor: str, item_id: str, upload: UploadFile, additional_slices: Collection[int]
) -> AnnotationInfo:
    """Store the uploaded contour as the annotation of the item's slices and of `additional_slices`."""
    item, labels = _get_item_and_labels(site, item_id)
    # `accept_automatic` lets an annotator approve the draft by submitting it unchanged.
    segmentation = uploads.read_segmentation(site, item.case_id, upload, labels, accept_automatic=True)
    return submit_segmentation(
        site, actor, item, segmentation.restrict_to_slices({*item.slices, *additional_slices})
    )


def confirm_no_tumour(site: TargetSite, actor: str, item_id: str) -> AnnotationInfo:
    """Store an empty annotation of the item's requested slices."""
    item, labels = _get_item_and_labels(site, item_id)
    empty_stack = np.zeros(item.case.grid.stack_shape, dtype=np.uint8)
    return submit_segmentation(
        site,
        actor,
        item,
        Segmentation.from_fully_reviewed(labels, empty_stack).restrict_to_slices(item.slices),
    )


def submit_segmentation(
    site: TargetSite, actor: str, item: QueueItem, segmentation: Segmentation
) -> AnnotationInfo:
    """Store `segmentation` as the annotation for `item`."""
    submission = QueueSubmission(site, actor, item, segmentation)
    with site.db.write() as session:
        return submission.store_annotation(session)


class QueueSubmission:
    """A submission for a queue item, prepared outside the write transaction."""

    def __init__(self, site: TargetSite, actor: str, item: QueueItem, segmentation: Segmentation) -> None:
        self._site, self._actor, self._item_id = site, actor, item.id
        self._submission = SplittableSubmission(segmentation, actor, "queue")
        self._changes = _compare_with_draft(site, item, segmentation.classes)

    def store_annotation(
        self,
        session: Session,
        editor_state: EditorState | None = None,
        click_count: int = 0,
        base_versions: Mapping[int, int] | None = None,
    ) -> SubmissionResult:
        """Add the annotation, and close the item unless another user has taken it over.

        `editor_state` is the saved state that the segmentation was built from, if any. For a contour from
        another program, `click_count` is its number of clicks, and `base_versions` is as in
        `find_later_reviews`.
        """
        item = get_row(session, QueueItem, self._item_id)
        takeover = queue.find_takeover(session, self._actor, item)
        if self._actor not in item.past_holders:
            if takeover and item.state != "open":
                raise ConflictError(f"The item is already {item.state}. Reopen it.")
            queue.require_no_other_work(session, self._actor, item)
        if takeover is None or takeover.slices.isdisjoint(item.slices):
            item.state, item.holder, item.skip_reason, item.closed = "done", self._actor, None, get_utc_now()
            item.changed_slices, item.draft_dice, item.changed_outline_mm = self._changes
        item.click_count += click_count
        conflicts = [takeover] if takeover else []
        conflicts += find_later_reviews(item.case, self._actor, base_versions or {})
        if editor_state:
            conflicts += find_unseen_reviews(item.case, editor_state)
            seconds = {str(index): slice_state.seconds for index, slice_state in editor_state.slices.items()}
            item.seconds = item.seconds | {key: item.seconds.get(key, 0) + seconds[key] for key in seconds}
            item.click_count += sum(slice_state.click_count for slice_state in editor_state.slices.values())
        return self._submission.append_version(self._site, session, item.case, conflicts)


def _compare_with_draft(
    site: TargetSite, item: QueueItem, submitted: Labels
) -> tuple[list[int], float | None, float | None]:
    """Return the changed slice indices, the Dice and the changed outline in mm, or `([], None, None)`."""
    if not drafts.has_draft(site, item.case_id, item.id):
        return [], None, None
    draft = drafts.load_draft(site, item)
    changed_slices = [index for index in item.slices if (draft[index] != submitted[index]).any()]
    dice = compute_dice(draft[item.slices] > 0, submitted[item.slices] > 0)
    if not item.case.grid.has_spacing:  # a 2D image has no size in mm
        return changed_slices, dice, None
    spacing = item.case.grid.stack_spacing
    return (
        changed_slices,
        dice,
        measure_changed_outline(draft[changed_slices], submitted[changed_slices], spacing),
    )


def skip_item(site: TargetSite, actor: str, item_id: str, reason: str) -> SkipResult:
    """Close every open item of the case, and start a select job for the same number of slices."""
    with site.db.write() as session:
        item = get_row(session, QueueItem, item_id)
        queue.require_no_other_work(session, actor, item)
        if item.state != "open":
            raise ConflictError(f"The item is already {item.state}.")
        open_items = queue.find_case_items(session, item.case_id, "open")
        for row in open_items:
            row.state, row.holder, row.skip_reason, row.closed = "skipped", actor, reason, get_utc_now()
            audit.record_entry(session, actor, "skipped", row.case_id, row.id)
        settings = {name: getattr(item.round, name) for name in ("method", "projection", "unit")}
        release_id = None if item.round.release.withdrawn else item.round.release_id
        replacement = Select(
            slices=sum(row.slice_count for row in open_items),
            task=item.case.task_id,
            release=release_id,
            **settings,
        )
    with suppress(ConflictError):
        return SkipResult(replacement_job_id=lifecycle.start_job(site, actor, replacement).id)
    return SkipResult(replacement_job_id=None)
