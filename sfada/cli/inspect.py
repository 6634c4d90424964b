"""`sfada inspect`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sfada.console import output
from shared.core.channel_names import parse_channel_names

if TYPE_CHECKING:
    from sfada.evaluation.inspection import Inspection


def inspect_input(
    path: Annotated[Path, typer.Argument(help="An image, a contour file, a zip archive or a directory.")],
    label: Annotated[Path | None, typer.Option(help="A contour file to align with the image.")] = None,
    series: Annotated[str | None, typer.Option(help="A series' UID, or a part of its description.")] = None,
    channels: Annotated[
        str, typer.Option(help="Sequences to combine into one case, such as T1c,T1,T2.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Explain what an import would read from a file or directory, or why it would fail."""
    from sfada.evaluation.inspection import inspect_path

    inspection = inspect_path(path, label, series, parse_channel_names(channels))
    if as_json:
        print(json.dumps(asdict(inspection), indent=2))
        return
    for line in _format_inspection(inspection):
        print(output.sanitise_text(line))


def _format_numbers(values: Iterable[float], separator: str) -> str:
    return separator.join(f"{value:.5g}" for value in values)


def _format_inspection(inspection: Inspection) -> Iterator[str]:
    if inspection.name:
        yield " ".join(filter(None, [inspection.name, inspection.modality, inspection.description]))
    if inspection.size and inspection.spacing and inspection.origin:
        size, spacing = _format_numbers(inspection.size, " x "), _format_numbers(inspection.spacing, " x ")
        yield (
            f"  {size} voxels of {spacing} mm, "
            f"{inspection.plane}, from LPS ({_format_numbers(inspection.origin, ', ')}) mm"
        )
    elif inspection.size:
        yield f"  2D image of {_format_numbers(inspection.size[:2], ' x ')} pixels, with no spacing"
    if inspection.channel_names:
        yield f"  Channels: {', '.join(inspection.channel_names)}"
    if inspection.case_id:
        yield f"  Written for case {inspection.case_id}"
    for structure in inspection.structures if inspection.has_spacing else ():
        volume = "one plane only" if structure.volume_ml is None else f"{structure.volume_ml:.3f} ml"
        yield f'  Structure "{structure.name}": {volume}'
    for name, volume_ml in inspection.label_volumes_ml.items():
        yield f'  Label "{name}": {volume_ml:.3f} ml'
    for name, pixel_count in inspection.label_pixel_counts.items():
        yield f'  Label "{name}": {pixel_count} pixels'
    for case in inspection.cases:
        yield from _format_inspection(case)
    yield from (f"  Note: {note}" for note in inspection.notes)
    if inspection.labels:
        yield "Labels: " + ", ".join(f"{name} = {value}" for name, value in inspection.labels.items())
    yield from (f"Import would fail: {problem.name}: {problem.cause}" for problem in inspection.problems)
