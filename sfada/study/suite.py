"""`sfada suite`: one study for each pair of public data sets, and one table of all their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sfada.study.reporting.comparisons import Comparison, SummaryKey, compare_summaries, write_comparisons
from sfada.study.reporting.summary import Summary
from sfada.study.runner import Study, run_study
from shared.core.errors import InvalidInputError
from shared.learning.config.context import RunContext
from shared.learning.config.recipe import get_recipes

BUDGET = 0.05
TABLE_FILE = "suite.md"
LABEL_FREE_METHODS = ("source", "label-free")
SEQUENCES = ("T1", "T1c", "T2", "FLAIR")
SEQUENCES_WITHOUT_T1C = ("T1", "T2", "FLAIR")


@dataclass(frozen=True)
class Pair:
    """A study's settings. `source` and `target` are subdirectories of the suite's data directory."""

    source: str
    target: str
    methods: Sequence[str] = (*LABEL_FREE_METHODS, "default", "random-equal-cost", "all-labels")
    max_fold_count: int = 2
    channels: Sequence[str] = ()
    target_channels: Sequence[str] = ()


_SEQUENCE_VARIANT = Pair("brats-multi-cbica", "brats-multi-tcia", ("default",))

PAIRS = {
    "glioma-t1c-to-flair": Pair("lgg-du-t1c", "lgg-ht-flair"),
    "glioma-small-site": Pair("lgg-du-flair", "lgg-cs-flair"),
    "glioma-flair": Pair("lgg-du-flair", "lgg-ht-flair"),
    "stroke": Pair("stroke-munich", "stroke-bern"),
    "heart": Pair("heart-acdc", "heart-mscmr"),
    "prostate": Pair("prostate-radboudx", "prostate-bidmc"),
    "four-sequences": Pair(_SEQUENCE_VARIANT.source, _SEQUENCE_VARIANT.target),
    **{f"only-{name.lower()}": replace(_SEQUENCE_VARIANT, channels=(name,)) for name in SEQUENCES},
    "target-without-t1c": replace(_SEQUENCE_VARIANT, target_channels=SEQUENCES_WITHOUT_T1C),
    "both-without-t1c": replace(_SEQUENCE_VARIANT, channels=SEQUENCES_WITHOUT_T1C),
    "brats-t1-to-t1ce": Pair("brats-t1", "brats-t1ce", LABEL_FREE_METHODS, max_fold_count=1),
    "brats-t2-to-flair": Pair("brats-t2", "brats-flair", LABEL_FREE_METHODS, max_fold_count=1),
    "kvasir-to-cvc": Pair("polyp-kvasir", "polyp-cvc", LABEL_FREE_METHODS),
    "cvc-to-kvasir": Pair("polyp-cvc", "polyp-kvasir", LABEL_FREE_METHODS),
}

COMPARISONS: list[Comparison] = [
    *(
        ((name, "default"), (name, baseline))
        for baseline in ("source", "all-labels", "random-equal-cost")
        for name in PAIRS
    ),
    *((("four-sequences", "default"), (f"only-{name.lower()}", "default")) for name in SEQUENCES),
    *(
        (("target-without-t1c", "default"), (name, "default"))
        for name in ("four-sequences", "both-without-t1c")
    ),
    *(((name, "label-free"), (name, "source")) for name in PAIRS),
]


@dataclass(frozen=True)
class Suite:
    data_directory: Path
    pair_names: Sequence[str]
    seed_count: int
    fold_count: int
    output_directory: Path
    context: RunContext
    process_count: int = 1


def run_suite(suite: Suite, status_callback: Callable[[str], None]) -> None:
    """Run or resume each pair's study, and rewrite `TABLE_FILE` after each."""
    studies = create_studies(suite)
    table_path = suite.output_directory / TABLE_FILE
    for path in table_path, table_path.with_suffix(".csv"):  # They may be from a run with other settings.
        path.unlink(missing_ok=True)
    summaries: dict[SummaryKey, Summary] = {}
    for number, (name, study) in enumerate(studies.items(), start=1):
        status_callback(f"Pair {number} of {len(studies)}: {name}")
        summaries |= {(name, summary.method): summary for summary in run_study(study, status_callback)}
        if rows := compare_summaries(summaries, COMPARISONS):
            write_comparisons(table_path, _describe_suite(suite, number, len(studies)), rows)


def create_studies(suite: Suite) -> dict[str, Study]:
    """Return the study of each name in `suite.pair_names`, where `all` selects every pair.

    Raise InvalidInputError for an unknown name or a missing data set directory.
    """
    if unknown_names := [name for name in suite.pair_names if name not in (*PAIRS, "all")]:
        raise InvalidInputError(
            f'There is no pair "{unknown_names[0]}". Choose among: {", ".join(PAIRS)}; or all.'
        )
    pairs = {name: pair for name, pair in PAIRS.items() if {name, "all"}.intersection(suite.pair_names)}
    dataset_names = {name for pair in pairs.values() for name in (pair.source, pair.target)}
    if missing_names := sorted(name for name in dataset_names if not (suite.data_directory / name).is_dir()):
        raise InvalidInputError(
            f"{suite.data_directory} lacks these data set directories: {', '.join(missing_names)}. "
            "Prepare them as docs/datasets.md describes, or select other pairs with --pairs."
        )
    return {
        name: Study(
            suite.data_directory / pair.source,
            suite.data_directory / pair.target,
            pair.methods,
            [BUDGET],
            suite.seed_count,
            min(suite.fold_count, pair.max_fold_count),
            suite.output_directory / name,
            suite.context,
            suite.process_count,
            channels=pair.channels,
            target_channels=pair.target_channels,
        )
        for name, pair in pairs.items()
    }


def _describe_suite(suite: Suite, finished_count: int, pair_count: int) -> str:
    steps = f", limited to {suite.context.steps} steps per stage" if suite.context.steps else ""
    return (
        f"# Suite\n\nFinished pairs: {finished_count} of {pair_count}. "
        f"Recipe: {get_recipes(suite.context).name}{steps}. Seeds: {suite.seed_count}. "
        f"Folds: {suite.fold_count}, and 1 for a target without a pool.\n\n"
        f"Annotation is simulated from the true contours. `default` annotates {BUDGET:.0%} of the pool's "
        "slices, and `random-equal-cost` applies the same adaptation to random slices that need as much "
        "correction. "
        "Differences are paired by patient and seed, with a 95% bootstrap interval. The interval of a mean "
        "resamples pairs and seeds. Correction is the added path from the drafts to the true contours on the "
        "annotated slices, as a mean per run."
    )
