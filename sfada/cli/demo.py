"""`sfada demo` and `sfada phantoms`."""

from pathlib import Path
from typing import Annotated

import typer

from sfada.cli.connection import Steps
from shared.core.channel_names import parse_channel_names

DatasetDirectory = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="A data set directory. Default: phantoms.")
]

Channels = Annotated[
    str, typer.Option(help="The channels of dataset.json to use, such as T1c,T2. Default: all.")
]
TargetChannels = Annotated[
    str, typer.Option(help="The channels that the target has. Default: all of the source's.")
]


def run_demo_command(
    source: DatasetDirectory = None,
    target: DatasetDirectory = None,
    budget: Annotated[float, typer.Option(help="The fraction of the target's slices to annotate.")] = 0.2,
    seed: int = 0,
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False)] = Path("demo-output"),
    steps: Steps = None,
    keep_serving: Annotated[bool, typer.Option("--keep-serving", help="Keep both sites running.")] = False,
    channels: Channels = "",
    target_channels: TargetChannels = "",
) -> None:
    """Run a source and a target on this machine, from training to prediction, with simulated annotation."""
    from sfada.demo.inputs import prepare_inputs
    from sfada.demo.runner import run_demo

    channel_names = parse_channel_names(channels), parse_channel_names(target_channels)
    run_demo(
        prepare_inputs(source, target, budget, seed, steps, output_directory, *channel_names), keep_serving
    )


def generate_phantoms(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", file_okay=False)],
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Write synthetic head-and-neck data sets from two simulated scanners to OUT/source and OUT/target."""
    from sfada.demo.inputs import write_phantom_pair

    for directory in write_phantom_pair(output_directory, seed):
        print(directory)
