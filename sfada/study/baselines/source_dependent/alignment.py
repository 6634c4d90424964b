"""Adversarial domain alignment: a supervised source loss plus an output distribution loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.adaptation.three_stages import prepare_annotated_cases
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import TargetStore, compute_digest, prepare_unlabelled_case
from shared.learning.data.sampler import Batch, Sampler, SliceSampler
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.training.loop import TrainingStage, train_model
from shared.learning.training.loss import compute_segmentation_loss

ADVERSARIAL_WEIGHT = 0.001
WIDTHS = (64, 128, 256, 512)
DISCRIMINATOR_STRIDE = 32

OutputTransform = Callable[[Tensor], Tensor]  # Maps logits to the discriminator's input.
STAGE = TrainingStage("Aligning", 0x7CBD0C09)


class Discriminator(nn.Sequential):
    """Five 4x4 convolutions with stride 2, which output each patch's logit for the source domain."""

    def __init__(self, classes: int) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((classes, *WIDTHS, 1)):
            layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
        super().__init__(*layers[:-1])


class AdversarialLoss:
    """The segmenter's loss. Each call first performs one optimiser step on the discriminator."""

    def __init__(self, classes: int, output_transform: OutputTransform, context: RunContext) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(context.seed)
            self.discriminator = Discriminator(classes).to(select_device(context.device))
        self._optimiser = torch.optim.Adam(self.discriminator.parameters(), 1e-4, betas=(0.9, 0.99))
        self._output_transform = output_transform

    def __call__(self, network: SegmentationNetwork, batch: Batch) -> Tensor:
        half = len(batch.images) // 2
        source, target = network(batch.images[:half]), network(batch.images[half:])
        source_maps, target_maps = self._output_transform(source), self._output_transform(target)

        self.discriminator.requires_grad_(True)
        (
            self._compute_domain_loss(source_maps.detach(), 1)
            + self._compute_domain_loss(target_maps.detach(), 0)
        ).backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.discriminator.requires_grad_(False)

        supervised = compute_segmentation_loss(
            source, batch.targets[:half], batch.label_mask[:half], batch.ignored[:half]
        )
        return supervised + ADVERSARIAL_WEIGHT * self._compute_domain_loss(target_maps, 1)

    def _compute_domain_loss(self, maps: Tensor, is_source: int) -> Tensor:
        logits = self.discriminator(maps).float()
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_source))


class SourceTargetSampler:
    """Concatenates a source batch and a target batch of the same size."""

    def __init__(self, source: Sampler, target: Sampler) -> None:
        self._samplers = source, target
        self.digest = compute_digest(source.digest, target.digest)

    def sample_batch(self, rng: np.random.Generator) -> Batch:
        batches = [sampler.sample_batch(rng) for sampler in self._samplers]
        return Batch(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


def align_domains(
    initial_model: Model,
    source: Sequence[Case],
    target: Sequence[Case],
    output_transform: OutputTransform,
    context: RunContext,
) -> tuple[Model, Discriminator]:
    """Fine-tune on labelled `source` and unlabelled `target` cases. Return the model and discriminator."""
    # No tumour oversampling: it is possible only for the source, so it would reveal the domain.
    recipe = replace(get_recipes(context).fine_tune, tumour_share=None)
    context = replace(context, checkpoint_directory=None)  # Checkpoints do not store the discriminator.
    plan, loss = initial_model.plan, AdversarialLoss(initial_model.plan.classes, output_transform, context)
    with TargetStore(plan, context) as store:
        sampler = SourceTargetSampler(
            SliceSampler(
                plan, recipe, prepare_annotated_cases(source, store, context.with_progress_range(0, 0.02))
            ),
            SliceSampler(plan, recipe, [prepare_unlabelled_case(case, plan, context) for case in target]),
        )
        model = train_model(initial_model, recipe, sampler, loss, context.with_progress_range(0.02, 1), STAGE)
    return model, loss.discriminator
