"""ORM tables common to the source and target sites."""

import json
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    ForeignKey,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from shared.imaging.model.grid import Grid

# The task that every site starts with. It is a source's only task, and holds the data from before tasks.
FIRST_TASK_ID = "task-000000000000"


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class UtcTime(TypeDecorator[datetime]):
    """A timezone-aware datetime, stored as naive UTC because SQLite has no time zones."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class TypedJson(TypeDecorator[Any]):
    """A JSON column that pydantic serialises and validates as `value_type`."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, value_type: Any) -> None:
        super().__init__()
        self.value_type = value_type
        self._adapter = TypeAdapter(value_type)

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.dump_python(value, mode="json")

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_python(value)


class NameTuple(TypeDecorator[tuple[str, ...]]):
    """A tuple of names stored as JSON text. PostgreSQL cannot compare or group by a JSON column."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: tuple[str, ...] | None, dialect: Dialect) -> str:
        return json.dumps(value or ())

    def process_result_value(self, value: str | None, dialect: Dialect) -> tuple[str, ...]:
        return tuple(json.loads(value or "[]"))


class Base(DeclarativeBase):
    noun: ClassVar[str]
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(column_0_label)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        datetime: UtcTime,
        list[int]: JSON,
        list[str]: JSON,
        dict[str, int]: JSON,
        dict[str, float]: JSON,
        dict[str, list[int]]: JSON,
        dict[str, Any]: JSON(none_as_null=True),
    }


class Record(Base):
    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True, sort_order=-2)
    created: Mapped[datetime] = mapped_column(default=get_utc_now, index=True, sort_order=-1)


class Token(Record):
    __tablename__ = "tokens"
    noun = "token"

    name: Mapped[str]
    role: Mapped[str]
    secret_hash: Mapped[str] = mapped_column(unique=True)
    expires: Mapped[datetime]
    revoked: Mapped[bool] = mapped_column(default=False)


class Account(Record):
    __tablename__ = "accounts"
    noun = "account"

    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    password_hash: Mapped[str]
    disabled: Mapped[bool] = mapped_column(default=False)


class LoginSession(Base):
    """An authenticated browser session."""

    __tablename__ = "sign_ins"

    secret_hash: Mapped[str] = mapped_column(primary_key=True)
    account_id: Mapped[str] = mapped_column(ForeignKey(Account.id))
    expires: Mapped[datetime]


class LoginAttempt(Base):
    """A recent failed or pending login. The name is hashed, because users mistype passwords into it."""

    __tablename__ = "password_tries"

    id: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[datetime] = mapped_column(default=get_utc_now)
    name_hash: Mapped[str]
    address: Mapped[str]


class AuditEntry(Base):
    __tablename__ = "audit_entries"

    id: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    actor: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str] = mapped_column(index=True)
    detail: Mapped[str]


class Cursor(Base):
    """The position up to which an append-only log has been processed."""

    __tablename__ = "cursors"

    name: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(BigInteger)


class FileDigest(Base):
    """The SHA-256 digest of a stored file, by its path relative to the data directory."""

    __tablename__ = "file_digests"

    path: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str]


class TaskRow(Record):
    """A segmentation task, such as nasopharynx or glioma."""

    __tablename__ = "tasks"
    noun = "task"

    name: Mapped[str] = mapped_column(unique=True)


class SiteLabel(Base):
    __tablename__ = "labels"

    task_id: Mapped[str] = mapped_column(ForeignKey(TaskRow.id), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]
    value: Mapped[int]
    aliases: Mapped[list[str]]


class CaseRow(Record):
    __tablename__ = "cases"
    # An image that is imported into two tasks is two cases, of the same patient.
    __table_args__ = (UniqueConstraint("digest", "task_id"),)
    noun = "case"

    task_id: Mapped[str] = mapped_column(ForeignKey(TaskRow.id), default=FIRST_TASK_ID, index=True)
    name: Mapped[str] = mapped_column(unique=True)
    patient: Mapped[str] = mapped_column(index=True)
    # If false, no patient ID was supplied, and `patient` equals the case's name.
    patient_stated: Mapped[bool] = mapped_column(default=False)
    digest: Mapped[str]
    grid: Mapped[Grid] = mapped_column(TypedJson(Grid))
    plane: Mapped[str]
    modality: Mapped[str | None]
    sequence: Mapped[str | None]
    contrast: Mapped[str | None]
    # Empty for one channel. Otherwise the first is the reference, which the other columns describe.
    channel_names: Mapped[tuple[str, ...]] = mapped_column(NameTuple, default=(), server_default="[]")
    body_part: Mapped[str | None]
    scanner: Mapped[str | None]
    protocol: Mapped[str | None]
    description: Mapped[str | None]
    study_date: Mapped[str | None]
    series_uid: Mapped[str | None]
    frame_of_reference: Mapped[str | None]
    confirmed: Mapped[bool] = mapped_column(default=False)
    # Imported unattended by DICOM routing, and therefore outside the pool until it has an annotation.
    is_routed: Mapped[bool] = mapped_column(default=False)
    commissioning_time: Mapped[datetime | None]  # when the case joined the commissioning set

    annotations: Mapped[list[Annotation]] = relationship(
        order_by="Annotation.version", lazy="selectin", cascade="all, delete-orphan"
    )

    @property
    def is_commissioning(self) -> bool:
        """Whether the case's patient is in the task's commissioning set, and so never trains."""
        return self.commissioning_time is not None


class Annotation(Record):
    """One submitted version. A case's contour merges the versions in use, and later versions win."""

    __tablename__ = "annotations"
    __table_args__ = (UniqueConstraint("case_id", "version"),)
    noun = "annotation"

    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"))
    version: Mapped[int]
    author: Mapped[str]
    origin: Mapped[str]
    digest: Mapped[str]
    # The stored class i + 1 is labels[i]; `reviewed` and `drawn` give each label's slices.
    labels: Mapped[list[str]]
    reviewed: Mapped[dict[str, list[int]]]
    drawn: Mapped[dict[str, list[int]]]
    # Reviewed slices with voxels that are neither a label nor background.
    unknown_slices: Mapped[list[int]] = mapped_column(server_default="[]")
    in_use: Mapped[bool]
    notes: Mapped[list[str]]


class ExportedContour(Base):
    """The fingerprint of a prediction or draft that was exported as a file."""

    __tablename__ = "exported_contours"

    fingerprint: Mapped[str] = mapped_column(primary_key=True)
    case_id: Mapped[str] = mapped_column(
        ForeignKey(CaseRow.id, ondelete="CASCADE"), primary_key=True, index=True
    )


class SavedWork(Base):
    """One user's unsubmitted edits to a case, a prediction or a queue item. Training never uses them.

    A submission clears the row but does not delete it, so that `revision` increases monotonically.
    """

    __tablename__ = "saved_work"

    sheet_id: Mapped[str] = mapped_column(primary_key=True)
    author: Mapped[str] = mapped_column(primary_key=True)
    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), index=True)
    window: Mapped[str]
    revision: Mapped[int]
    labels: Mapped[list[str]]
    slices: Mapped[dict[str, Any]]
    has_edits: Mapped[bool] = mapped_column(default=False, index=True)  # False: `slices` holds only times
    last_submission: Mapped[dict[str, Any] | None]  # replayed to a retried submission


class Job(Record):
    __tablename__ = "jobs"
    noun = "job"

    kind: Mapped[str]
    request: Mapped[dict[str, Any]]
    author: Mapped[str]
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    state: Mapped[str] = mapped_column(default="queued", index=True)
    stage: Mapped[str] = mapped_column(default="Waiting for a worker")
    progress: Mapped[float] = mapped_column(default=0.0)
    loss: Mapped[float | None]
    loss_curve: Mapped[list[tuple[float, float]]] = mapped_column(JSON, default=list)
    seconds_left: Mapped[float | None]
    result: Mapped[dict[str, Any] | None]
    error: Mapped[str | None]
    started: Mapped[datetime | None]
    finished: Mapped[datetime | None]

    queue: Mapped[str]
    workflow_id: Mapped[str]
    worker: Mapped[str | None]
    attempt: Mapped[int] = mapped_column(default=0)
    last_checkpoint: Mapped[float] = mapped_column(default=0.0)
    attempts_without_progress: Mapped[int] = mapped_column("fruitless_attempts", default=0)


class Worker(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    seen: Mapped[datetime]
    device: Mapped[str | None]
    fault: Mapped[str | None]
