"""The tables of DICOM routing. `spool.storage` deletes a patient's series, which may have no case."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from shared.service.storage.tables import Base, CaseRow, Record, TypedJson, get_utc_now
from target_site.spool.schemas import Destination, Rule


class DestinationRow(Base):
    __tablename__ = "destinations"
    noun = "destination"

    name: Mapped[str] = mapped_column(primary_key=True)
    definition: Mapped[Destination] = mapped_column(TypedJson(Destination))


class RuleRow(Base):
    __tablename__ = "routing_rules"
    noun = "rule"

    name: Mapped[str] = mapped_column(primary_key=True)
    definition: Mapped[Rule] = mapped_column(TypedJson(Rule))  # `task` equals `task_id`
    task_id: Mapped[str]


class SpooledSeries(Record):
    """A series that the listener received."""

    __tablename__ = "spooled_series"
    __table_args__ = (UniqueConstraint("series_uid", "patient"),)
    noun = "received series"

    series_uid: Mapped[str]
    patient: Mapped[str] = mapped_column(index=True)
    study_uid: Mapped[str]
    frame_of_reference: Mapped[str]
    study_date: Mapped[str | None]
    modality: Mapped[str]
    description: Mapped[str]
    sender: Mapped[str]
    instance_count: Mapped[int] = mapped_column(default=0)
    expected_count: Mapped[int | None]
    byte_count: Mapped[int] = mapped_column(BigInteger, default=0)
    last_received: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    state: Mapped[str] = mapped_column(default="receiving", index=True)
    # While the state is "receiving": when the series counts as finished unless another instance arrives.
    due: Mapped[datetime]
    # True from the arrival of an instance until its association is released with no image rejected.
    is_interrupted: Mapped[bool] = mapped_column(default=True)

    runs: Mapped[list[RoutingRun]] = relationship(
        back_populates="series", order_by="RoutingRun.created", passive_deletes="all"
    )


class SpooledInstance(Base):
    """The latest received content of an instance. Its file is named by the digest, and never changes."""

    __tablename__ = "spooled_instances"

    series_id: Mapped[str] = mapped_column(ForeignKey(SpooledSeries.id, ondelete="CASCADE"), primary_key=True)
    instance_uid: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str]


class RoutingRun(Record):
    """The processing of one series by one rule, or the import of a returned structure set."""

    __tablename__ = "routing_runs"
    noun = "routing run"

    series_id: Mapped[str] = mapped_column(ForeignKey(SpooledSeries.id, ondelete="CASCADE"), index=True)
    rule: Mapped[str | None]  # no foreign key: a run outlives its rule
    state: Mapped[str] = mapped_column(default="pending", index=True)
    detail: Mapped[str | None]
    case_id: Mapped[str | None] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), index=True)
    job_id: Mapped[str | None]

    series: Mapped[SpooledSeries] = relationship(back_populates="runs")
    deliveries: Mapped[list[Delivery]] = relationship(order_by="Delivery.created", passive_deletes="all")


class Delivery(Record):
    """One stored DICOM object for one destination. Every attempt sends the same bytes."""

    __tablename__ = "deliveries"
    __table_args__ = (UniqueConstraint("instance_uid", "destination"),)
    noun = "delivery"

    case_id: Mapped[str] = mapped_column(ForeignKey(CaseRow.id, ondelete="CASCADE"), index=True)
    run_id: Mapped[str | None] = mapped_column(ForeignKey(RoutingRun.id, ondelete="SET NULL"), index=True)
    # No foreign keys: the record of a delivery outlives its contour, rule and destination.
    contour_id: Mapped[str]
    rule: Mapped[str | None]
    destination: Mapped[str]
    author: Mapped[str]
    modality: Mapped[str]
    instance_uid: Mapped[str]
    sha256: Mapped[str]
    state: Mapped[str] = mapped_column(default="pending")
    attempt_count: Mapped[int] = mapped_column(default=0)
    next_attempt: Mapped[datetime | None] = mapped_column(index=True)  # None unless pending
    sent: Mapped[datetime | None]
    error: Mapped[str | None]

    case: Mapped[CaseRow] = relationship()

    @property
    def case_name(self) -> str:
        return self.case.name
