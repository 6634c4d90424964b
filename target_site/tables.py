"""The target site's tables. They reference patients only through cases, so case deletion is complete."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, Index, UniqueConstraint, select
from sqlalchemy.orm import Mapped, Session, mapped_column, relationship

from shared.imaging.model.grid import Grid
from shared.learning.evaluation.label_score import LabelScore
from shared.release.manifest import Manifest
from shared.service.storage.tables import (
    FIRST_TASK_ID,
    Annotation,
    Base,
    CaseRow,
    Record,
    TypedJson,
    get_utc_now,
)
from target_site.schemas import ModelProvenance

# Increment when a stored model's output changes. Version 1 deleted all but the largest lesions.
POSTPROCESSING_VERSION = 2

# The ID of a site's first source. Releases stored before `target_0003` belong to it.
FIRST_SOURCE_ID = "source-000000000000"


class Release(Record):
    """A release pulled from a source site."""

    __tablename__ = "pulled_releases"
    noun = "release"

    manifest: Mapped[Manifest] = mapped_column(TypedJson(Manifest))
    withdrawn: Mapped[bool] = mapped_column(default=False)
    source_id: Mapped[str] = mapped_column(default=FIRST_SOURCE_ID)
    task_id: Mapped[str] = mapped_column(default=FIRST_TASK_ID)


def get_latest_release(session: Session, task_id: str) -> Release | None:
    """Return the task's most recently pulled release that is not withdrawn, or None."""
    query = select(Release).filter_by(task_id=task_id, withdrawn=False)
    return session.scalar(query.order_by(Release.created.desc()))


class ModelRow(Record):
    """A source, adapted or label-free model."""

    __tablename__ = "models"
    noun = "model"

    release_id: Mapped[str] = mapped_column(ForeignKey(Release.id))
    kind: Mapped[str]
    settings: Mapped[dict[str, Any]] = mapped_column(default=dict)
    annotated_slices: Mapped[int] = mapped_column(default=0)
    annotation_versions: Mapped[dict[str, list[int]]] = mapped_column(default=dict, deferred=True)
    withdrawal_overridden: Mapped[bool] = mapped_column(default=False)

    release: Mapped[Release] = relationship()

    @property
    def task_id(self) -> str:
        """The task of the model's release."""
        return self.release.task_id


class HoldoutCase(Base):
    """A case whose patient is permanently excluded from the training of the case's task."""

    __tablename__ = "check_cases"

    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), primary_key=True)


class Comparison(Record):
    """Scores of a model and a baseline on the hold-out patients' reviewed slices, for their common labels."""

    __tablename__ = "comparisons"
    noun = "comparison"

    model_id: Mapped[str] = mapped_column(ForeignKey(ModelRow.id), index=True)
    baseline_id: Mapped[str] = mapped_column(ForeignKey(ModelRow.id))
    dice: Mapped[float]
    baseline_dice: Mapped[float]
    # Dice per patient, keyed by the ID of one of the patient's cases.
    by_case: Mapped[dict[str, float]]
    baseline_by_case: Mapped[dict[str, float]]
    # Case ID -> label name -> the LabelCounts of the model and of the baseline. Empty before target_0003.
    label_counts: Mapped[dict[str, Any]] = mapped_column(default=dict)


class Activation(Base):
    """An activation event. A task's latest one that is not rolled back defines its active model."""

    __tablename__ = "activations"

    id: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[datetime] = mapped_column(default=get_utc_now)
    model_id: Mapped[str] = mapped_column(ForeignKey(ModelRow.id))
    rolled_back: Mapped[bool] = mapped_column(default=False)


class Round(Record):
    """The parameters and totals of one select job."""

    __tablename__ = "rounds"
    noun = "round"

    release_id: Mapped[str] = mapped_column(ForeignKey(Release.id))
    method: Mapped[str]
    projection: Mapped[str | None]
    unit: Mapped[str]
    slices: Mapped[int]
    cases: Mapped[int]
    pool_slices: Mapped[int]
    embedding: Mapped[dict[str, Any]] = mapped_column(deferred=True)

    release: Mapped[Release] = relationship()


class QueueItem(Record):
    """A request to annotate the slices of one case that a round selected."""

    __tablename__ = "queue_items"
    __table_args__ = (
        Index("ix_queue_items_in_order", "state", "created", "id"),
        Index("ix_queue_items_totals", "state", "held_until", "slice_count"),
    )
    noun = "queue item"

    round_id: Mapped[str] = mapped_column(ForeignKey(Round.id))
    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), index=True)
    # The requested slice indices, by selection reason.
    wanted: Mapped[dict[str, list[int]]]
    slice_count: Mapped[int]  # the total in `wanted`, stored for SQL aggregation
    draft_model_id: Mapped[str]  # no foreign key: a closed item outlives a deleted model
    # The stored draft has post-processing version 1, and is regenerated before it is used.
    has_outdated_draft: Mapped[bool] = mapped_column(default=False)
    # An open item is claimed while `held_until` is in the future, so expiry needs no cleanup task.
    state: Mapped[str] = mapped_column(default="open")
    holder: Mapped[str | None]
    held_until: Mapped[datetime | None]
    past_holders: Mapped[list[str]] = mapped_column(default=list)
    skip_reason: Mapped[str | None]
    closed: Mapped[datetime | None]
    # Editing time by slice index, and the difference between the submission and the draft.
    seconds: Mapped[dict[str, float]] = mapped_column(default=dict)
    changed_slices: Mapped[list[int]] = mapped_column(default=list)
    draft_dice: Mapped[float | None]
    click_count: Mapped[int] = mapped_column(default=0)
    changed_outline_mm: Mapped[float | None]  # None before target_0004

    case: Mapped[CaseRow] = relationship(lazy="selectin")
    round: Mapped[Round] = relationship()

    @property
    def slices(self) -> list[int]:
        """The requested slice indices, in ascending order."""
        return sorted(index for slices in self.wanted.values() for index in slices)

    @property
    def claimed_by(self) -> str | None:
        """The holder of an unexpired claim, or None."""
        is_claimed = self.state == "open" and self.held_until is not None and self.held_until > get_utc_now()
        return self.holder if is_claimed else None


class PredictionFlag(Base):
    """A quality flag of a prediction."""

    __tablename__ = "prediction_flags"

    prediction_id: Mapped[str] = mapped_column(
        ForeignKey("predictions.id", ondelete="CASCADE"), primary_key=True
    )
    position: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    code: Mapped[str]
    label: Mapped[str | None]
    message: Mapped[str]


class Prediction(Record):
    """A model's contour of a case, for one post-processing version."""

    __tablename__ = "predictions"
    __table_args__ = (UniqueConstraint("case_id", "model_id", "postprocessing_version"),)
    noun = "prediction"

    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"))
    model_id: Mapped[str] = mapped_column(ForeignKey(ModelRow.id))
    volumes_ml: Mapped[dict[str, float]]
    postprocessing_version: Mapped[int] = mapped_column(default=POSTPROCESSING_VERSION)
    candidate_count: Mapped[int | None]
    is_quality_checked: Mapped[bool] = mapped_column(default=False)  # false before target_0004

    flags: Mapped[list[PredictionFlag]] = relationship(
        order_by=PredictionFlag.position, lazy="selectin", cascade="all, delete-orphan"
    )
    case: Mapped[CaseRow] = relationship(lazy="selectin")
    model: Mapped[ModelRow] = relationship()

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier post-processing version, which deleted lesions, produced the contour."""
        return self.postprocessing_version < POSTPROCESSING_VERSION


class Evaluation(Record):
    """The parameters of one evaluate job. It outlives the deletion of its models."""

    __tablename__ = "evaluations"
    noun = "evaluation"

    task_id: Mapped[str]
    author: Mapped[str]
    software_version: Mapped[str]
    tolerance_mm: Mapped[float]
    models: Mapped[list[ModelProvenance]] = mapped_column(TypedJson(list[ModelProvenance]))
    scored_case_count: Mapped[int]  # including cases that were deleted later


@dataclass(frozen=True)
class Overlay:
    """The subject of an evaluation's stored image."""

    model_id: str
    label: str
    slice_index: int


class EvaluatedCase(Base):
    """An evaluation's scores for one commissioning case, or the reason why it has none."""

    __tablename__ = "evaluated_cases"

    evaluation_id: Mapped[str] = mapped_column(
        ForeignKey(Evaluation.id, ondelete="CASCADE"), primary_key=True
    )
    case_id: Mapped[str] = mapped_column(
        ForeignKey(CaseRow.id, ondelete="CASCADE"), primary_key=True, index=True
    )
    left_out: Mapped[str | None]
    annotation_versions: Mapped[list[int]]
    # Model ID -> label name -> score.
    scores: Mapped[dict[str, dict[str, LabelScore]]] = mapped_column(
        TypedJson(dict[str, dict[str, LabelScore]])
    )
    overlays: Mapped[list[Overlay]] = mapped_column(TypedJson(list[Overlay]))

    case: Mapped[CaseRow] = relationship(lazy="selectin")


class PlanningLinkRow(Base):
    """The geometry with which a case's contours were last written on a planning CT."""

    __tablename__ = "planning_links"

    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), primary_key=True)
    ct_series_uid: Mapped[str] = mapped_column(primary_key=True)
    ct_frame_of_reference: Mapped[str]
    ct_grid: Mapped[Grid] = mapped_column(TypedJson(Grid))
    method: Mapped[str]
    mr_to_ct: Mapped[list[list[float]]] = mapped_column(TypedJson(list[list[float]]))


class Agreement(Base):
    """The scores of a prediction against the approved structure set that became an annotation."""

    __tablename__ = "agreements"

    annotation_id: Mapped[str] = mapped_column(
        ForeignKey(Annotation.id, ondelete="CASCADE"), primary_key=True
    )
    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), index=True)
    # No foreign keys: the trend outlives a deleted prediction or model.
    prediction_id: Mapped[str]
    model_id: Mapped[str]
    predicted: Mapped[datetime] = mapped_column(index=True)
    received: Mapped[datetime] = mapped_column(default=get_utc_now)
    review_time: Mapped[str]  # as in `Contours.review_time`
    ct_series_uid: Mapped[str | None]  # set if the structure set is on a planning CT
    scores: Mapped[dict[str, LabelScore]] = mapped_column(TypedJson(dict[str, LabelScore]))  # by label name
