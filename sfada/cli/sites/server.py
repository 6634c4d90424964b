"""Commands that create a site and run its processes. They run on the site's host."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

import typer

from sfada.cli.connection import Commands
from sfada.console import output
from sfada.server.supervisor import exit_with_parent
from shared.core.cpu_limit import apply_cpu_limit

DataDirectory = Annotated[
    Path, typer.Option("--data", envvar="SFADA_DATA", file_okay=False, help="The site's data directory.")
]
ImportRoot = Annotated[
    Path | None,
    typer.Option(
        exists=True, file_okay=False, resolve_path=True, help="The only directory that imports may read."
    ),
]
Host = Annotated[str | None, typer.Option(help="Default: loopback. Any other address requires TLS.")]
Port = Annotated[int | None, typer.Option()]
QueueName = Literal["training", "quick", "transfer"]
# A worker uses every core, so it runs at a lower scheduling priority than the API.
WORKER_NICENESS = 10


def initialise_site(kind: str, data_directory: Path, **settings: Any) -> None:
    """Create a site of `kind` with `settings`, and print its first admin token."""
    from sfada.server import launcher

    token = launcher.create_site(kind, data_directory, **settings)
    output.print_status(
        f"Created a {kind} site in {data_directory}. The admin token below is shown only once."
    )
    print(token)


def serve_site(
    context: typer.Context,
    data_directory: DataDirectory,
    host: Host = None,
    port: Port = None,
    api_only: Annotated[bool, typer.Option("--api-only", help="Run no process except the API.")] = False,
    init: Annotated[bool, typer.Option("--init", help="Create the site if it does not exist.")] = False,
) -> None:
    """Run the API, a worker, and a source's publisher or a target's inference process."""
    exit_with_parent()
    apply_cpu_limit()
    from sfada.server import launcher
    from shared.service.maintenance.initialisation import is_site_directory

    if init and not is_site_directory(data_directory):
        # Discard the token, because a server's output is logged. `admin-token` issues another.
        launcher.create_site(context.obj.kind, data_directory)
    launcher.serve_site(
        launcher.load_settings(context.obj.kind, data_directory, host=host, port=port), api_only
    )


def run_worker(
    context: typer.Context,
    data_directory: DataDirectory,
    queues: Annotated[
        list[str] | None, typer.Option("--queue", help="training, quick or transfer. Default: all.")
    ] = None,
) -> None:
    """Run only a worker."""
    if not set(queues or ()) <= set(get_args(QueueName)):
        raise typer.BadParameter(f"--queue must be one of {', '.join(get_args(QueueName))}")
    os.nice(WORKER_NICENESS)  # Niceness is per thread, so set it before any thread starts.
    exit_with_parent()
    apply_cpu_limit()
    from sfada.server import launcher

    launcher.run_worker(
        launcher.load_settings(context.obj.kind, data_directory),
        cast(list[QueueName], queues or get_args(QueueName)),
    )


def run_inference(data_directory: DataDirectory) -> None:
    """Run only the inference process, which answers clicks. It must share the API's host and --data."""
    exit_with_parent()
    apply_cpu_limit()
    from target_site.prompting.transport import RequestHandler, serve_requests

    def create_handler() -> RequestHandler:
        from sfada.server import launcher

        return launcher.create_inference_handler(data_directory)

    os.umask(0o077)
    serve_requests(data_directory, create_handler)


def issue_admin_token(context: typer.Context, data_directory: DataDirectory) -> None:
    """Print a new admin token, to replace lost or expired ones."""
    from sfada.server import launcher

    with launcher.open_site(launcher.load_settings(context.obj.kind, data_directory)) as site:
        print(launcher.issue_admin_token(site))


COMMANDS: Commands = {"serve": serve_site, "worker": run_worker, "admin-token": issue_admin_token}
