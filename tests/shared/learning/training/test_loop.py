from dataclasses import replace

import numpy as np
import pytest
import torch

from shared.core.errors import SfadaError
from shared.learning.config.plan import Plan
from shared.learning.config.recipe import RECIPES
from shared.learning.data.cache import TargetStore
from shared.learning.data.sampler import SliceSampler
from shared.learning.networks.registry import initialise_model
from shared.learning.training import loop
from shared.learning.training.loss import compute_supervised_loss
from tests.support.learning_cases import PLAN, create_phantom, has_same_weights

STAGE = loop.TrainingStage("Training", 0x2C64E8D9)


class SimulatedCrashError(Exception):
    pass


def run_training(
    context, name="fast", steps=6, loss=compute_supervised_loss, phantom_seed=0, stage=STAGE, **options
):
    plan = PLAN if name == "fast" else Plan(2, crop=32)
    recipe = replace(RECIPES[name].source, steps=steps, batch=4)
    with TargetStore(plan, context) as store:
        sampler = SliceSampler(plan, recipe, [store.add_annotated_case(create_phantom(phantom_seed))])
        return loop.train_model(initialise_model(plan, 0), recipe, sampler, loss, context, stage, **options)


def create_recording_loss(calls, crash_after=None):
    def compute_loss(network, batch):
        if len(calls) == crash_after:
            raise SimulatedCrashError
        calls.append(value := compute_supervised_loss(network, batch))
        return value

    return compute_loss


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_resumed_stage_produces_identical_weights(context, tmp_path, monkeypatch, name):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    resumable, calls = replace(context, checkpoint_directory=tmp_path / "job"), []
    with pytest.raises(SimulatedCrashError):
        run_training(resumable, name, loss=create_recording_loss([], crash_after=4))
    resumed = run_training(resumable, name, loss=create_recording_loss(calls))
    assert len(calls) == 2
    assert has_same_weights(resumed, run_training(context, name))


def test_checkpoint_is_not_resumed_with_different_data_or_seed(context, tmp_path):
    context = replace(context, checkpoint_directory=tmp_path / "job")
    first = run_training(context, steps=1)
    assert has_same_weights(
        first, run_training(context, steps=1, loss=create_recording_loss([], crash_after=0))
    )
    assert not has_same_weights(first, run_training(context, steps=1, phantom_seed=1))
    assert not has_same_weights(first, run_training(replace(context, seed=1), steps=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loss_decreases_in_both_precisions(context, monkeypatch, dtype):
    monkeypatch.setattr(loop, "get_compute_dtype", lambda _: dtype)
    calls, dtypes = [], set()

    def record_output_dtype(network):
        network.head.register_forward_hook(lambda _module, _inputs, output: dtypes.add(output.dtype))

    run_training(context, steps=20, loss=create_recording_loss(calls), prepare=record_output_dtype)
    assert dtypes == {dtype}
    assert calls[-1].item() < 0.85 * calls[0].item()


def test_best_validation_weights_persist_across_restart(context, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "VALIDATION_STEPS", 1)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    context, candidates = replace(context, checkpoint_directory=tmp_path / "job"), []

    def validate(model, _context):
        candidates.append(model)
        return [0.1, 0.9, 0.5][len(candidates) - 1]

    with pytest.raises(SimulatedCrashError):
        run_training(context, steps=3, loss=create_recording_loss([], crash_after=2), validate=validate)
    best = run_training(context, steps=3, validate=validate)
    assert has_same_weights(best, candidates[1]) and not has_same_weights(best, candidates[2])


def test_frozen_layers_are_not_updated(context):
    trained = run_training(context, steps=1, prepare=lambda network: network.head.requires_grad_(False))
    initial = initialise_model(PLAN, 0)
    assert np.array_equal(trained.weights["head.weight"], initial.weights["head.weight"])
    assert not has_same_weights(trained, initial)


def test_non_finite_loss_raises_error(context):
    with pytest.raises(SfadaError, match="diverged"):
        run_training(
            context,
            steps=1,
            loss=lambda network, batch: compute_supervised_loss(network, batch) * float("nan"),
        )


def test_slow_step_can_be_cancelled_during_backward_pass(context, monkeypatch):
    monkeypatch.setattr(loop, "SLOW_STEP_SECONDS", 0)
    losses = []

    def cancel_after_forward_pass(progress):
        if losses:
            raise SimulatedCrashError(progress.fraction)

    with pytest.raises(SimulatedCrashError) as error_info:
        run_training(
            replace(context, progress_callback=cancel_after_forward_pass),
            "paper",
            loss=create_recording_loss(losses),
        )
    assert error_info.value.args == (0,)


def test_stage_description_affects_neither_weights_nor_checkpoint_name(context, tmp_path):
    reworded = replace(STAGE, description="Other text")
    resumable = replace(context, checkpoint_directory=tmp_path / "job")
    expected = run_training(resumable, steps=1)
    assert has_same_weights(expected, run_training(context, steps=1, stage=reworded))
    assert has_same_weights(
        expected, run_training(resumable, steps=1, stage=reworded, loss=create_recording_loss([], 0))
    )
    assert not has_same_weights(
        expected, run_training(context, steps=1, stage=replace(STAGE, random_stream=1))
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"position", b"positioN"),
    ],
    ids=["empty", "truncated", "flipped data bit", "flipped header bit"],
)
def test_corrupt_checkpoint_restarts_stage(context, tmp_path, corrupt):
    context, losses = replace(context, checkpoint_directory=tmp_path / "job"), []
    expected = run_training(context, steps=2)
    (path,) = context.checkpoint_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    restarted = run_training(context, steps=2, loss=create_recording_loss(losses))
    assert len(losses) == 2 and has_same_weights(restarted, expected)
