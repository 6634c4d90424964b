"""The annotation queue: its items, their claims, and the selection rounds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, func, select, true
from sqlalchemy.orm import Session, selectinload

from shared.core.base_models import Page, Paging
from shared.core.errors import ConflictError, NotFoundError
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.formats import ContourFormat
from shared.imaging.model.scan import describe_slices
from shared.service import audit
from shared.service.cases import downloads
from shared.service.cases.records import load_case_header
from shared.service.cases.tasks import match_task, resolve_task_id
from shared.service.editor import autosave
from shared.service.editor.edit_conflicts import EditConflict, format_slices
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import CaseRow, SavedWork, get_utc_now
from target_site.annotation import drafts
from target_site.registry.candidates import list_candidates
from target_site.schemas import (
    CandidateInfo,
    Embedding,
    ItemDetail,
    ItemInfo,
    ItemState,
    QueueFilter,
    RoundInfo,
)
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import QueueItem, Release, Round

QUEUE_ORDER = QueueItem.created, QueueItem.id
WITH_CASE_NAMES = (
    selectinload(QueueItem.case)
    .load_only(CaseRow.task_id, CaseRow.name, CaseRow.patient, CaseRow.study_date)
    .lazyload(CaseRow.annotations)
)


class TakeoverRequiredError(NotFoundError):
    """Every waiting case has another user's unsubmitted edits. `item_id` is the first such item."""

    code = "takeover_required"

    def __init__(self, item_id: str, authors: list[str]) -> None:
        super().__init__(
            f"No untouched case is waiting. {', '.join(authors)} started {item_id}: "
            "to take it over, claim it with --take-over (take_over=true)."
        )
        self.item_id = item_id


@dataclass(frozen=True)
class Backlog:
    """Totals of the open items, and the slice count of the completed items."""

    case_count: int
    slice_count: int
    submitted_slice_count: int


def build_state_filter(state: ItemState | None) -> ColumnElement[bool]:
    """Return the SQL condition for items in `state`. None matches waiting and claimed items."""
    is_open = QueueItem.state == "open"
    is_claimed = func.coalesce(QueueItem.held_until > get_utc_now(), False)
    match state:
        case None:
            return is_open
        case "waiting":
            return and_(is_open, ~is_claimed)
        case "claimed":
            return and_(is_open, is_claimed)
    return QueueItem.state == state


def build_task_filter(session: Session, task: str | None) -> ColumnElement[bool]:
    """Return the SQL condition for the items of `task`. None matches every task."""
    return QueueItem.case.has(task_id=resolve_task_id(session, task)) if task else true()


def list_items(site: TargetSite, filters: QueueFilter) -> Page[ItemInfo]:
    """Return one page of the items that match `filters`, in queue order."""
    with site.db.read() as session:
        query = select(QueueItem).where(build_state_filter(filters.state)).order_by(*QUEUE_ORDER)
        query = query.where(build_task_filter(session, filters.task))
        return fetch_page(
            session,
            query.options(WITH_CASE_NAMES),
            filters,
            lambda item: ItemInfo.model_validate(_get_item_fields(item)),
        )


def get_backlog(site: TargetSite, task: str | None = None) -> Backlog:
    """Count the open cases, the open slices and the submitted slices of `task`, or of every task."""
    totals_query = select(
        func.count(QueueItem.case_id.distinct()), func.coalesce(func.sum(QueueItem.slice_count), 0)
    )
    with site.db.read() as session:
        totals_query = totals_query.where(build_task_filter(session, task))
        (case_count, slice_count), (_, submitted_slice_count) = (
            session.execute(totals_query.where(QueueItem.state == state)).one() for state in ("open", "done")
        )
    return Backlog(case_count, slice_count, submitted_slice_count)


def get_item(site: TargetSite, item_id: str) -> ItemDetail:
    """Return an item with its label values and the position of each requested slice."""
    with site.db.read() as session:
        item = get_row(session, QueueItem, item_id)
        return ItemDetail(
            **_get_item_fields(item),
            labels={label.name: label.value for label in item.round.release.manifest.labels},
            directions=[
                note.text for note in describe_slices(load_case_header(site, item.case_id), item.slices)
            ],
        )


def claim_next_item(site: TargetSite, actor: str, task: str | None = None) -> ItemDetail:
    """Claim the first waiting item whose case has no unsubmitted edits by another user."""
    with site.db.write() as session:
        next_item = _select_next_item().where(build_task_filter(session, task))
        started_case_ids = select(SavedWork.case_id).where(SavedWork.has_edits, SavedWork.author != actor)
        item = session.scalar(next_item.where(QueueItem.case_id.not_in(started_case_ids)))
        if item is None:
            if item := session.scalar(next_item):
                raise TakeoverRequiredError(item.id, _find_other_authors(session, actor, item))
            raise NotFoundError("No case is waiting.")
        set_claim(site, session, actor, item)
    return get_item(site, item.id)


def _select_next_item() -> Select[QueueItem]:
    claimed_case_ids = select(QueueItem.case_id).where(build_state_filter("claimed"))
    unclaimed_items = select(QueueItem).where(
        build_state_filter("waiting"), QueueItem.case_id.not_in(claimed_case_ids)
    )
    return unclaimed_items.order_by(*QUEUE_ORDER).limit(1)


def _find_other_authors(session: Session, actor: str, item: QueueItem) -> list[str]:
    return autosave.find_other_authors(session, actor, [item.case_id]).get(item.case_id, [])


def resume_or_claim_next_item(site: TargetSite, actor: str, task: str | None = None) -> ItemDetail:
    """Claim an item that `actor` already holds or has edited, or else the next waiting item."""
    with site.db.read() as session:
        has_saved_edits = QueueItem.id.in_(autosave.find_edited_view_ids(session, actor))
        is_own_item = and_(build_state_filter("claimed"), QueueItem.holder == actor) | has_saved_edits
        is_own_item &= build_task_filter(session, task)
        item_ids = session.scalars(
            select(QueueItem.id).where(build_state_filter(None), is_own_item).order_by(*QUEUE_ORDER)
        ).all()
    for item_id in item_ids:
        with suppress(ConflictError):
            return claim_item(site, actor, item_id)
    return claim_next_item(site, actor, task)


def claim_item(
    site: TargetSite, actor: str, item_id: str, reopen: bool = False, take_over: bool = False
) -> ItemDetail:
    """Claim the item for `actor`, or renew the claim.

    `reopen` allows an item that is done or skipped. `take_over` allows a case that has another user's
    unsubmitted edits.
    """
    with site.db.write() as session:
        item = get_row(session, QueueItem, item_id)
        if item.state != "open":
            if not reopen:
                raise ConflictError(f"The item is already {item.state}. Reopen it to change the submission.")
            # A skip closes all of the case's items, so reopening restores all of them.
            for row in (
                find_case_items(session, item.case_id, "skipped") if item.state == "skipped" else [item]
            ):
                row.state, row.skip_reason, row.closed, row.held_until = "open", None, None, None
                audit.record_entry(session, actor, "reopened", row.case_id, row.id)
        elif not take_over:
            require_no_other_work(session, actor, item)
        set_claim(site, session, actor, item)
    return get_item(site, item_id)


def release_item(site: TargetSite, actor: str, item_id: str) -> ItemDetail:
    """End the claim on the item."""
    with site.db.write() as session:
        item = get_row(session, QueueItem, item_id)
        require_no_other_holder(session, actor, item)
        item.held_until = None
        # Close a reopened item again if its slices are still reviewed.
        site.on_annotation_added(session, item.case)
    return get_item(site, item_id)


def set_claim(site: TargetSite, session: Session, actor: str, item: QueueItem) -> None:
    """Assign the item to `actor` for `claim_minutes`. Raise `ConflictError` if the case is claimed."""
    require_no_other_holder(session, actor, item)
    if item.claimed_by is None:
        audit.record_entry(session, actor, "claimed", item.case_id, item.id)
    item.holder, item.held_until = actor, get_utc_now() + timedelta(minutes=site.settings.claim_minutes)
    item.past_holders = sorted({*item.past_holders, actor})


def renew_claim(site: TargetSite, session: Session, actor: str, item: QueueItem) -> None:
    """Extend `actor`'s claim, unless the item is closed or another user has taken it over."""
    if item.state == "open" and not find_takeover(session, actor, item):
        set_claim(site, session, actor, item)


def find_other_holder(session: Session, actor: str, case_id: str) -> str | None:
    """Return the user other than `actor` who has a claim on any item of the case, or None."""
    holders = select(QueueItem.holder).filter_by(case_id=case_id)
    return session.scalar(holders.where(build_state_filter("claimed"), QueueItem.holder != actor))


def find_case_items(session: Session, case_id: str, state: str) -> Sequence[QueueItem]:
    """Return a case's items in the stored `state`: open, done or skipped. Each round can add one."""
    return session.scalars(select(QueueItem).filter_by(case_id=case_id, state=state)).all()


def find_takeover(session: Session, actor: str, item: QueueItem) -> EditConflict | None:
    """Return the conflict over the slices that another user has taken over from `actor`, or None."""
    if item.state != "open" and item.holder != actor:
        name = item.holder or "Someone else"
        if item.state == "skipped":
            message = f"{name} has skipped this case. What you submit is kept as a version not in use."
            return EditConflict(frozenset(range(item.case.grid.slice_count)), message)
        slices = frozenset(item.slices)
    else:
        holder = find_other_holder(session, actor, item.case_id)
        # An expired claim still counts while its holder has unsubmitted edits.
        if holder is None and item.holder in _find_other_authors(session, actor, item):
            holder = item.holder
        if holder is None:
            return None
        name, open_items = holder, find_case_items(session, item.case_id, "open")
        slices = frozenset(index for row in open_items if row.holder == holder for index in row.slices)
    return EditConflict(
        slices,
        f"{name} has taken this case over. What you submit for {format_slices(slices)} is kept as a "
        "version not in use.",
    )


def require_no_other_work(session: Session, actor: str, item: QueueItem) -> None:
    """Raise `ConflictError` if another user holds the case, or has edits that were not taken over."""
    require_no_other_holder(session, actor, item)
    if item.holder != actor and (authors := _find_other_authors(session, actor, item)):
        raise ConflictError(
            f"{', '.join(authors)} started this case and has unsubmitted work. Take it over on the worklist, "
            "or claim it with --take-over (take_over=true)."
        )


def require_no_other_holder(session: Session, actor: str, item: QueueItem) -> None:
    """Raise `ConflictError` if a user other than `actor` has a claim on the item's case."""
    if holder := find_other_holder(session, actor, item.case_id):
        raise ConflictError(f"{holder} is working on this case.")


def export_draft(
    site: TargetSite, actor: str, item_id: str, file_format: ContourFormat
) -> downloads.Download:
    """Return the item's draft as a file in `file_format`. Blocks until the draft exists."""
    with site.db.read() as session:
        item = get_row(session, QueueItem, item_id)
        labels = get_release_labels(session, item.round.release)
    classes = drafts.load_draft(site, item)
    metadata = ExportMetadata(item.created, item.draft_model_id)
    return downloads.export_contour(
        site, actor, item.case_id, "draft", classes, labels, file_format, item.slices, metadata=metadata
    )


def list_draft_candidates(site: TargetSite, item_id: str, paging: Paging) -> Page[CandidateInfo]:
    """Return one page of a queue item's candidates. Blocks until the item's draft exists."""
    with site.db.read() as session:
        item = get_row(session, QueueItem, item_id)
        release = item.round.release
    drafts.load_draft(site, item)
    return list_candidates(site, item.case, item_id, release, paging)


def list_rounds(site: TargetSite, paging: Paging, task: str | None = None) -> Page[RoundInfo]:
    """Return one page of the selection rounds, newest first."""
    with site.db.read() as session:
        query = select(Round).join(Release).where(match_task(session, Release.task_id, task))
        return fetch_page(session, query.order_by(Round.created.desc()), paging, RoundInfo.model_validate)


def get_embedding(site: TargetSite, round_id: str) -> Embedding:
    """Return the 2D embedding of the round's pool slices."""
    with site.db.read() as session:
        return Embedding.model_validate(get_row(session, Round, round_id).embedding)


def _get_item_fields(item: QueueItem) -> dict[str, Any]:
    reasons = {index: reason for reason, slices in item.wanted.items() for index in slices}
    holder = item.claimed_by
    return {
        "id": item.id,
        "task_id": item.case.task_id,
        "round_id": item.round_id,
        "case_id": item.case_id,
        "case_name": item.case.name,
        "patient": item.case.patient,
        "study_date": item.case.study_date,
        "state": item.state if item.state != "open" else "claimed" if holder else "waiting",
        "slices": [{"index": index, "reason": reasons[index]} for index in item.slices],
        "draft_model_id": item.draft_model_id,
        "claimed_by": holder,
        "claimed_until": item.held_until if holder else None,
        "skip_reason": item.skip_reason,
    }
