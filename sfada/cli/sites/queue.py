"""Commands that an annotator uses on the annotation queue."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sfada.cli.connection import (
    AsJson,
    Commands,
    ContourFile,
    FileFormat,
    OutputDirectory,
    Task,
    get_target_client,
)
from sfada.console import output
from shared.core.errors import InvalidInputError


def list_queue_items(
    context: typer.Context,
    state: Annotated[
        Literal["waiting", "claimed", "done", "skipped"] | None,
        typer.Option(help="Default: waiting and claimed."),
    ] = None,
    as_json: AsJson = False,
    task: Task = None,
) -> None:
    """List the cases that await annotation."""
    output.print_table(
        get_target_client(context).list_queue_items(state, task),
        "id case_name state claimed_by slices.index",
        as_json,
    )


def claim_item(
    context: typer.Context,
    item_id: Annotated[str | None, typer.Argument(help="Default: the next waiting item.")] = None,
    output_directory: OutputDirectory = Path(),
    file_format: FileFormat = "auto",
    reopen: Annotated[
        bool, typer.Option("--reopen", help="Reopen ITEM_ID if it is done or skipped.")
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Claim ITEM_ID despite another annotator's saved edits.")
    ] = False,
    task: Task = None,
) -> None:
    """Claim a case, save its image and draft, and print the item's ID."""
    if (reopen or take_over) and not item_id:
        raise InvalidInputError("--reopen and --take-over require ITEM_ID. `queue` lists the items.")
    client = get_target_client(context)
    if item_id and reopen:
        claimed = client.reopen_item(item_id)
    else:
        claimed = (
            client.take_over_item(item_id) if item_id and take_over else client.claim_item(item_id, task)
        )
    print(claimed.id)
    output.print_status(f"Patient {claimed.patient}, case {claimed.case_name}")
    output.print_status(f"Image: {client.download_image(claimed.case_id, output_directory)}")
    output.print_status(f"Draft: {client.download_draft(claimed.id, output_directory, file_format)}")
    for requested_slice, instruction in zip(claimed.slices, claimed.directions, strict=True):
        output.print_status(f"Slice {requested_slice.index} ({requested_slice.reason}). {instruction}")


def submit_contour(
    context: typer.Context,
    item_id: str,
    contour: ContourFile,
    slices: Annotated[
        list[int] | None, typer.Option("--slice", help="An additional slice that you reviewed.")
    ] = None,
) -> None:
    """Submit the contour for an item's requested slices."""
    output.print_annotation_summary(get_target_client(context).submit_contour(item_id, contour, slices or ()))


def submit_no_tumour(context: typer.Context, item_id: str) -> None:
    """Confirm that an item's requested slices show no tumour."""
    output.print_annotation_summary(get_target_client(context).submit_no_tumour(item_id))


def skip_item(context: typer.Context, item_id: str, reason: Annotated[str, typer.Option()]) -> None:
    """Skip a case that cannot be contoured, and queue replacement slices."""
    job_id = get_target_client(context).skip_item(item_id, reason).replacement_job_id
    output.print_status(
        f"Skipped. {job_id} queues the replacement."
        if job_id
        else "Skipped. No replacement slice is available."
    )


COMMANDS: Commands = {
    "queue": list_queue_items,
    "claim": claim_item,
    "submit": submit_contour,
    "no-tumour": submit_no_tumour,
    "skip": skip_item,
}
