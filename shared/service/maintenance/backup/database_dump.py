"""Dumping and loading database rows as JSON lines, portable between SQLite and PostgreSQL.

Tables are reflected from the database, not taken from the ORM, so rows load into the schema revision that
they were dumped from.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby, islice
from typing import IO, Any

from sqlalchemy import JSON, Connection, DateTime, MetaData, Table, event, func, select

from shared.service.storage.database import Database
from shared.service.storage.tables import Base

BATCH_ROWS = 500


@contextmanager
def open_snapshot(database: Database) -> Iterator[Connection]:
    """Yield a connection with a consistent read snapshot that does not block writers."""
    with database.engine.connect() as connection:
        connection.exec_driver_sql(
            "BEGIN" if database.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        )
        yield connection


def dump_rows(connection: Connection, output: IO[bytes]) -> None:
    """Write one `[table, row]` JSON line per row. Omit DBOS's tables, because a restore cancels all jobs."""
    for table in _reflect_schema(connection).sorted_tables:
        if table.name in Base.metadata.tables:
            for row in connection.execute(select(table), execution_options={"yield_per": BATCH_ROWS}):
                line = json.dumps([table.name, dict(row._mapping)], default=datetime.isoformat)
                output.write(line.encode() + b"\n")


def load_rows(connection: Connection, lines: Iterable[bytes]) -> None:
    """Insert the rows that `dump_rows` wrote, and advance PostgreSQL's sequences past them."""
    tables = _reflect_schema(connection).tables
    for name, entries in groupby(map(json.loads, lines), key=lambda entry: entry[0]):
        table = tables[name]
        if connection.scalar(select(func.count()).select_from(table)):  # initial rows from a migration
            connection.execute(table.delete())
        rows = (_parse_datetimes(table, row) for _, row in entries)
        while batch := list(islice(rows, BATCH_ROWS)):
            connection.execute(table.insert(), batch)
        if (
            connection.dialect.name == "postgresql"
            and (serial_column := table.autoincrement_column) is not None
        ):
            sequence = func.pg_get_serial_sequence(table.name, serial_column.name)
            connection.execute(select(func.setval(sequence, func.max(serial_column))))


def _parse_datetimes(table: Table, row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: datetime.fromisoformat(value) if value and isinstance(table.c[name].type, DateTime) else value
        for name, value in row.items()
    }


def _reflect_schema(connection: Connection) -> MetaData:
    metadata = MetaData()

    @event.listens_for(metadata, "column_reflect")
    def preserve_json_nulls(_inspector: object, _table: object, column: dict[str, Any]) -> None:
        if isinstance(column["type"], JSON):
            column["type"] = JSON(none_as_null=True)

    metadata.reflect(connection)
    return metadata
