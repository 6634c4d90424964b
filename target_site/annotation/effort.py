"""Statistics on annotation time and on the changes made to drafts."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import lazyload

from shared.core.base_models import ResponseModel
from shared.learning.config.cases import Labels
from shared.learning.evaluation.metrics import compute_added_path
from target_site.site import TargetSite
from target_site.tables import ModelRow, QueueItem


class Effort(ResponseModel):
    """Annotation effort for one draft model in one month."""

    month: str
    model_id: str = Field(description="The model that generated the drafts")
    model_kind: str
    cases: int
    slices: int
    changed_slices: int
    draft_dice: float = Field(description="Dice between draft and submission, averaged over cases")
    timed_slices: int = Field(description="Number of requested slices submitted from the browser editor")
    seconds: float = Field(description="Editing time of those submissions, including neighbouring slices")
    click_count: int = Field(description="Clicks and boxes given to the click model, including those undone")
    changed_outline_mm: float | None = Field(
        description="Length of outline changed on the requested slices. Null if no submission recorded it"
    )


def measure_changed_outline(draft: Labels, submitted: Labels, spacing: Sequence[float]) -> float:
    """Return the length in mm of outline that differs between two (slices, rows, columns) stacks.

    Each label on each slice counts the added or the removed outline, whichever is longer, so that a moved
    boundary counts once and a deleted lesion counts too.
    """
    length_mm = 0.0
    for planes in zip(draft, submitted, strict=True):
        for value in np.setdiff1d(np.union1d(*planes), [0]):
            before, after = (plane[None] == value for plane in planes)
            length_mm += max(
                compute_added_path(before, after, spacing, tolerance_mm=0),
                compute_added_path(after, before, spacing, tolerance_mm=0),
            )
    return length_mm


def _sum_changed_outlines(items: Sequence[QueueItem]) -> float | None:
    lengths_mm = [item.changed_outline_mm for item in items if item.changed_outline_mm is not None]
    return sum(lengths_mm) if lengths_mm else None


def summarise_effort(site: TargetSite) -> list[Effort]:
    """Aggregate the completed queue items by month and draft model, newest first."""
    query = (
        select(QueueItem, ModelRow.kind)
        .outerjoin(ModelRow, ModelRow.id == QueueItem.draft_model_id)
        .where(QueueItem.state == "done", QueueItem.draft_dice.is_not(None))
        .options(lazyload(QueueItem.case))
        .order_by(QueueItem.closed.desc())
    )
    groups = defaultdict[tuple[str, str, str], list[QueueItem]](list)
    with site.db.read() as session:
        for item, kind in session.execute(query):
            groups[f"{item.closed:%Y-%m}", item.draft_model_id, kind or "deleted"].append(item)
    return [
        Effort(
            month=month,
            model_id=model_id,
            model_kind=kind,
            cases=len(items),
            slices=sum(len(item.slices) for item in items),
            changed_slices=sum(len(item.changed_slices) for item in items),
            draft_dice=fmean(item.draft_dice or 0 for item in items),
            timed_slices=sum(len(item.slices) for item in items if item.seconds),
            seconds=sum(sum(item.seconds.values()) for item in items),
            click_count=sum(item.click_count for item in items),
            changed_outline_mm=_sum_changed_outlines(items),
        )
        for (month, model_id, kind), items in groups.items()
    ]
