"""Terminal formatting. Results go to standard output, and status messages to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel

    from shared.service.schemas.cases import AnnotationInfo, RejectedCase


def print_status(message: str) -> None:
    """Print `message` to standard error, so that standard output contains only results."""
    print(sanitise_text(message), file=sys.stderr)


def sanitise_text(text: str) -> str:
    """Replace non-printable characters, so that untrusted names cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_json(value: BaseModel) -> None:
    print(value.model_dump_json(indent=2))


def print_table(rows: Iterable[BaseModel], columns: str, as_json: bool) -> None:
    """Print `rows` as an aligned table or, with `as_json`, as JSON with every field.

    `columns` is a space-separated list of field names, with dots for nested fields.
    """
    if as_json:
        print(json.dumps([row.model_dump(mode="json") for row in rows], indent=2))
        return
    paths = [column.split(".") for column in columns.split()]
    lines = [[path[-1].replace("_", " ").upper() for path in paths]]
    lines += [
        [sanitise_text(_format_cell(_get_nested_value(row.model_dump(), path))) for path in paths]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_case_errors(cases: Iterable[RejectedCase], prefix: str = "Excluded") -> None:
    """Print one status line per case, with `prefix`, the case's name and the cause."""
    for case in cases:
        print_status(f"{prefix} {case.name}: {case.cause}")


def _get_nested_value(value: Any, path: list[str]) -> Any:
    if path and isinstance(value, list):
        return [_get_nested_value(item, path) for item in value]
    return _get_nested_value(value[path[0]], path[1:]) if path and value is not None else value


def _format_cell(value: object) -> str:
    match value:
        case None | False:
            return "-"
        case True:
            return "yes"
        case float():
            return f"{value:.3g}"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M}"
        case Mapping():
            return " ".join(f"{key}={_format_cell(item)}" for key, item in value.items())
        case list() | tuple():
            return ", ".join(map(_format_cell, value))
    return str(value)


def print_annotation_summary(annotation: AnnotationInfo) -> None:
    """Print the version, reviewed slice count and notes of a stored annotation."""
    labels = ", ".join(annotation.reviewed)
    slices = {index for reviewed in annotation.reviewed.values() for index in reviewed}
    print_status(f"Stored version {annotation.version}: {len(slices)} slices reviewed for {labels}.")
    for note in annotation.notes:
        print_status(note)
    if not annotation.in_use:
        print_status("Another annotator took over the case, so this version is stored but not in use.")
