"""Connection options, client factories and the parameter types that several commands share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shared.core.errors import InvalidInputError
from shared.imaging.model.formats import ContourFormat
from shared.learning.config.options import RecipeName

if TYPE_CHECKING:
    from sfada.client.site import SiteClient
    from sfada.client.source import SourceClient
    from sfada.client.target import TargetClient


Commands = Mapping[str, Callable[..., None]]  # by command name
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with every field.")]
OutputDirectory = Annotated[Path, typer.Option("--out", file_okay=False, help="The output directory.")]
FileFormat = Annotated[
    ContourFormat, typer.Option("--format", help="auto is png for a 2D image, and nifti otherwise.")
]
SplitNodes = Annotated[
    bool, typer.Option("--split-nodes", help="One structure for each node, in rtstruct and seg.")
]
ContourFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
Recipe = Annotated[RecipeName | None, typer.Option(help="Default: fast.")]
Steps = Annotated[int | None, typer.Option(help="Maximum steps per stage. Default: from the recipe.")]
Task = Annotated[str | None, typer.Option(help="The task's name or ID, at a target with several tasks.")]
SkipConfirmation = Annotated[bool, typer.Option("--yes", help="Do not prompt for confirmation.")]


@dataclass(frozen=True)
class ConnectionOptions:
    kind: str
    url: str
    token: str | None
    ca_file: Path | None


def create_site_app(kind: str, default_url: str, help_text: str) -> typer.Typer:
    """Create the command group for a site of `kind`, with the connection options."""
    app = typer.Typer(help=help_text, no_args_is_help=True)

    @app.callback()
    def store_connection_options(
        context: typer.Context,
        url: Annotated[str, typer.Option(envvar="SFADA_URL", help="The site's address.")] = default_url,
        token: Annotated[str | None, typer.Option(envvar="SFADA_TOKEN")] = None,
        ca_file: Annotated[
            Path | None, typer.Option(envvar="SFADA_CA_FILE", exists=True, help="A CA certificate to trust.")
        ] = None,
    ) -> None:
        context.obj = ConnectionOptions(kind, url, token, ca_file)

    return app


def _create_client[Client: SiteClient](context: typer.Context, client_class: type[Client]) -> Client:
    """Create a client from the group's options. It is closed when the command finishes."""
    options: ConnectionOptions = context.obj
    if not options.token:
        raise InvalidInputError(
            "Set SFADA_TOKEN to your token. `init` prints the first token, and an admin can issue others."
        )
    client = client_class(options.url, options.token, options.ca_file)
    context.call_on_close(client.http.close)
    return client


def get_site_client(context: typer.Context) -> SiteClient:
    from sfada.client.site import SiteClient

    return _create_client(context, SiteClient)


def get_target_client(context: typer.Context) -> TargetClient:
    from sfada.client.target import TargetClient

    return _create_client(context, TargetClient)


def get_source_client(context: typer.Context) -> SourceClient:
    from sfada.client.source import SourceClient

    return _create_client(context, SourceClient)


def add_commands(app: typer.Typer, commands: Commands) -> None:
    """Register each function under its key, which is the command's name."""
    for name, command in commands.items():
        app.command(name)(command)
