"""Add the task of each release."""

import sqlalchemy as sa
from alembic import op

revision = "target_0004"
down_revision = "target_0003"


def upgrade() -> None:
    _add_release_task()
    _add_spool_tables()
    _add_routing_tables()
    _add_prediction_flags()
    _add_evaluations()
    _add_effort_columns()
    _add_planning_tables()


def _add_effort_columns() -> None:
    op.add_column("queue_items", sa.Column("click_count", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("queue_items", sa.Column("changed_outline_mm", sa.Double()))


def _add_release_task() -> None:
    op.add_column(
        "pulled_releases",
        sa.Column("task_id", sa.String(), nullable=False, server_default="task-000000000000"),
    )


def _add_prediction_flags() -> None:
    op.add_column(
        "predictions",
        sa.Column("is_quality_checked", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "prediction_flags",
        sa.Column("prediction_id", sa.String(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("code", sa.String(), nullable=False),
        sa.Column("label", sa.String(), nullable=True),
        sa.Column("message", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("prediction_id", "position", name="pk_prediction_flags"),
        sa.ForeignKeyConstraint(
            ["prediction_id"],
            ["predictions.id"],
            name="fk_prediction_flags_prediction_id",
            ondelete="CASCADE",
        ),
    )


def _add_evaluations() -> None:
    op.create_table(
        "evaluations",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("author", sa.String(), nullable=False),
        sa.Column("software_version", sa.String(), nullable=False),
        sa.Column("tolerance_mm", sa.Double(), nullable=False),
        sa.Column("models", sa.JSON(), nullable=False),
        sa.Column("scored_case_count", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_evaluations"),
    )
    op.create_index("ix_evaluations_created", "evaluations", ["created"])
    op.create_table(
        "evaluated_cases",
        sa.Column("evaluation_id", sa.String(), nullable=False),
        sa.Column("case_id", sa.String(), nullable=False),
        sa.Column("left_out", sa.String(), nullable=True),
        sa.Column("annotation_versions", sa.JSON(), nullable=False),
        sa.Column("scores", sa.JSON(), nullable=False),
        sa.Column("overlays", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("evaluation_id", "case_id", name="pk_evaluated_cases"),
        sa.ForeignKeyConstraint(
            ["evaluation_id"], ["evaluations.id"], name="fk_evaluated_cases_evaluation_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["case_id"], ["cases.id"], name="fk_evaluated_cases_case_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_evaluated_cases_case_id", "evaluated_cases", ["case_id"])


def _add_planning_tables() -> None:
    op.create_table(
        "planning_links",
        sa.Column("case_id", sa.String(), nullable=False),
        sa.Column("ct_series_uid", sa.String(), nullable=False),
        sa.Column("ct_frame_of_reference", sa.String(), nullable=False),
        sa.Column("ct_grid", sa.JSON(), nullable=False),
        sa.Column("method", sa.String(), nullable=False),
        sa.Column("mr_to_ct", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("case_id", "ct_series_uid", name="pk_planning_links"),
        sa.ForeignKeyConstraint(
            ["case_id"], ["cases.id"], name="fk_planning_links_case_id", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "agreements",
        sa.Column("case_id", sa.String(), nullable=False),
        sa.Column("annotation_id", sa.String(), nullable=False),
        sa.Column("prediction_id", sa.String(), nullable=False),
        sa.Column("model_id", sa.String(), nullable=False),
        sa.Column("predicted", sa.DateTime(), nullable=False),
        sa.Column("received", sa.DateTime(), nullable=False),
        sa.Column("review_time", sa.String(), nullable=False),
        sa.Column("ct_series_uid", sa.String(), nullable=True),
        sa.Column("scores", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("annotation_id", name="pk_agreements"),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name="fk_agreements_case_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["annotation_id"], ["annotations.id"], name="fk_agreements_annotation_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_agreements_case_id", "agreements", ["case_id"])
    op.create_index("ix_agreements_predicted", "agreements", ["predicted"])


def _add_spool_tables() -> None:
    text_columns = "series_uid", "study_uid", "frame_of_reference", "modality", "description", "sender"
    op.create_table(
        "spooled_series",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created", sa.DateTime(), nullable=False, index=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in text_columns),
        sa.Column("patient", sa.String(), nullable=False, index=True),
        sa.Column("study_date", sa.String()),
        sa.Column("instance_count", sa.Integer(), nullable=False),
        sa.Column("expected_count", sa.Integer()),
        sa.Column("byte_count", sa.BigInteger(), nullable=False),
        sa.Column("last_received", sa.DateTime(), nullable=False, index=True),
        sa.Column("state", sa.String(), nullable=False, index=True),
        sa.Column("due", sa.DateTime(), nullable=False),
        sa.Column("is_interrupted", sa.Boolean(), nullable=False),
        sa.UniqueConstraint("series_uid", "patient", name=op.f("uq_spooled_series_series_uid")),
    )
    op.create_table(
        "spooled_instances",
        sa.Column(
            "series_id", sa.String(), sa.ForeignKey("spooled_series.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("instance_uid", sa.String(), primary_key=True),
        sa.Column("sha256", sa.String(), nullable=False),
    )


def _add_routing_tables() -> None:
    op.create_table(
        "destinations",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("definition", sa.JSON(), nullable=False),
    )
    op.create_table(
        "routing_rules",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.Column("task_id", sa.String(), nullable=False),
    )
    op.create_table(
        "routing_runs",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created", sa.DateTime(), nullable=False, index=True),
        sa.Column(
            "series_id",
            sa.String(),
            sa.ForeignKey("spooled_series.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("case_id", sa.String(), sa.ForeignKey("cases.id", ondelete="CASCADE"), index=True),
        sa.Column("state", sa.String(), nullable=False, index=True),
        *(sa.Column(name, sa.String()) for name in ("rule", "detail", "job_id")),
    )
    text_columns = "contour_id", "destination", "author", "modality", "instance_uid", "sha256", "state"
    op.create_table(
        "deliveries",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created", sa.DateTime(), nullable=False, index=True),
        sa.Column(
            "case_id", sa.String(), sa.ForeignKey("cases.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("run_id", sa.String(), sa.ForeignKey("routing_runs.id", ondelete="SET NULL"), index=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in text_columns),
        *(sa.Column(name, sa.String()) for name in ("rule", "error")),
        sa.Column("attempt_count", sa.Integer(), nullable=False),
        sa.Column("next_attempt", sa.DateTime(), index=True),
        sa.Column("sent", sa.DateTime()),
        sa.UniqueConstraint("instance_uid", "destination", name=op.f("uq_deliveries_instance_uid")),
    )
