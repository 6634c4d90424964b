"""Add tasks, and cases' scanner, protocol and channel names."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "service_0004"
down_revision = "service_0003"

FIRST_TASK_ID = "task-000000000000"


def upgrade() -> None:
    _add_tasks()
    op.add_column("cases", sa.Column("channel_names", sa.String(), nullable=False, server_default="[]"))
    _add_scanner_columns()
    op.add_column("cases", sa.Column("is_routed", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("cases", sa.Column("commissioning_time", sa.DateTime(), nullable=True))


def _add_scanner_columns() -> None:
    for name in "scanner", "protocol":
        op.add_column("cases", sa.Column(name, sa.String(), nullable=True))


def _add_tasks() -> None:
    tasks = op.create_table(
        "tasks",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_tasks"),
        sa.UniqueConstraint("name", name="uq_tasks_name"),
    )
    op.create_index("ix_tasks_created", "tasks", ["created"])
    utc_now = datetime.now(UTC).replace(tzinfo=None)
    op.execute(tasks.insert().values(id=FIRST_TASK_ID, created=utc_now, name="default"))
    with op.batch_alter_table("labels") as batch:
        batch.add_column(sa.Column("task_id", sa.String(), nullable=False, server_default=FIRST_TASK_ID))
        batch.create_foreign_key("fk_labels_task_id", "tasks", ["task_id"], ["id"])
        batch.drop_constraint("pk_labels", type_="primary")
        batch.create_primary_key("pk_labels", ["task_id", "position"])
    with _preserve_dependent_rows("cases"), op.batch_alter_table("cases") as batch:
        batch.add_column(sa.Column("task_id", sa.String(), nullable=False, server_default=FIRST_TASK_ID))
        batch.create_foreign_key("fk_cases_task_id", "tasks", ["task_id"], ["id"])
        batch.drop_constraint("uq_cases_digest", type_="unique")
        batch.create_unique_constraint("uq_cases_digest", ["digest", "task_id"])
    op.create_index("ix_cases_task_id", "cases", ["task_id"])


@contextmanager
def _preserve_dependent_rows(table_name: str) -> Iterator[None]:
    """Copy the rows that depend on `table_name` aside, and insert them again after the block.

    SQLite changes a constraint by dropping and recreating the table, which cascades to those rows, and it
    cannot disable foreign keys inside a transaction.
    """
    dependent_names: list[str] = []
    if op.get_bind().dialect.name == "sqlite":
        metadata = sa.MetaData()
        metadata.reflect(op.get_bind())
        for table in metadata.sorted_tables:
            if any(key.column.table.name in (table_name, *dependent_names) for key in table.foreign_keys):
                dependent_names.append(table.name)
    for name in reversed(dependent_names):
        op.execute(f'CREATE TABLE "{name}_copy" AS SELECT * FROM "{name}"')
        op.execute(f'DELETE FROM "{name}"')
    yield
    for name in dependent_names:
        op.execute(f'INSERT INTO "{name}" SELECT * FROM "{name}_copy"')
        op.drop_table(f"{name}_copy")
