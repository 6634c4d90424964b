"""Training of the click model on simulated prompts, at the source and at the target."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.learning.config.cases import Case, Floats, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model, Plan
from shared.learning.config.recipe import Recipe
from shared.learning.data.cache import TargetStore, TrainingCase
from shared.learning.data.lesions import find_bounding_box
from shared.learning.data.preprocess import TARGET_SCALE
from shared.learning.data.sampler import Batch
from shared.learning.prompting.editing import create_pixel_mask, find_click_change, select_components
from shared.learning.prompting.network import (
    ClickNetwork,
    encode_prompt,
    initialise_click_model,
    load_click_network,
    stack_tensors,
)
from shared.learning.prompting.prompts import Click, Prompt
from shared.learning.prompting.sampler import LesionSampler, create_batch_plan
from shared.learning.prompting.simulation import choose_click
from shared.learning.prompting.synthesis import corrupt_mask, insert_object
from shared.learning.prompting.windows import create_case_plan
from shared.learning.training.loop import TrainingStage, optimise_network
from shared.learning.training.loss import compute_segmentation_loss

SOURCE_RECIPE = Recipe(1500, 8, "muon", 7e-3, 0.05, "any-sequence", warm_up=0.03, tumour_share=0.92)
TARGET_RECIPE = replace(SOURCE_RECIPE, steps=600, learning_rate=4e-3, augmentation="strong")
SOURCE_STAGE = TrainingStage("Training the click model", 0x71C3A50B)
TARGET_STAGE = TrainingStage("Tuning the click model", 0x1E94D267)
SOURCE_SYNTHETIC_PROBABILITY = 0.2
TARGET_SYNTHETIC_PROBABILITY = 0.1
STEPS_PER_SEGMENTER_STEP = 0.5  # applies when `context.steps` overrides the step counts
# A click on a draft's wrong boundary, a box, a click on a missed lesion, and a click on a false one.
PROMPT_PROBABILITIES = {"boundary": 0.58, "box": 0.07, "missed": 0.27, "false": 0.08}
ROUND_PROBABILITIES = (0.5, 0.35, 0.15)  # of 0, 1 and 2 answered clicks before the trained one


def train_click_model(plan: Plan, cases: Sequence[Case], context: RunContext) -> Model:
    """Train a new click model on the annotated `cases`, for a segmenter that has `plan`."""
    loss = PromptLoss(plan, SOURCE_SYNTHETIC_PROBABILITY)
    model = initialise_click_model(plan, context.seed)
    return _optimise_click_model(model, cases, SOURCE_RECIPE, loss, context, SOURCE_STAGE)


def tune_click_model(model: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Fine-tune a click model on the reviewed slices of `cases`, which may have other labels than it."""
    loss = PromptLoss(model.plan, TARGET_SYNTHETIC_PROBABILITY)
    return _optimise_click_model(model, cases, TARGET_RECIPE, loss, context, TARGET_STAGE)


def _optimise_click_model(
    model: Model,
    cases: Sequence[Case],
    recipe: Recipe,
    loss: "PromptLoss",
    context: RunContext,
    stage: TrainingStage,
) -> Model:
    if context.steps is not None:
        recipe = replace(
            recipe, steps=min(recipe.steps, max(1, int(STEPS_PER_SEGMENTER_STEP * context.steps)))
        )
    preparation, optimisation = context.split_progress(1, 19)
    annotated = sorted((case for case in cases if case.is_annotated()), key=lambda case: case.key)
    with ExitStack() as stores:

        def prepare_case(case: Case) -> TrainingCase:
            assert case.reviewed is not None
            plan = replace(model.plan, classes=case.reviewed.shape[1] + 1, postprocessing=())
            store = TargetStore(create_case_plan(plan, case.shape, case.spacing), context)
            return stores.enter_context(store).add_annotated_case(case)

        prepared = list(map(prepare_case, preparation.iter_with_progress(stage.description, annotated)))
        trained = optimise_network(
            load_click_network(model, select_device(context.device)).train(),
            Model(create_batch_plan(model.plan), model.weights),
            recipe,
            LesionSampler(model.plan, recipe, prepared),
            loss,
            optimisation,
            stage,
        )
    return Model(model.plan, trained.weights)


@dataclass(frozen=True)
class PromptLoss:
    """The segmentation loss of a LesionSampler's batch after simulated prompts."""

    plan: Plan
    synthetic_probability: float  # of replacing a sample's target by a synthetic object

    def __call__(self, network: ClickNetwork, batch: Batch) -> Tensor:
        device = batch.images.device
        random = np.random.default_rng(int(torch.randint(2**62, (), device=device)))  # seeded for each step
        stacks = batch.images.unflatten(1, (self.plan.image_channel_count, -1)).cpu().numpy().copy()
        targets, adjacent_masks = batch.targets.cpu().numpy().copy().swapaxes(0, 1)
        prompts = []
        for index, adjacent_mask in enumerate(adjacent_masks * TARGET_SCALE > 0.5):
            if not adjacent_mask.any() and random.random() < self.synthetic_probability:
                stacks[index], targets[index] = insert_object(stacks[index], stacks[index - 1], random)
            image = random.choice(stacks[index, :, self.plan.input_slice_count // 2])
            prompt, false_lesion = _sample_prompt(targets[index] > 0.5, adjacent_mask, image, random)
            targets[index][false_lesion] = 0
            prompts.append(prompt)
        images = torch.from_numpy(stacks).flatten(1, 2).to(device)

        def compute_logits() -> Tensor:
            logits: Tensor = network(images, stack_tensors(list(map(encode_prompt, prompts)), device))
            return logits

        for _ in range(random.choice(len(ROUND_PROBABILITIES), p=ROUND_PROBABILITIES)):
            with torch.no_grad():
                outputs = compute_logits().float().sigmoid()[:, 0].cpu().numpy()
            prompts = [
                _continue_prompt(prompt, output, target > 0.5, random)
                for prompt, output, target in zip(prompts, outputs, targets, strict=True)
            ]
        logits = functional.pad(compute_logits(), (0, 0, 0, 0, 1, 0))  # the background's logit is 0
        return compute_segmentation_loss(
            logits, torch.from_numpy(targets[:, None]).to(device), batch.label_mask[:, :1], batch.ignored
        )


def _sample_prompt(
    truth: Mask, adjacent_mask: Mask, image: Floats, random: np.random.Generator
) -> tuple[Prompt, Mask]:
    """Return a first prompt for `truth`, and the lesion that it declares a false positive, if any.

    A segmenter's false positives resemble lesions, so true lesions substitute for them.
    """
    empty_mask, lesion = np.zeros_like(truth), _select_central_lesion(truth)
    if adjacent_mask.any():
        draft = corrupt_mask(truth, image, random) if random.random() < 0.3 else empty_mask
        return Prompt(draft, adjacent_mask=adjacent_mask), empty_mask
    kind = random.choice(list(PROMPT_PROBABILITIES), p=list(PROMPT_PROBABILITIES.values()))
    if kind == "boundary" or not (click := choose_click(empty_mask, lesion, random)):
        return _add_click(corrupt_mask(truth, image, random), [], truth, random), empty_mask
    if kind == "box":
        (top, bottom), (left, right) = (
            (max(0, axis.start - random.integers(4)), axis.stop + random.integers(4))
            for axis in find_bounding_box(lesion)
        )
        box_mask = empty_mask.copy()
        box_mask[top:bottom, left:right] = True
        return Prompt(empty_mask, box_mask=box_mask), empty_mask
    if kind == "missed":
        return Prompt(truth & ~lesion & (random.random() < 0.5), [click]), empty_mask
    return Prompt(truth, [replace(click, is_positive=False)]), lesion


def _select_central_lesion(truth: Mask) -> Mask:
    """Return the component of `truth` that is nearest to the window's centre, or an empty mask."""
    if not len(pixels := np.argwhere(truth)):
        return truth
    row, column = pixels[np.square(pixels - len(truth) / 2).sum(axis=1).argmin()].tolist()
    return select_components(truth, create_pixel_mask(truth.shape, (row, column)))


def _continue_prompt(
    prompt: Prompt, probabilities: Floats, truth: Mask, random: np.random.Generator
) -> Prompt:
    """Apply the network's answer to the last click of `prompt`, and add the next click."""
    if not prompt.clicks:
        return prompt
    change = find_click_change(prompt.mask, probabilities, prompt.clicks[-1], np.ones_like(truth))
    return _add_click(prompt.mask ^ change, prompt.clicks, truth, random)


def _add_click(mask: Mask, clicks: Sequence[Click], truth: Mask, random: np.random.Generator) -> Prompt:
    click = choose_click(mask, truth, random)
    return Prompt(mask, [*clicks, click] if click else clicks)
