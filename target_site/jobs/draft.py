"""The draft jobs: generate each queue item's draft with the model that its round specifies."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import safetensors.numpy
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import IntegrityError, SfadaError
from shared.learning.config import plan
from shared.learning.config.context import HeartbeatCallback
from shared.learning.inference.segmenter import Segmenter
from shared.service.cases.learning_cases import load_model_input
from shared.service.integrity import delete_digests, find_integrity_error, store_file
from shared.service.jobs.attempt import Attempt
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import Job
from target_site.annotation import drafts
from target_site.annotation.queue import QUEUE_ORDER
from target_site.jobs.model_loader import load_model
from target_site.registry.models import get_source_model
from target_site.schemas import DraftItem, DraftQueue, DraftResult
from target_site.site import TargetSite
from target_site.sources.withdrawals import is_blocked
from target_site.stored_files import get_draft_model_file
from target_site.tables import ModelRow, QueueItem, Round

log = logging.getLogger(__name__)


def store_draft_model(
    site: TargetSite, session: Session, round_id: str, stored_model: plan.Model, draft_model: plan.Model
) -> None:
    """Store the weights in which `draft_model` differs from `stored_model` after recalibration, if any."""
    changed_weights = {
        name: value
        for name, value in draft_model.weights.items()
        if (value != stored_model.weights[name]).any()
    }
    if changed_weights:
        store_file(
            site, session, site.get_draft_model_path(round_id), safetensors.numpy.save(changed_weights)
        )


def run_draft_queue_job(site: TargetSite, attempt: Attempt) -> None:
    """Generate the missing drafts in queue order.

    If another job is queued, stop early and submit a new job for the remaining drafts.
    """
    with site.db.read() as session:
        query = select(QueueItem.id, QueueItem.case_id).filter_by(state="open").order_by(*QUEUE_ORDER)
        items = session.execute(query).all()
    missing_item_ids = [item.id for item in items if not drafts.has_draft(site, item.case_id, item.id)]
    generate_draft, generated_count = _DraftGenerator(site, attempt), 0
    first_error: Exception | None = None
    context = attempt.create_run_context()
    for item_id in context.iter_with_progress("Drafting", missing_item_ids):
        if _is_other_job_queued(site):
            break
        try:
            generate_draft(item_id, context.send_heartbeat)
            generated_count += 1
        except (SfadaError, FileNotFoundError) as error:
            # Defer the error, or this case would block the items after it in every later job.
            first_error = first_error or error
    else:
        if first_error:
            raise first_error

    def store_result(session: Session) -> DraftResult:
        if generated_count < len(missing_item_ids):
            drafts.submit_draft_job(site, session)
        return DraftResult(drafts=generated_count, left=len(missing_item_ids) - generated_count)

    attempt.commit_result(store_result)


def run_draft_item_job(site: TargetSite, attempt: Attempt) -> None:
    """Generate the draft of one queue item."""
    generate_draft = _DraftGenerator(site, attempt)
    context = attempt.create_run_context()
    for item_id in context.iter_with_progress("Drafting", [DraftItem.model_validate(attempt.request).item]):
        generate_draft(item_id, context.send_heartbeat)
    attempt.commit_result(lambda _: DraftResult(drafts=1, left=0))


def generate_pending_drafts(site: TargetSite, attempt: Attempt, progress_callback: HeartbeatCallback) -> None:
    """Generate the drafts of the unfinished `draft-item` jobs.

    A long job on the quick queue calls this, so that it does not block annotators.
    """
    with site.db.read() as session:
        item_ids = drafts.get_pending_draft_jobs(session)
    for item_id in item_ids:
        # The item's own job reports the error when it runs.
        with suppress(SfadaError, OSError):
            _DraftGenerator(site, attempt)(item_id, progress_callback)


def _is_other_job_queued(site: TargetSite) -> bool:
    queued_jobs = select(Job.id).filter_by(state="queued", queue=DraftQueue.queue)
    with site.db.read() as session:
        return session.scalar(queued_jobs.where(Job.kind != DraftQueue().kind)) is not None


class _DraftGenerator:
    """Generates and stores drafts, and caches the most recently used segmenter."""

    def __init__(self, site: TargetSite, attempt: Attempt) -> None:
        self._site, self._attempt = site, attempt
        self._load_segmenter = lru_cache(maxsize=1)(partial(_load_draft_segmenter, site))

    def __call__(self, item_id: str, progress_callback: HeartbeatCallback) -> None:
        item = self._find_item(item_id)
        if item is None or drafts.has_draft(self._site, item.case_id, item_id):
            return
        try:
            content = self._encode_draft(item, progress_callback)
        except FileNotFoundError, IntegrityError:
            if self._find_item(item_id):
                raise
            return
        with self._attempt.begin_write() as (session, _):
            # Do not overwrite a draft that a concurrent job stored: an annotator may be editing it.
            if (row := session.get(QueueItem, item_id)) and not drafts.has_draft(
                self._site, item.case_id, item_id
            ):
                store_file(self._site, session, drafts.get_draft_path(self._site, item), content)
                row.has_outdated_draft = False

    def _encode_draft(self, item: QueueItem, progress_callback: HeartbeatCallback) -> bytes:
        """Return the draft's mask file. It is empty if the model is blocked by a withdrawal."""
        grid = item.case.grid
        with self._site.db.read() as session:
            # The model of a reopened item may have been deleted.
            release_id = get_row(session, Round, item.round_id).release_id
            model = session.get(ModelRow, item.draft_model_id) or get_source_model(session, release_id)
            if is_blocked(model):
                return masks.encode_stack(np.zeros(grid.stack_shape, np.uint8))
            acquisition = model.release.manifest.acquisition
        image, channel_names = load_model_input(self._site, item.case, acquisition)
        segmenter = self._load_segmenter(model.id, item.round_id)
        result = segmenter.predict_with_candidates(
            image, grid.stack_spacing, progress_callback, channel_names
        )
        return masks.encode_stack(result.labels, result.candidate_labels)

    def _find_item(self, item_id: str) -> QueueItem | None:
        """Return the item, or None if its case has been deleted since the job started."""
        with self._site.db.read() as session:
            return session.get(QueueItem, item_id)


def _load_draft_segmenter(site: TargetSite, model_id: str, round_id: str) -> Segmenter:
    with site.db.read() as session:
        model = load_model(site, get_row(session, ModelRow, model_id))
    _discard_damaged_draft_model(site, round_id)
    if (weights_path := site.get_draft_model_path(round_id)).exists():
        model = replace(model, weights=model.weights | safetensors.numpy.load_file(weights_path))
    return Segmenter(model, site.settings.device)


def _discard_damaged_draft_model(site: TargetSite, round_id: str) -> None:
    """Delete the round's recalibrated weights if they are corrupt, so that drafts use the stored model."""
    file = get_draft_model_file(site, round_id)
    if find_integrity_error(site, file):
        log.warning("The draft model of %s is damaged; drafting with the stored model", round_id)
        with site.db.write() as session:
            delete_digests(site, session, file.path)
            file.path.unlink(missing_ok=True)
