"""`sfada study` and `sfada suite`."""

from pathlib import Path
from typing import Annotated

import typer

from sfada.cli.connection import Steps
from sfada.cli.demo import Channels, TargetChannels
from sfada.cli.evaluate import MinLesionMl, ToleranceMm
from sfada.console import output
from sfada.evaluation.scoring_options import DEFAULT_SCORING, ScoringOptions
from shared.core.channel_names import parse_channel_names
from shared.core.errors import InvalidInputError
from shared.learning.config.options import DevicePreference, RecipeName

DatasetDirectory = Annotated[
    Path, typer.Option(exists=True, file_okay=False, help="A data set directory with labels.")
]
OutputDirectory = Annotated[
    Path, typer.Option("--out", file_okay=False, help="Existing results in it are reused.")
]
CacheDirectory = Annotated[
    Path | None, typer.Option(file_okay=False, help="Source models and prepared slices. Default: OUT/cache.")
]
SeedCount = Annotated[int, typer.Option(min=1, max=100, help="The number of seeds, from 0.")]
FoldCount = Annotated[int, typer.Option(min=1, max=2, help="2 also swaps the target's train and test.")]
ProcessCount = Annotated[int, typer.Option(min=1, max=64, help="The number of parallel runs.")]
StudyRecipe = Annotated[RecipeName | None, typer.Option(help="Default: fast.")]


def run_study_command(
    source: DatasetDirectory,
    target: DatasetDirectory,
    output_directory: OutputDirectory,
    methods: Annotated[
        str, typer.Option(help="Comma-separated method names, or all.")
    ] = "source,all-labels,random,stdr,default",
    budgets: Annotated[str, typer.Option(help="Fractions of the pool's slices.")] = "0.05,0.2",
    seeds: SeedCount = 1,
    folds: FoldCount = 1,
    clicks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100,
            help="Annotate by correcting drafts with at most this many simulated clicks per label and slice.",
        ),
    ] = None,
    recipe: StudyRecipe = None,
    steps: Steps = None,
    device: DevicePreference = "auto",
    jobs: ProcessCount = 1,
    cache: CacheDirectory = None,
    min_lesion_ml: MinLesionMl = DEFAULT_SCORING.min_lesion_ml,
    tolerance_mm: ToleranceMm = DEFAULT_SCORING.tolerance_mm,
    channels: Channels = "",
    target_channels: TargetChannels = "",
) -> None:
    """Compare selection and adaptation methods on two data sets, with simulated annotation."""
    try:
        fractions = [float(fraction) for fraction in budgets.split(",")]
    except ValueError:
        raise InvalidInputError(
            f'--budgets takes comma-separated fractions, such as 0.05,0.2, not "{budgets}".'
        ) from None

    from sfada.study.runner import Study, run_study
    from shared.learning.config.context import RunContext

    method_names = [name.strip().lower() for name in methods.split(",")]
    context = RunContext(cache or output_directory / "cache", recipe=recipe, steps=steps, device=device)
    scoring = ScoringOptions(min_lesion_ml, tolerance_mm)
    summaries = run_study(
        Study(
            source,
            target,
            method_names,
            fractions,
            seeds,
            folds,
            output_directory,
            context,
            jobs,
            scoring,
            channels=parse_channel_names(channels),
            target_channels=parse_channel_names(target_channels),
            click_count=clicks,
        ),
        output.print_status,
    )
    width = max(len(summary.method) for summary in summaries)
    for summary in summaries:
        dice = summary.compute_patient_dice().mean()
        print(f"{summary.method:{width}}  budget {summary.budget:<5g}  Dice {dice:.3f}")
    output.print_status(f"Tables, figures and results.csv are in {output_directory}.")


def run_suite_command(
    data_directory: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", exists=True, file_okay=False, help="The directory that holds the data sets."
        ),
    ],
    output_directory: OutputDirectory,
    pairs: Annotated[str, typer.Option(help="Comma-separated pair names, or all.")] = "all",
    seeds: SeedCount = 2,
    folds: FoldCount = 2,
    recipe: StudyRecipe = None,
    steps: Steps = None,
    device: DevicePreference = "auto",
    jobs: ProcessCount = 1,
    cache: CacheDirectory = None,
) -> None:
    """Run or resume a study on each pair of public data sets, and write one table of the results."""
    from sfada.study.suite import Suite, run_suite
    from shared.learning.config.context import RunContext

    pair_names = [name.strip().lower() for name in pairs.split(",")]
    context = RunContext(cache or output_directory / "cache", recipe=recipe, steps=steps, device=device)
    run_suite(
        Suite(data_directory, pair_names, seeds, folds, output_directory, context, jobs), output.print_status
    )
    output.print_status(f"The results are in {output_directory}.")
