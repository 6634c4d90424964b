"""CSV encoding that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Return a header line and the `columns` of each of `rows`, with formula-like text escaped."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [columns, *([_escape_formula(row[column]) for column in columns] for row in rows)]
    )
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
