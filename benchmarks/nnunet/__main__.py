"""Compare the study's `default` with nnU-Net, fine-tuned on the same annotated slices.

Run it with `make bench-nnunet ARGS="..."`. nnU-Net joins the study as a method, so the study selects its
slices, scores its predictions and resumes its runs.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers.nnunet_model import (
    TrainingOptions,
    create_checkpoint,
    create_predictor,
    predict_case,
    train_nnunet,
)
from sfada.study.methods import METHODS
from sfada.study.reporting.comparisons import compare_summaries, write_comparisons
from sfada.study.runner import Study, run_study
from sfada.study.suite import BUDGET
from sfada.study.trial import Fitted, Trial
from shared.core.filesystem import atomic_output_path
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.data.cache import compute_digest


def fit_nnunet(
    source_options: TrainingOptions, target_options: TrainingOptions, trial: Trial, cases: Sequence[Case]
) -> Fitted:
    """Fine-tune the source's nnU-Net on the annotated slices of `cases`."""
    plan, checkpoint = trial.source.model.plan, load_or_train_source_nnunet(trial, source_options)
    annotated_cases = [case for case in cases if case.is_annotated()]
    trainer = train_nnunet(annotated_cases, plan, target_options, trial.context, checkpoint)
    return Fitted(partial(predict_case, create_predictor(trainer), plan))


def load_or_train_source_nnunet(trial: Trial, options: TrainingOptions) -> dict:
    """Return the cached checkpoint of nnU-Net, trained on the cases that trained sfada's source model."""
    cases, context = trial.source.cases, trial.context
    digests = [compute_digest(case.key, case.spacing, case.get_reviewed_labels().tobytes()) for case in cases]
    path = context.cache_directory / "nnunet-models" / f"{compute_digest(digests, options, context.seed)}.pt"
    if not path.exists():
        trainer = train_nnunet(cases, trial.source.model.plan, options, context)
        with atomic_output_path(path) as partial_path:
            torch.save(create_checkpoint(trainer), partial_path)
    return torch.load(path, map_location="cpu")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--source", "--target", "--out":
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--source-seconds", type=int, required=True, help="nnU-Net's source training time")
    parser.add_argument("--target-seconds", type=int, required=True, help="nnU-Net's fine-tuning time")
    parser.add_argument("--learning-rate", type=float, default=0.01, help="of nnU-Net's fine-tuning")
    parser.add_argument("--batch-size", type=int, help="replaces nnU-Net's planned batch size")
    parser.add_argument("--budget", type=float, default=BUDGET)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--folds", type=int, choices=(1, 2), default=2)
    parser.add_argument("--steps", type=int, help="sfada's steps per stage")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--cache", type=Path, help="default: OUT/cache")
    arguments = parser.parse_args()
    for name in "source_seconds", "target_seconds", "learning_rate", "batch_size", "seeds":
        if (value := getattr(arguments, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {value}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    source_options = TrainingOptions(arguments.source_seconds, batch_size=arguments.batch_size)
    target_options = replace(
        source_options, seconds=arguments.target_seconds, learning_rate=arguments.learning_rate
    )
    # The study stores results by method name, so the name contains every option.
    method_name = (
        f"nnunet-{source_options.seconds}s-{target_options.seconds}s"
        f"-lr{target_options.learning_rate:g}-batch-{arguments.batch_size or 'planned'}"
    )
    METHODS[method_name] = replace(
        METHODS["default"], fit=partial(fit_nnunet, source_options, target_options)
    )
    context = RunContext(
        arguments.cache or arguments.out / "cache", steps=arguments.steps, device=arguments.device
    )
    study = Study(
        arguments.source,
        arguments.target,
        ["default", method_name],
        [arguments.budget],
        arguments.seeds,
        arguments.folds,
        arguments.out,
        context,
    )
    default_summary, nnunet_summary = run_study(study, print)
    if any(result.outcome for result in nnunet_summary.results):
        sys.exit("A run annotated no foreground, so it scored sfada's model as nnU-Net. Raise --budget.")
    pair_name = arguments.target.resolve().name
    default_key, nnunet_key = (pair_name, "default"), (pair_name, method_name)
    rows = compare_summaries(
        {default_key: default_summary, nnunet_key: nnunet_summary}, [(default_key, nnunet_key)]
    )
    table_path = arguments.out / "nnunet.md"
    write_comparisons(table_path, "# sfada against nnU-Net\n\nAnnotation is simulated.", rows)
    print(table_path.read_text())


if __name__ == "__main__":
    main()
