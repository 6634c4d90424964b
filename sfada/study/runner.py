"""Run each combination of method, budget, seed and fold that has no stored result."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from joblib import Parallel, delayed

from sfada.evaluation.scoring_options import DEFAULT_SCORING, ScoringOptions
from sfada.study.clicks import ClickAnnotator, load_or_train_click_model
from sfada.study.code_digest import METHOD_CODE_DIGEST, SOURCE_TRAINING_CODE_DIGEST
from sfada.study.cohorts import Cohorts, read_cohorts
from sfada.study.correction_cost import compute_correction_length
from sfada.study.generators import SourceGenerator, load_or_train_generator
from sfada.study.methods import METHODS, Method, resolve_method_names
from sfada.study.reporting.figures import render_budget_plot, render_tsne_plot
from sfada.study.reporting.results import Result, load_result, write_csv, write_results
from sfada.study.reporting.summary import (
    DIFFERENCE_COLUMNS,
    Summary,
    compute_paired_differences,
    summarise_results,
)
from sfada.study.reporting.tables import render_tables
from sfada.study.source_models import SourceArtifacts, compute_source_key, load_or_train_source
from sfada.study.trial import Fitted, Trial, find_tumour_slices
from shared.core.errors import InvalidInputError
from shared.core.filesystem import write_atomically
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import compute_digest
from shared.learning.heal.plan import INSTALL_HINT, has_heal_extra
from shared.learning.heal.training import get_generator_preset
from shared.learning.selection.budget import compute_slice_budget

SUMMARY_FILES = ("tables.md", "differences.csv", "dice-by-budget.png", "tsne.png")


@dataclass(frozen=True)
class Study:
    source: Path
    target: Path
    methods: Sequence[str]
    budgets: Sequence[float]
    seed_count: int
    fold_count: int
    output_directory: Path
    context: RunContext  # Provides the cache directory, recipe, steps and device.
    process_count: int = 1
    scoring: ScoringOptions = DEFAULT_SCORING
    channels: Sequence[str] = ()
    target_channels: Sequence[str] = ()
    click_count: int | None = None  # None annotates with the true contours.


@dataclass(frozen=True)
class Setting:
    method: str
    budget: float
    seed: int
    fold: int


def run_study(study: Study, status_callback: Callable[[str], None]) -> list[Summary]:
    """Compute the missing runs, write the tables and figures, and return the summaries."""
    settings = list_settings(study)
    recipe = get_recipes(study.context).name
    cohorts = read_cohorts(
        study.source, study.target, study.fold_count, study.context, study.channels, study.target_channels
    )
    if not cohorts.folds[0].pool and (
        selecting_methods := [setting.method for setting in settings if METHODS[setting.method].select]
    ):
        raise InvalidInputError(
            f"{selecting_methods[0]} selects from the target's `train` cases, and there are none."
        )
    result_paths = {setting: _get_result_path(study, cohorts, setting) for setting in settings}
    results_by_setting = {
        setting: load_result(path) for setting, path in result_paths.items() if path.exists()
    }
    status_callback(f"{len(results_by_setting)} of {len(settings)} runs have a result already.")
    if outdated_methods := sorted(
        {result.method for result in results_by_setting.values() if result.code != METHOD_CODE_DIGEST}
    ):
        status_callback(
            f"The code has changed since {', '.join(outdated_methods)} ran. "
            "To run one again, delete runs/METHOD."
        )
    for name in SUMMARY_FILES:  # They may be from a run with other settings.
        (study.output_directory / name).unlink(missing_ok=True)

    def save_results() -> list[Result]:
        write_results(
            study.output_directory,
            results := [results_by_setting[setting] for setting in settings if setting in results_by_setting],
        )
        return results

    save_results()
    for result in _run_settings(
        [setting for setting in settings if setting not in results_by_setting],
        study,
        cohorts,
        status_callback,
    ):
        setting = Setting(result.method, result.budget, result.seed, result.fold)
        results_by_setting[setting] = result
        write_atomically(result_paths[setting], result.model_dump_json().encode())
        save_results()
        status_callback(f"{len(results_by_setting)}/{len(settings)} {_describe_result(result)}")

    summaries = summarise_results(save_results())
    differences = compute_paired_differences(summaries)
    steps = f", limited to {study.context.steps} steps per stage" if study.context.steps else ""
    pair = f"{study.source.resolve().name} to {study.target.resolve().name}"
    clicks = f" Annotation: at most {study.click_count} simulated clicks per label and slice."
    description = f"Recipe: {recipe}{steps}.{clicks if study.click_count else ''}"
    tables = render_tables(pair, description, summaries, differences, study.scoring)
    write_atomically(study.output_directory / "tables.md", tables.encode())
    write_csv(study.output_directory / "differences.csv", DIFFERENCE_COLUMNS, map(vars, differences))
    write_atomically(study.output_directory / "dice-by-budget.png", render_budget_plot(summaries))
    first_trial = Trial.from_fold(_get_source_artifacts(study, cohorts, 0), cohorts.folds[0], study.context)
    write_atomically(study.output_directory / "tsne.png", render_tsne_plot(first_trial))
    return summaries


def list_settings(study: Study) -> list[Setting]:
    """Validate `study`, and list its runs seed by seed, so that an interruption leaves complete seeds."""
    methods = resolve_method_names(study.methods)
    if study.context.steps is not None and study.context.steps < 1:
        raise InvalidInputError(f"--steps must be at least 1, not {study.context.steps}.")
    for budget in study.budgets:
        if not 0 < budget <= 1:
            raise InvalidInputError(
                f"A budget must be a fraction of the pool's slices, above 0 and at most 1, not {budget:g}."
            )
    return [
        Setting(name, budget, seed, fold)
        for seed in range(study.seed_count)
        for fold in range(study.fold_count)
        for name in methods
        for budget in METHODS[name].get_budgets(study.budgets)
    ]


def _get_result_path(study: Study, cohorts: Cohorts, setting: Setting) -> Path:
    context, fold = replace(study.context, seed=setting.seed), cohorts.folds[setting.fold]
    cases = [[(case.name, case.digest) for case in split] for split in (fold.pool, fold.test)]
    source = compute_source_key(cohorts.source, len(cohorts.labels) + 1, context)
    key = compute_digest(
        setting,
        source,
        get_recipes(context),
        context.steps,
        cases,
        cohorts.labels,
        cohorts.regions,
        study.scoring,
    )
    if METHODS[setting.method].uses_generator:
        key = compute_digest(key, has_heal_extra() and get_generator_preset(context))
    if study.click_count and METHODS[setting.method].select:
        key = compute_digest(key, study.click_count)
    return study.output_directory / "runs" / setting.method / f"{key}.json"


def _run_settings(
    settings: Sequence[Setting], study: Study, cohorts: Cohorts, status_callback: Callable[[str], None]
) -> Iterator[Result]:
    """Train the source models and generators, then yield each setting's result in order of completion."""
    contexts = {setting.seed: replace(study.context, seed=setting.seed) for setting in settings}
    generator_seeds = sorted({setting.seed for setting in settings if METHODS[setting.method].uses_generator})
    if generator_seeds and not has_heal_extra():
        status_callback(f"Without the optional extra `heal`, HEAL runs only its filters. {INSTALL_HINT}")
        generator_seeds = []

    def map_in_parallel[Item, Output](
        function: Callable[[Item], Output], items: Iterable[Item], *, ordered: bool = True
    ) -> Iterator[Output]:
        order = "generator" if ordered else "generator_unordered"
        workers = Parallel(study.process_count, return_as=order, batch_size=1, max_nbytes=None)
        yield from workers(map(delayed(function), items))

    if contexts:
        status_callback("Training or loading a source model for each seed")
    sources = dict(
        zip(
            contexts,
            map_in_parallel(lambda seed: _get_source_artifacts(study, cohorts, seed), contexts),
            strict=True,
        )
    )
    if any(source.code_digest != SOURCE_TRAINING_CODE_DIGEST for source in sources.values()):
        status_callback("The source training code has changed. To retrain, use another --out and --cache.")

    def get_generator(seed: int) -> SourceGenerator:
        cases = [case.labelled for case in cohorts.source]
        return load_or_train_generator(
            _get_source_artifacts(study, cohorts, seed).model,
            cases,
            contexts[seed],
            study.output_directory / "scratch",
        )

    if generator_seeds:
        status_callback("Training or loading a generator for each seed")
    generators = dict(zip(generator_seeds, map_in_parallel(get_generator, generator_seeds), strict=True))
    for seed, generator in generators.items():
        verdict = (
            "not publish it, because it has memorised training images"
            if generator.memorisation_scores.is_memorised
            else "allow publishing it"
        )
        status_callback(
            f"Seed {seed}: {generator.memorisation_scores.format_summary()} A site would {verdict}."
        )

    def create_click_annotator(seed: int) -> ClickAnnotator:
        assert study.click_count
        plan = _get_source_artifacts(study, cohorts, seed).model.plan
        return ClickAnnotator(
            load_or_train_click_model(plan, cohorts.source, contexts[seed]), study.click_count
        )

    click_seeds = sorted(
        {setting.seed for setting in settings if study.click_count and METHODS[setting.method].select}
    )
    if click_seeds:
        status_callback("Training or loading a click model for each seed")
    click_annotators = dict(
        zip(click_seeds, map_in_parallel(create_click_annotator, click_seeds), strict=True)
    )

    tasks = (
        partial(
            _run_setting,
            setting,
            METHODS[setting.method],
            cohorts,
            sources[setting.seed],
            generators.get(setting.seed),
            contexts[setting.seed],
            study.scoring,
            click_annotators.get(setting.seed),
        )
        for setting in settings
    )
    yield from map_in_parallel(operator.call, tasks, ordered=False)


def _get_source_artifacts(study: Study, cohorts: Cohorts, seed: int) -> SourceArtifacts:
    context = replace(study.context, seed=seed)
    return load_or_train_source(
        cohorts.source, len(cohorts.labels) + 1, context, study.output_directory / "scratch"
    )


def _run_setting(
    setting: Setting,
    method: Method,
    cohorts: Cohorts,
    source: SourceArtifacts,
    generator: SourceGenerator | None,
    context: RunContext,
    scoring: ScoringOptions,
    click_annotator: ClickAnnotator | None,
) -> Result:
    fold, start_time = cohorts.folds[setting.fold], time.monotonic()
    class_indices = {label.value: index for index, label in enumerate(cohorts.labels, start=1)}
    trial = replace(
        Trial.from_fold(source, fold, context),
        generator=generator if method.uses_generator else None,
        click_annotator=click_annotator,
        tolerance_mm=scoring.tolerance_mm,
        regions=[
            [class_indices[value] for value in values if value in class_indices]
            for values in cohorts.regions.values()
        ],
    )
    fitted, cases = fit_within_budget(method, trial, setting.budget)
    seconds, scores = time.monotonic() - start_time, []
    for case in fold.test:
        start_time = time.monotonic()
        predicted = fitted.predict(case.unlabelled)
        seconds += time.monotonic() - start_time
        scores += cohorts.score_prediction(case, predicted, scoring)
    return Result(
        **vars(setting),
        pool_slices=len(trial.pool.case),
        annotated_slices=sum(int(case.get_reviewed_slices().sum()) for case in cases),
        tumour_slices=sum(int(find_tumour_slices(case).sum()) for case in cases),
        cases_opened=sum(case.is_annotated() for case in cases),
        correction_mm=round(compute_correction_length(trial, cases), 1),
        seconds=round(seconds, 2),
        outcome=fitted.outcome,
        check_patients=fitted.holdout_patient_count,
        code=METHOD_CODE_DIGEST,
        scores=scores,
        patients={case.name: case.labelled.patient for case in fold.test},
    )


def fit_within_budget(method: Method, trial: Trial, budget_fraction: float) -> tuple[Fitted, list[Case]]:
    """Select and annotate `budget_fraction` of the pool, then fit `method`.

    Return the fitted method and the cases passed to it, which contain all the annotations that it could use.
    """
    if method.select is None:
        return method.fit(trial, trial.images), trial.images
    budget = compute_slice_budget(budget_fraction, len(trial.pool.case))
    rows = method.select(trial, budget)
    if method.has_exact_budget and (selected_count := len(np.unique(rows))) != budget:
        raise ValueError(f"Expected {budget} distinct slices from the selector, got {selected_count}.")
    cases = trial.annotator.annotate_rows(rows)
    if trial.click_annotator:
        cases = trial.click_annotator.correct_drafts(trial.source.model, cases, trial.context)
    if not any(find_tumour_slices(case).any() for case in cases):  # A site rejects such a job.
        return trial.wrap_model(trial.source.model, "no tumour annotated"), cases
    return method.fit(trial, cases), cases


def _describe_result(result: Result) -> str:
    dice = fmean(score.dice for score in result.scores)
    return (
        f"{result.method}, budget {result.budget:g}, seed {result.seed}, fold {result.fold}: "
        f"Dice {dice:.3f} in {result.seconds:.0f} s" + (f" ({result.outcome})" if result.outcome else "")
    )
