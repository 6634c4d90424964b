from dataclasses import replace
from itertools import count, groupby

import numpy as np
import pytest

from shared.core.errors import SfadaError
from shared.learning.adaptation import interpolated_self_training
from shared.learning.adaptation.adapt import adapt_model
from shared.learning.evaluation.scoring import score_reviewed_slices
from shared.learning.training import loop
from tests.support.learning_cases import create_case, create_phantom, has_same_weights, mark_reviewed_slices

NEGATIVE_CONTRAST = -0.3  # a hypointense tumour, whereas the source trains on hyperintense ones


def create_pool(contrast=1.0):
    annotated = [mark_reviewed_slices(create_phantom(seed, contrast), [1, 3, 5]) for seed in range(30, 35)]
    return [*annotated, replace(create_phantom(35, contrast), load_labels=None, reviewed=None)]


def compute_test_dice(model, context, contrast=1.0):
    return score_reviewed_slices(
        model, [create_phantom(seed, contrast) for seed in range(40, 44)], context
    ).dice


@pytest.mark.parametrize("method", ["default", "paper"])
def test_adaptation_raises_dice_under_large_shift(source, context, method):
    adapted = adapt_model(
        source.model, create_pool(NEGATIVE_CONTRAST), replace(context, steps=60), method, has_holdout=True
    )
    assert adapted.shift > 0.5 and adapted.source_weight < 0.3
    assert (
        compute_test_dice(source.model, context, NEGATIVE_CONTRAST)
        < 0.5
        < 0.75
        < compute_test_dice(adapted.model, context, NEGATIVE_CONTRAST)
    )


def test_small_shift_keeps_maximum_source_weight(source, context):
    adapted = adapt_model(source.model, create_pool(), replace(context, steps=20), has_holdout=False)
    assert adapted.shift < 0.2 and adapted.source_weight == 0.6
    assert compute_test_dice(adapted.model, context) > compute_test_dice(source.model, context) - 0.01


@pytest.mark.parametrize(("contrast", "expected_weight"), [(1.0, 0.3), (NEGATIVE_CONTRAST, 0)])
def test_fixed_anatomy_keeps_constant_source_weight_unless_source_fails(
    organ_source, context, contrast, expected_weight
):
    adapted = adapt_model(
        organ_source.model, create_pool(contrast), replace(context, steps=20), has_holdout=False
    )
    assert adapted.source_weight == expected_weight


@pytest.mark.parametrize(("contrast", "round_count"), [(1.0, 1), (NEGATIVE_CONTRAST, 2)])
def test_final_round_runs_only_under_large_shift(source, context, contrast, round_count):
    reports = []
    adapt_model(
        source.model,
        create_pool(contrast),
        replace(context, steps=50, progress_callback=reports.append),
        has_holdout=True,
    )
    stages = [stage for stage, _ in groupby(report.stage for report in reports)]
    assert stages.count("Pseudo-labelling") == round_count


def test_case_with_only_empty_reviewed_slices_is_not_pseudo_labelled(source, context):
    def adapt_with_case(case):
        cases = [
            *create_pool()[:2],
            replace(mark_reviewed_slices(create_phantom(36), [0]), load_image=case.load_image),
        ]
        case_context = replace(context, steps=4, cache_directory=context.cache_directory / case.key)
        return adapt_model(source.model, cases, case_context, has_holdout=True).model

    image = create_phantom(36).load_image()
    mirrored = np.concatenate([image[:2], image[2:, :, ::-1]])
    assert has_same_weights(adapt_with_case(create_phantom(36)), adapt_with_case(create_case(mirrored)))


def test_labels_on_unreviewed_slices_do_not_affect_weights(source, context):
    def corrupt_unreviewed_labels(case):
        labels = np.where(case.reviewed[:, :, None], case.load_labels(), 1).astype(np.uint8)
        return replace(case, load_labels=lambda: labels)

    context, cases = replace(context, steps=2), create_pool()[:2]
    clean = adapt_model(source.model, cases, context, has_holdout=True)
    assert has_same_weights(
        clean.model,
        adapt_model(source.model, [*map(corrupt_unreviewed_labels, cases)], context, has_holdout=True).model,
    )


@pytest.mark.parametrize("completed_steps", [4, 11], ids=["first round", "final round"])
def test_interrupted_adaptation_resumes_to_identical_weights(
    source, context, tmp_path, monkeypatch, completed_steps
):
    # Disable early stopping, so that all stages run: 2 + 4 + 10 steps.
    monkeypatch.setattr(interpolated_self_training, "EARLY_STOP_SOURCE_WEIGHT", 1)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "REPORT_SECONDS", 0)

    steps = count(1)

    def interrupt_training(progress):
        if progress.loss is not None and next(steps) == completed_steps:
            raise InterruptedError

    context, reports = replace(context, steps=10), []
    resumable = replace(context, checkpoint_directory=tmp_path / "job")
    with pytest.raises(InterruptedError):
        adapt_model(
            source.model,
            create_pool(),
            replace(resumable, progress_callback=interrupt_training),
            has_holdout=True,
        )
    resumed = adapt_model(
        source.model, create_pool(), replace(resumable, progress_callback=reports.append), has_holdout=True
    )
    assert sum(report.loss is not None for report in reports) == 16 - completed_steps
    assert has_same_weights(
        resumed.model, adapt_model(source.model, create_pool(), context, has_holdout=True).model
    )
    assert not list(context.cache_directory.glob("*/targets-*"))


@pytest.mark.parametrize(("shift", "expected_steps"), [(0.19, [63, 125]), (0.21, [250, 500, 1250])])
def test_small_shift_shortens_adaptation(context, shift, expected_steps):
    stages = interpolated_self_training._plan_stages(shift, False, replace(context, steps=None))
    assert [stage.recipe.steps for stage in stages] == expected_steps


def test_adaptation_rejects_annotations_without_foreground(source, context):
    with pytest.raises(SfadaError, match="No annotation shows a tumour"):
        adapt_model(
            source.model, [mark_reviewed_slices(create_phantom(30), [0, 9])], context, has_holdout=False
        )
