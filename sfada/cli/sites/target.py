"""`sfada target`: commands that run and manage a target site."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import typer

from sfada.cli.connection import (
    AsJson,
    FileFormat,
    Recipe,
    SplitNodes,
    Steps,
    Task,
    add_commands,
    create_site_app,
    get_target_client,
)
from sfada.cli.sites import (
    accounts,
    admin,
    cases,
    commissioning,
    deletion,
    maintenance,
    queue,
    routing,
    server,
    tasks,
)
from sfada.cli.sites.batch_download import download_predictions
from sfada.console import output
from sfada.console.job_progress import follow_job, run_job
from shared.core.errors import InvalidInputError
from shared.learning.config.options import (
    Adaptation,
    HealStep,
    LabelFreeMethod,
    Projection,
    SelectionMethod,
    Unit,
)

if TYPE_CHECKING:
    from target_site.schemas import ChannelNotes, ModelJobResult

Release = Annotated[str | None, typer.Option(help="Default: the one pulled last.")]
WithdrawalOverride = Annotated[
    bool, typer.Option("--override", help="Even if the model's release is withdrawn.")
]


def initialise_target(
    data_directory: server.DataDirectory, import_root: server.ImportRoot = None, port: server.Port = None
) -> None:
    """Create a target site, and print its first admin token."""
    server.initialise_site("target", data_directory, import_root=import_root, port=port)


def connect_source(
    context: typer.Context, invitation: Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
) -> None:
    """Connect to a source, using its admin's invitation."""
    from shared.release.invitation import read_invitation

    client = get_target_client(context)
    previous_keys = {source.id: source.public_key for source in client.list_sources()}
    source = client.connect_source(read_invitation(invitation.read_bytes()))
    if previous_keys.pop(source.id, source.public_key) != source.public_key:
        output.print_status(f"Replaced the signing key of {source.id}, which has the same address.")
    if previous_keys:
        output.print_status(f"Still connected: {', '.join(previous_keys)}. Pull from those with --source.")
    output.print_status(f"Connected to {source.url}. Next: pull.")


def list_sources(context: typer.Context, as_json: AsJson = False) -> None:
    """List the sources, most recently connected first."""
    output.print_table(get_target_client(context).list_sources(), "id url public_key", as_json)


def pull_release(
    context: typer.Context,
    release: Annotated[str | None, typer.Argument(help="Default: the newest.")] = None,
    file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A release as one file.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="Its ID. Default: the task's, or the one connected last.")
    ] = None,
    task: Task = None,
) -> None:
    """Fetch and verify a release, and print the ID of its model. The active model is unchanged."""
    from target_site.schemas import Pull, PullResult

    client = get_target_client(context)
    job = (
        client.upload_release(file, task)
        if file
        else client.start_job(Pull(task=task, release=release, source=source))
    )
    result = PullResult(**follow_job(client, job.id))
    _print_channel_notes(result)
    output.print_status(f"Verified {result.release_id}.")
    print(result.model_id)


def list_releases(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the pulled releases."""
    output.print_table(
        get_target_client(context).list_releases(task),
        "id created task_id source_id manifest.name manifest.publisher withdrawn manifest.validation_dice",
        as_json,
    )


def select_slices(
    context: typer.Context,
    budget: Annotated[str, typer.Option(help="A fraction (0.2 or 20%) or a slice count (40).")] = "20%",
    method: SelectionMethod = "default",
    projection: Projection | None = None,
    unit: Unit = "slice",
    release: Release = None,
    seed: int = 0,
    task: Task = None,
) -> None:
    """Select the most informative slices, and queue them for annotation."""
    from target_site.schemas import Select, SelectionResult

    fraction, slice_count = _parse_budget(budget)
    request = Select(
        task=task,
        share=fraction,
        slices=slice_count,
        method=method,
        projection=projection,
        unit=unit,
        release=release,
        seed=seed,
    )
    result = SelectionResult(**run_job(get_target_client(context), request))
    output.print_case_errors(result.left_out)
    _print_channel_notes(result)
    output.print_status(f"Queued {result.slices} of {result.pool_slices} slices, in {result.cases} cases.")


def adapt_model(
    context: typer.Context,
    method: Adaptation = "default",
    recipe: Recipe = None,
    steps: Steps = None,
    release: Release = None,
    seed: int = 0,
    task: Task = None,
) -> None:
    """Fine-tune on the annotations, and print the new model's ID."""
    from target_site.schemas import Adapt, ModelJobResult

    request = Adapt(task=task, method=method, recipe=recipe, steps=steps, release=release, seed=seed)
    model = ModelJobResult(**run_job(get_target_client(context), request))
    _print_verdict(model)
    print(model.id)


def adapt_label_free(
    context: typer.Context,
    method: LabelFreeMethod = "default",
    without: Annotated[
        list[str] | None, typer.Option(help=f"A step of HEAL to disable: {', '.join(get_args(HealStep))}.")
    ] = None,
    recipe: Recipe = None,
    steps: Steps = None,
    release: Release = None,
    seed: int = 0,
    task: Task = None,
) -> None:
    """Adapt to the site's images with no annotation, and print the new model's ID."""
    from target_site.schemas import AdaptLabelFree, ModelJobResult

    request = AdaptLabelFree(
        task=task,
        method=method,
        without=without or [],
        recipe=recipe,
        steps=steps,
        release=release,
        seed=seed,
    )
    model = ModelJobResult(**run_job(get_target_client(context), request))
    if note := model.settings["note"]:
        output.print_status(note)
    _print_verdict(model)
    print(model.id)


def list_models(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the models."""
    output.print_table(
        get_target_client(context).list_models(task),
        "id created kind active verdict annotated_slices release_id release_withdrawn",
        as_json,
    )


def compare_models(
    context: typer.Context, model: str, baseline: Annotated[str | None, typer.Argument()] = None
) -> None:
    """Score a model against its source, the active model and BASELINE, for its verdict."""
    from target_site.schemas import Compare, ModelJobResult

    _print_verdict(
        ModelJobResult(**run_job(get_target_client(context), Compare(model=model, baseline=baseline)))
    )


def activate_model(
    context: typer.Context,
    model: str,
    override: Annotated[
        bool, typer.Option("--override", help="Even if it is worse, unchecked or withdrawn.")
    ] = False,
) -> None:
    """Activate a model for predictions and drafts."""
    output.print_status(f"{get_target_client(context).activate_model(model, override).id} is active.")


def roll_back_model(context: typer.Context, task: Task = None) -> None:
    """Reactivate the previously active model."""
    output.print_status(f"{get_target_client(context).roll_back_model(task).id} is active again.")


def predict_contours(
    context: typer.Context,
    case: Annotated[list[str] | None, typer.Argument(help="Names or IDs. Default: every case.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: the active model.")] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", file_okay=False, help="The output directory.")
    ] = None,
    file_format: FileFormat = "auto",
    by_name: Annotated[bool, typer.Option("--by-name", help="Name the files after their cases.")] = False,
    override: WithdrawalOverride = False,
    task: Task = None,
    split_nodes: SplitNodes = False,
) -> None:
    """Contour cases, and print each prediction's ID, or with --out its file."""
    from target_site.schemas import Predict, PredictionResult

    client = get_target_client(context)
    result = PredictionResult(
        **run_job(
            client,
            Predict(
                task=task,
                cases=client.resolve_case_ids(case) if case else None,
                model=model,
                override=override,
            ),
        )
    )
    output.print_case_errors(result.left_out)
    _print_channel_notes(result)
    if output_directory is None:
        for prediction_id in result.predictions.values():
            print(prediction_id)
        return
    case_names = {case.id: case.name for case in client.list_cases()} if by_name else {}
    download_predictions(client, result.predictions, output_directory, file_format, case_names, split_nodes)


def list_predictions(
    context: typer.Context,
    as_json: AsJson = False,
    task: Task = None,
    flagged: Annotated[bool | None, typer.Option("--flagged/--not-flagged", help="Default: both.")] = None,
) -> None:
    """List the predictions."""
    output.print_table(
        get_target_client(context).list_predictions(task=task, flagged=flagged),
        "id created case_id case_name model_id release_withdrawn volumes_ml candidate_count outdated "
        "flags.code",
        as_json,
    )


def list_candidates(
    context: typer.Context,
    contour_id: Annotated[str, typer.Argument(help="The ID of a prediction or a queue item.")],
    as_json: AsJson = False,
) -> None:
    """List the components that post-processing removed from a prediction or a draft."""
    output.print_table(
        get_target_client(context).list_candidates(contour_id), "label volume_ml slices centre_mm", as_json
    )


def store_in_pacs(
    context: typer.Context,
    prediction_ids: list[str],
    file_format: Annotated[Literal["rtstruct", "seg"], typer.Option("--format")] = "rtstruct",
    override: WithdrawalOverride = False,
    split_nodes: SplitNodes = False,
) -> None:
    """Store predictions in the PACS, marked as automatic and unapproved."""
    from target_site.schemas import PacsStoreResult, StoreInPacs

    result = PacsStoreResult(
        **run_job(
            get_target_client(context),
            StoreInPacs(
                predictions=prediction_ids, format=file_format, split_nodes=split_nodes, override=override
            ),
        )
    )
    output.print_case_errors(result.refused, "Failed to store")
    output.print_status(f"Stored {len(result.stored)} predictions; {len(result.refused)} failed.")


def _parse_budget(text: str) -> tuple[float | None, int | None]:
    """Parse `text` into `(fraction, slice_count)`, of which exactly one is None."""
    try:
        if text.isdecimal():
            return None, int(text)
        return (float(text[:-1]) / 100 if text.endswith("%") else float(text)), None
    except ValueError:
        raise InvalidInputError(
            f"--budget must be a fraction (0.2 or 20%) or a slice count (40), not {text}."
        ) from None


def _print_channel_notes(result: ChannelNotes) -> None:
    for note in result.channel_notes:
        output.print_status(note)


def _print_verdict(model: ModelJobResult) -> None:
    output.print_case_errors(model.left_out)
    for comparison in model.comparisons:
        output.print_status(
            f"Dice on {len(comparison.patients)} {comparison.cohort_name} patients: {comparison.dice:.3f}, "
            f"against {comparison.baseline_dice:.3f} for the {comparison.baseline_kind} model "
            f"{comparison.baseline_id}."
        )
        for label in comparison.labels:
            output.print_status(
                f"  {label.label}: {label.detected_lesion_count} of {label.lesion_count} lesions detected, "
                f"against {label.baseline_detected_lesion_count}; "
                f"Dice {label.dice:.3f}, against {label.baseline_dice:.3f}."
            )
    output.print_status(model.objection or "It can be activated.")


app = create_site_app("target", "http://127.0.0.1:8100", "Run and manage a target site, which adapts models.")
add_commands(
    app,
    {
        "init": initialise_target,
        **server.COMMANDS,
        "inference": server.run_inference,
        "connect": connect_source,
        "sources": list_sources,
        **tasks.COMMANDS,
        "pull": pull_release,
        "releases": list_releases,
        "select": select_slices,
        **queue.COMMANDS,
        "adapt": adapt_model,
        "label-free": adapt_label_free,
        "models": list_models,
        "compare": compare_models,
        **commissioning.COMMANDS,
        "activate": activate_model,
        "rollback": roll_back_model,
        "predict": predict_contours,
        "predictions": list_predictions,
        "candidates": list_candidates,
        "pacs-store": store_in_pacs,
        **routing.COMMANDS,
        **cases.COMMANDS,
        **admin.COMMANDS,
        "delete-case": deletion.delete_case,
        "delete-patient": deletion.delete_patient,
        "delete-model": deletion.delete_model,
        "delete-prediction": deletion.delete_prediction,
        **accounts.COMMANDS,
        **maintenance.COMMANDS,
    },
)
