"""The `sfada` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sfada.cli import demo, evaluate, healthcheck, inspect, study
from sfada.cli.sites import source, target
from shared.core.errors import SfadaError, format_validation_errors

app = typer.Typer(
    help="Adapt a tumour segmenter to another hospital with few labels, without moving patient data.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.run_demo_command)
app.command("phantoms")(demo.generate_phantoms)
app.command("inspect")(inspect.inspect_input)
app.command("evaluate")(evaluate.evaluate_predictions)
app.command("study")(study.run_study_command)
app.command("suite")(study.run_suite_command)
app.command("healthcheck")(healthcheck.check_health)
app.add_typer(source.app, name="source")
app.add_typer(target.app, name="target")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sfada {version('sfada')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. An expected error prints one line and exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (SfadaError, OSError) as error:
        _exit_with_error(str(error))
    except ValueError as error:
        from pydantic import ValidationError

        if not isinstance(error, ValidationError):
            raise
        _exit_with_error(format_validation_errors(error.errors()))


def _exit_with_error(message: str) -> None:
    print(f"sfada: {message}", file=sys.stderr)
    raise SystemExit(2)
