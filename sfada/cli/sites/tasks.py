"""Commands that manage a target site's tasks."""

from typing import Annotated

import typer

from sfada.cli.connection import AsJson, Commands, get_target_client
from sfada.console import output

TaskArgument = Annotated[str, typer.Argument(help="The task's name or ID.")]


def list_tasks(context: typer.Context, as_json: AsJson = False) -> None:
    """List the tasks."""
    output.print_table(
        get_target_client(context).list_tasks(), "id name labels case_count active_model_id", as_json
    )


def add_task(context: typer.Context, name: str) -> None:
    """Add a task with its own labels, cases, queue and models, and print its ID."""
    print(get_target_client(context).create_task(name).id)


def rename_task(context: typer.Context, task: TaskArgument, name: str) -> None:
    """Change a task's name."""
    client = get_target_client(context)
    client.rename_task(client.find_task(task).id, name)


def delete_task(context: typer.Context, task: TaskArgument) -> None:
    """Delete a task that has no cases and no releases."""
    client = get_target_client(context)
    client.delete_task(client.find_task(task).id)


COMMANDS: Commands = {
    "tasks": list_tasks,
    "add-task": add_task,
    "rename-task": rename_task,
    "delete-task": delete_task,
}
