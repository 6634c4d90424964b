"""UGTST's selector: one high-entropy slice from each cluster of bottleneck features."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from torch.nn import functional

from sfada.study.baselines.selection.entropy import select_by_entropy
from shared.learning.config.cases import Floats, Indices
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import STRIDE, Model
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.preprocess import gather_inputs
from shared.learning.networks.registry import load_network
from shared.learning.selection.pool import Pool

CANDIDATE_FACTOR = 4  # candidate count relative to the budget


def select_ugtst(model: Model, pool: Pool, budget: int, context: RunContext) -> Indices:
    """Return `budget` pool rows, selected by clustering the most uncertain candidates."""
    ranking, encoding = context.split_progress(1, 1)
    candidates = select_by_entropy(model, pool, CANDIDATE_FACTOR * budget, ranking)
    features = _extract_bottleneck_features(model, pool, candidates, encoding)
    return candidates[select_cluster_representatives(features, budget, context.seed)]


def select_cluster_representatives(features: Floats, count: int, seed: int) -> Indices:
    """Return the row nearest to each k-means centre, padded to `count` if too few rows are distinct."""
    points = features.astype(np.float64)
    cluster_count = min(count, len(np.unique(points, axis=0)))
    centres = KMeans(cluster_count, n_init=1, random_state=seed % 2**32).fit(points).cluster_centers_
    _, nearest = linear_sum_assignment(cdist(centres, points, "sqeuclidean"))  # one distinct row per centre
    return np.concatenate([nearest, np.delete(np.arange(len(points)), nearest)])[:count]


@torch.inference_mode()
def _extract_bottleneck_features(model: Model, pool: Pool, rows: Indices, context: RunContext) -> Floats:
    """Return spatially averaged bottleneck features, which are comparable across fields of view."""
    device = select_device(context.device)
    network, features = load_network(model, device).eval(), []
    for row in context.iter_with_progress("Encoding uncertain slices", rows.tolist()):
        case = pool.cases[pool.case[row]]
        stack = load_memmap(cache_slices(case, model.plan, context))
        inputs = gather_inputs(stack, pool.slice[[row]], case.spacing, model.plan)
        image = torch.from_numpy(inputs).to(device, torch.float32)
        padded = functional.pad(image, (0, -image.shape[3] % STRIDE, 0, -image.shape[2] % STRIDE))
        features.append(network.encode_levels(padded)[-1].mean(dim=(0, 2, 3)).cpu().numpy())
    return np.stack(features)
