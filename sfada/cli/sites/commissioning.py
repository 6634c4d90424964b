"""Commands for a target's commissioning set and its evaluations."""

from pathlib import Path
from typing import Annotated

import typer

from sfada.cli.connection import AsJson, Commands, Task, get_target_client
from sfada.console import output
from sfada.console.job_progress import run_job
from shared.learning.config.options import DEFAULT_TOLERANCE_MM

Cases = Annotated[list[str], typer.Argument(help="Case names or IDs.")]
ReportDirectory = Annotated[
    Path | None, typer.Option("--out", file_okay=False, help="The directory for the HTML report and the CSV.")
]


def list_commissioning_cases(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the cases of the commissioning set, whose patients never train."""
    output.print_table(
        get_target_client(context).list_commissioning_cases(task),
        "id name patient reviewed_slices slices trained_model_ids",
        as_json,
    )


def add_commissioning_patients(context: typer.Context, case: Cases) -> None:
    """Add the cases' patients to the commissioning set."""
    client = get_target_client(context)
    cases = client.add_commissioning_patients(client.resolve_case_ids(case))
    for added_case in cases:
        if added_case.trained_model_ids:
            model_ids = " and ".join(added_case.trained_model_ids)
            output.print_status(f"{added_case.id} cannot score {model_ids}, which its patient trained.")
    output.print_status(f"The patients of {len(cases)} cases are in the commissioning set.")


def remove_commissioning_patients(context: typer.Context, case: Cases) -> None:
    """Remove the cases' patients from the commissioning set, so that later models may train on them."""
    client = get_target_client(context)
    client.remove_commissioning_patients(client.resolve_case_ids(case))
    output.print_status("Later models may train on these patients.")


def evaluate_models(
    context: typer.Context,
    model: Annotated[
        list[str] | None, typer.Argument(help="The first is the baseline. Default: the active model.")
    ] = None,
    tolerance_mm: Annotated[
        float, typer.Option(help="For surface Dice and added path.")
    ] = DEFAULT_TOLERANCE_MM,
    output_directory: ReportDirectory = None,
    task: Task = None,
) -> None:
    """Score models on the commissioning set, and print the evaluation's ID."""
    from target_site.schemas import Evaluate, EvaluationResult

    request = Evaluate(task=task, models=model or [], tolerance_mm=tolerance_mm)
    evaluation_id = EvaluationResult(**run_job(get_target_client(context), request)).evaluation_id
    print(evaluation_id)
    show_evaluation(context, evaluation_id, output_directory)


def list_evaluations(context: typer.Context, as_json: AsJson = False, task: Task = None) -> None:
    """List the evaluations."""
    output.print_table(
        get_target_client(context).list_evaluations(task), "id created task_id author", as_json
    )


def show_evaluation(
    context: typer.Context,
    evaluation_id: str,
    output_directory: ReportDirectory = None,
    as_json: AsJson = False,
) -> None:
    """Summarise an evaluation, and with --out download its report and CSV."""
    client = get_target_client(context)
    evaluation = client.get_evaluation(evaluation_id)
    if as_json:
        output.print_json(evaluation)
    output.print_case_errors(evaluation.left_out)
    for result in evaluation.results:
        dice = result.metrics.get("dice")
        dice_text = f"Dice {dice.mean:.3f} on {dice.patient_count} patients" if dice else "no patient has it"
        output.print_status(
            f"{result.model_id}, {result.label}: {dice_text}; {result.detected_lesion_count} of "
            f"{result.lesion_count} lesions detected; {result.false_positive_count} false positives."
        )
    if output_directory:
        for path in client.download_evaluation(evaluation_id, output_directory):
            output.print_status(f"Wrote {path}.")


COMMANDS: Commands = {
    "commissioning": list_commissioning_cases,
    "add-commissioning": add_commissioning_patients,
    "remove-commissioning": remove_commissioning_patients,
    "evaluate": evaluate_models,
    "evaluations": list_evaluations,
    "evaluation": show_evaluation,
}
