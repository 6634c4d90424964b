"""ProtoContra: alignment of features with the head's weight vectors, followed by contrastive learning."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shared.learning.adaptation.unsupervised_training import train_unsupervised
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe
from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.networks.registry import load_network
from shared.learning.training.loop import TrainingStage

LEARNING_RATE = 1e-4
EPOCH_COUNT = 5
ALIGNMENT_STEP_COUNT = 25
TEMPERATURE = 0.1
PRIOR_MOMENTUM = 0.001
MAX_ALIGNED_PIXELS = 16_384  # per batch
MIN_QUERY_PROBABILITY = 0.3
QUERY_COUNT = 64
NEGATIVE_COUNT = 256
QUEUE_SIZE, BACKGROUND_QUEUE_SIZE = 30_000, 50_000
ALIGNMENT_STAGE = TrainingStage("ProtoContra, alignment", 0x31F6A90D)
CONTRAST_STAGE = TrainingStage("ProtoContra, contrast", 0xC47E0B52)


@dataclass(frozen=True)
class StepDecayRecipe(Recipe):
    """A recipe whose learning rate is multiplied by `decay_factor` every `decay_interval` steps."""

    decay_factor: float = 1.0
    decay_interval: int = 1

    def get_learning_rate(self, step: int) -> float:
        return self.learning_rate * self.decay_factor ** (step // self.decay_interval)


def adapt_with_protocontra(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Align the features of `source` with its prototypes, then contrast them against a frozen copy."""
    # Checkpoints would not contain the state of the losses.
    alignment_context, contrast_context = replace(context, checkpoint_directory=None).split_progress(1, 9)
    train = partial(train_unsupervised, cases=cases, learning_rate=LEARNING_RATE, epochs=EPOCH_COUNT)
    device = select_device(context.device)
    aligned = train(
        source,
        loss=AlignmentLoss(torch.full((source.plan.classes,), 1 / source.plan.classes, device=device)),
        context=replace(alignment_context, steps=context.steps or ALIGNMENT_STEP_COUNT),
        stage=ALIGNMENT_STAGE,
        prepare=_freeze_head,
        adjust_recipe=partial(_create_recipe, decay_factor=0.8, decay_interval=5),
    )
    contrastive_loss = ContrastiveLoss(load_network(aligned, device).eval().requires_grad_(False))

    def create_contrast_recipe(recipe: Recipe) -> Recipe:
        contrastive_loss.step_count = recipe.steps
        return _create_recipe(recipe, decay_factor=0.95, decay_interval=10)

    return train(
        aligned,
        loss=contrastive_loss,
        context=contrast_context,
        stage=CONTRAST_STAGE,
        prepare=_freeze_head,
        adjust_recipe=create_contrast_recipe,
    )


@dataclass
class AlignmentLoss:
    """The bidirectional transport cost between pixel features and class prototypes."""

    prior: Tensor  # (classes,), updated by each call

    def __call__(self, network: SegmentationNetwork, batch: Batch) -> Tensor:
        features = network.extract_features(batch.images).float()
        size = network.head.weight.shape[-1]
        # A 3x3 head's weight vector spans the features of a 3x3 neighbourhood.
        pixels = functional.unfold(features, size, padding=size // 2).transpose(1, 2).flatten(0, 1)
        indices = torch.randperm(len(pixels), device=pixels.device)[:MAX_ALIGNED_PIXELS]
        return self.compute_transport_cost(pixels[indices], network.head.weight.flatten(1))

    def compute_transport_cost(self, pixels: Tensor, prototypes: Tensor) -> Tensor:
        """Return the loss for (pixels, width) features and (classes, width) prototypes."""
        scores = (pixels @ prototypes.T).float() / TEMPERATURE
        cost = 1 - functional.normalize(pixels) @ functional.normalize(prototypes).T
        assignments = (scores + self.prior.log()).softmax(dim=1)
        self.prior = self.prior.lerp(assignments.detach().mean(dim=0), PRIOR_MOMENTUM)
        pixel_to_prototype = (assignments * cost).sum(dim=1).mean()
        prototype_to_pixel = (self.prior * (scores.softmax(dim=0) * cost).sum(dim=0)).sum()
        return (pixel_to_prototype + prototype_to_pixel) / 2


class ContrastiveLoss:
    """InfoNCE of each class's confident features, with uncertain pixels of other classes as negatives."""

    def __init__(self, teacher: SegmentationNetwork) -> None:
        self.teacher = teacher
        self.step, self.step_count = 0, 1
        self.queues: dict[int, Tensor] = {}  # class index -> (entries, width) teacher features

    def __call__(self, network: SegmentationNetwork, batch: Batch) -> Tensor:
        student_features = _flatten_pixels(network.extract_features(batch.images))
        feature_map = self.teacher.extract_features(batch.images)
        teacher_features = _flatten_pixels(feature_map)
        probabilities = _flatten_pixels(self.teacher.head(feature_map)).softmax(dim=1)
        is_confident, is_uncertain = partition_by_entropy(probabilities, 1 - self.step / self.step_count)
        self.step += 1
        predicted, losses = probabilities.argmax(dim=1), []
        for class_index, is_negative in enumerate(find_negative_classes(probabilities).T):
            queue = self._extend_queue(class_index, teacher_features[is_uncertain & is_negative])
            is_member = is_confident & (predicted == class_index)
            candidates = student_features[is_member & (probabilities[:, class_index] > MIN_QUERY_PROBABILITY)]
            if len(candidates) and len(queue):
                losses.append(
                    compute_info_nce(
                        candidates[torch.randint(len(candidates), (QUERY_COUNT,))],
                        teacher_features[is_member].mean(dim=0),
                        queue[torch.randint(len(queue), (QUERY_COUNT, NEGATIVE_COUNT))],
                    )
                )
        return torch.stack(losses).mean() if losses else probabilities.new_zeros(())

    def _extend_queue(self, class_index: int, features: Tensor) -> Tensor:
        queue = torch.cat([self.queues.get(class_index, features[:0]), features])
        self.queues[class_index] = queue[-(QUEUE_SIZE if class_index else BACKGROUND_QUEUE_SIZE) :]
        return self.queues[class_index]


def partition_by_entropy(probabilities: Tensor, remaining_fraction: float) -> tuple[Tensor, Tensor]:
    """Return the confident and the uncertain rows of (pixels, classes), by percentiles within each class."""
    entropy, predicted = torch.special.entr(probabilities).sum(dim=1), probabilities.argmax(dim=1)
    is_confident, is_uncertain = torch.zeros(2, len(entropy), dtype=torch.bool, device=entropy.device)
    for class_index in predicted.unique().tolist():
        is_member = predicted == class_index
        margin = (0.2 if class_index else 0.05) * remaining_fraction
        low, high = entropy[is_member].quantile(entropy.new_tensor([0.9 - margin, 1 - margin]))
        is_confident |= is_member & (entropy <= low)
        is_uncertain |= is_member & (entropy > high)
    return is_confident, is_uncertain


def find_negative_classes(probabilities: Tensor) -> Tensor:
    """Return where, in (pixels, classes), a class ranks 3rd to 5th, or 2nd if there are only two."""
    ranks = probabilities.argsort(dim=1, descending=True).argsort(dim=1) + 1
    return (ranks >= min(3, probabilities.shape[1])) & (ranks <= 5)


def compute_info_nce(queries: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
    """Return the loss of (queries, width) against one `positive` and (queries, negatives, width)."""
    keys = torch.cat([positive.expand(len(queries), 1, -1), negatives], dim=1)
    logits = functional.cosine_similarity(queries[:, None], keys, dim=2) / TEMPERATURE
    return -logits.log_softmax(dim=1)[:, 0].mean()


def _flatten_pixels(maps: Tensor) -> Tensor:
    """Reshape (samples, width, rows, columns) to float32 (pixels, width)."""
    return maps.float().permute(0, 2, 3, 1).flatten(0, 2)


def _freeze_head(network: SegmentationNetwork) -> None:
    network.head.requires_grad_(False)


def _create_recipe(recipe: Recipe, decay_factor: float, decay_interval: int) -> Recipe:
    return StepDecayRecipe(
        **asdict(replace(recipe, weight_decay=5e-4)), decay_factor=decay_factor, decay_interval=decay_interval
    )
