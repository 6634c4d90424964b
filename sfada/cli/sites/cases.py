"""Commands for cases, annotations and labels, at either site."""

import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sfada.cli.connection import (
    AsJson,
    Commands,
    ContourFile,
    FileFormat,
    OutputDirectory,
    SplitNodes,
    Task,
    get_site_client,
)
from sfada.console import output
from sfada.console.job_progress import run_job
from shared.core.errors import NotFoundError

if TYPE_CHECKING:
    from shared.service.schemas.cases import ImportReport

Sequence = Annotated[str | None, typer.Option(help="Such as T1 or T1c. Default: from the DICOM tags.")]
Channels = Annotated[
    list[str] | None,
    typer.Option(
        help="Sequences to combine into one case per study, such as T1c,T1,T2. Default: the model's."
    ),
]
Series = Annotated[
    list[str] | None, typer.Option(help="A Series Instance UID to import from a DICOM export.")
]
Description = Annotated[str | None, typer.Option(help="Import series whose description contains this text.")]
Split = Annotated[
    Literal["train", "test"] | None, typer.Option(help="Import only this split of dataset.json.")
]
Contours = Annotated[
    bool | None,
    typer.Option(
        "--contours/--no-contours", help="Also import contours. Default: yes at a source, no at a target."
    ),
]
ContourSeries = Annotated[
    list[str] | None,
    typer.Option(help="The Series Instance UID of an RTSTRUCT or SEG to use as the contours."),
]
CaseName = Annotated[str, typer.Argument(help="The case's name or ID.")]
Commissioning = Annotated[
    bool,
    typer.Option("--commissioning", help="At a target: import with contours, as patients who never train."),
]


def import_directory(
    context: typer.Context,
    directory: Annotated[str, typer.Argument(help="On the server, under its import root.")],
    sequence: Sequence = None,
    channels: Channels = None,
    series: Series = None,
    description: Description = None,
    split: Split = None,
    contours: Contours = None,
    contour_series: ContourSeries = None,
    commissioning: Commissioning = False,
    task: Task = None,
) -> None:
    """Import a data set directory or a DICOM export from the server's file system."""
    from shared.service.schemas.cases import ImportReport
    from shared.service.schemas.jobs import ImportDirectory

    request = ImportDirectory(
        task=task,
        folder=directory,
        sequence=sequence,
        channels=channels or [],
        series=series or [],
        description=description,
        split=split,
        contours=contours,
        contour_series=contour_series or [],
        commissioning=commissioning,
    )
    _print_import_report(ImportReport(**run_job(get_site_client(context), request)))


def upload_cases(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(exists=True, help="An image, a zip archive or a directory.")],
    label: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The image's contour.")
    ] = None,
    name: str | None = None,
    patient: str | None = None,
    sequence: Sequence = None,
    channels: Channels = None,
    series: Series = None,
    description: Description = None,
    split: Split = None,
    contours: Contours = None,
    contour_series: ContourSeries = None,
    commissioning: Commissioning = False,
    task: Task = None,
) -> None:
    """Import files from this machine."""
    from shared.service.schemas.cases import ImportOptions

    options = ImportOptions(
        task=task,
        patient=patient,
        sequence=sequence,
        channels=channels or [],
        series=series or [],
        description=description,
        split=split,
        contours=contours,
        contour_series=contour_series or [],
        commissioning=commissioning,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        _print_import_report(
            get_site_client(context).upload_cases(
                _zip_directory(path, Path(temporary_directory)) if path.is_dir() else path,
                label,
                name,
                options,
            )
        )


def search_pacs(
    context: typer.Context,
    patient_id: str | None = None,
    study_date: Annotated[str | None, typer.Option(help="YYYYMMDD, or a range with a hyphen.")] = None,
    description: Description = None,
    modality: str = "MR",
    as_json: AsJson = False,
) -> None:
    """List series in the PACS."""
    from shared.service.schemas.jobs import PacsSearchResult, SearchPacs

    request = SearchPacs(
        patient_id=patient_id, study_date=study_date, description=description, modality=modality
    )
    result = PacsSearchResult(**run_job(get_site_client(context), request))
    output.print_table(
        result.series, "patient_id study_date modality description study_uid series_uid", as_json
    )


def import_from_pacs(
    context: typer.Context,
    study_uid: str,
    series_uid: list[str],
    description: Annotated[
        str | None, typer.Option(help="The volume to import from a multi-volume series.")
    ] = None,
    sequence: Sequence = None,
    channels: Channels = None,
    contours: Contours = None,
    contour_series: ContourSeries = None,
    commissioning: Commissioning = False,
    task: Task = None,
) -> None:
    """Import series of one study from the PACS."""
    from shared.service.schemas.cases import ImportReport
    from shared.service.schemas.jobs import ImportFromPacs, PacsSeriesId

    series = [PacsSeriesId(study_uid=study_uid, series_uid=uid) for uid in series_uid]
    request = ImportFromPacs(
        task=task,
        series=series,
        description=description,
        sequence=sequence,
        channels=channels or [],
        contours=contours,
        contour_series=contour_series or [],
        commissioning=commissioning,
    )
    _print_import_report(ImportReport(**run_job(get_site_client(context), request)))


def list_cases(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the cases."""
    output.print_table(
        get_site_client(context).list_cases(task),
        "id name patient plane slices reviewed_slices sequence channel_names left_out",
        as_json,
    )


def confirm_cases(
    context: typer.Context,
    case: Annotated[list[str], typer.Argument(help="Names or IDs.")],
    whole_group: Annotated[
        bool, typer.Option("--group", help="Include every case with the same acquisition.")
    ] = False,
) -> None:
    """Let models use cases whose plane, modality, sequence, contrast or body part differs."""
    client = get_site_client(context)
    client.confirm_cases(client.resolve_case_ids(case), whole_group)


def list_case_groups(context: typer.Context, as_json: AsJson = False) -> None:
    """List the groups of cases that are excluded because of an acquisition mismatch."""
    output.print_table(
        get_site_client(context).list_case_groups(),
        "example_case_id case_count acquisition mismatch",
        as_json,
    )


def add_annotation(
    context: typer.Context,
    case: CaseName,
    contour: ContourFile,
    slices: Annotated[
        list[int] | None, typer.Option("--slice", help="Default: the whole case was reviewed.")
    ] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Accept a model's unchanged contour as yours.")
    ] = False,
) -> None:
    """Add an existing contour file to a case as an annotation."""
    client = get_site_client(context)
    output.print_annotation_summary(
        client.add_annotation(client.resolve_case_ids([case])[0], contour, slices or (), accept)
    )


def list_annotations(context: typer.Context, case: CaseName, as_json: AsJson = False) -> None:
    """List a case's annotation versions."""
    client = get_site_client(context)
    output.print_table(
        client.list_annotations(client.resolve_case_ids([case])[0]),
        "id version created author origin in_use drawn",
        as_json,
    )


def export_annotation(
    context: typer.Context,
    annotation_id: str,
    output_directory: OutputDirectory = Path(),
    file_format: FileFormat = "auto",
    split_nodes: SplitNodes = False,
) -> None:
    """Save a case's contour as of this annotation version."""
    print(
        get_site_client(context).download_annotation(
            annotation_id, output_directory, file_format, split_nodes
        )
    )


def list_labels(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the labels and their aliases."""
    output.print_table(get_site_client(context).list_labels(task), "name value aliases", as_json)


def update_label(
    context: typer.Context,
    name: str,
    alias: Annotated[
        list[str] | None,
        typer.Option(help="Another structure name, or a pattern such as 'GTVn*', for this label."),
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Remove a source's label that has no contours.")
    ] = False,
    task: Task = None,
) -> None:
    """Add aliases to a label. At a source, a new name adds a label."""
    from shared.release.manifest import LabelEntry

    client = get_site_client(context)
    labels_by_name = {entry.name: entry for entry in client.list_labels(task)}
    if remove:
        if labels_by_name.pop(name, None) is None:
            raise NotFoundError(f"The site has no label '{name}'.")
        client.set_labels(list(labels_by_name.values()), task)
        return
    entry = labels_by_name.get(name) or LabelEntry(
        name=name, value=max((other.value for other in labels_by_name.values()), default=0) + 1
    )
    labels_by_name[name] = LabelEntry(name=name, value=entry.value, aliases=(*entry.aliases, *(alias or ())))
    client.set_labels(list(labels_by_name.values()), task)


def _print_import_report(report: ImportReport) -> None:
    output.print_table(report.cases, "id name new annotated notes", as_json=False)
    output.print_case_errors(report.refused, "Failed to import")
    for note in report.notes:
        output.print_status(note)
    output.print_status(f"Imported {len(report.cases)} cases; {len(report.refused)} failed.")


def _zip_directory(directory: Path, temporary_directory: Path) -> Path:
    from shared.imaging.files.file_index import get_filesystem_root, list_directory

    file_index = list_directory(directory, get_filesystem_root(directory))
    for _, cause in file_index.problems:
        output.print_status(cause)
    path = temporary_directory / "upload.zip"
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for name, file in sorted(file_index.files.items()):
            archive.write(file, name)
    return path


COMMANDS: Commands = {
    "import": import_directory,
    "upload": upload_cases,
    "pacs-search": search_pacs,
    "pacs-import": import_from_pacs,
    "cases": list_cases,
    "case-groups": list_case_groups,
    "confirm": confirm_cases,
    "annotate": add_annotation,
    "annotations": list_annotations,
    "export-annotation": export_annotation,
    "labels": list_labels,
    "label": update_label,
}
