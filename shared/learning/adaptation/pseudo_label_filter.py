"""Validation of a fine-tuned model's lesions against the annotations and the source model."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from scipy import ndimage

from shared.learning.adaptation.tracking import track_lesion
from shared.learning.config.cases import Case, Floats, Indices, Labels, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model, Plan
from shared.learning.data.cache import cache_array, compute_digest, load_memmap
from shared.learning.data.lesions import Components, count_lesions, count_voxels, label_components
from shared.learning.data.preprocess import prepare_mask, prepare_targets
from shared.learning.evaluation.scoring import ReviewedScore, count_agreement
from shared.learning.evaluation.verdict import compute_dice_from_counts
from shared.learning.inference.postprocessing import set_background
from shared.learning.inference.segmenter import Segmenter, decode_labels, resample_to_labels

MIN_SOURCE_OVERLAP, MIN_TRACKED_FRACTION = 0.25, 0.25  # fractions of a lesion's volume
TRACKING_RADIUS_MM = 5.0  # maximum outline displacement between slices; at least the slice spacing


class PseudoLabelFilter:
    def __init__(self, source: Model, context: RunContext) -> None:
        self._segmenter, self._digest, self._context = (
            Segmenter(source, context.device),
            source.compute_digest(),
            context,
        )

    def measure_shift(self, cases: Sequence[Case], context: RunContext) -> float:
        """Return 1 minus the source model's mean Dice on the reviewed slices, and cache its labels."""
        case_counts = []
        for case in context.iter_with_progress("Measuring the shift", cases):
            probabilities = self._segmenter.compute_case_probabilities(case, context)
            self._cache_source_labels(case, partial(decode_labels, probabilities))
            prediction = resample_to_labels(probabilities, case.shape)
            case_counts.append((case, count_agreement(prediction, case, self._segmenter.plan.classes)))
        return 1 - ReviewedScore.from_cases(case_counts).mean_patient_dice

    def filter_lesions(self, probabilities: Floats, case: Case, plan: Plan) -> Mask:
        """Remove unsupported foreground from `probabilities` in place, and return the ignore mask.

        A model fine-tuned on few slices predicts false positives in anatomy that those slices lack. A lesion
        is therefore kept only as far as it can be tracked from a contour, or from a seed slice if the source
        model also detects it. Other foreground is ignored, except for two kinds that become background: a
        lesion that crosses a reviewed slice without a contour, and an extension of a tracked lesion that the
        source model does not predict.
        """
        foreground, source_mask = probabilities[:, 0] < 0.5, self._predict_source_labels(case) > 0
        contoured = prepare_targets(case.get_reviewed_labels(), case.spacing, plan).max(axis=1) > 0
        reviewed: Mask = (
            np.zeros(len(foreground), bool) if case.reviewed is None else case.reviewed.min(axis=1)
        )
        reviewed_mask = (
            reviewed[:, None, None] & ~prepare_mask(case.get_unknown_mask(), case.spacing, plan) | contoured
        )
        lesions, count = label_components(foreground)

        def count_overlap(mask: Mask) -> Indices:
            return count_voxels(lesions, count, foreground & mask)

        volumes = count_overlap(foreground)
        unreviewed_volumes = volumes * (count_overlap(reviewed_mask) == 0)
        is_seeded: Mask = count_overlap(source_mask) >= MIN_SOURCE_OVERLAP * volumes
        if not contoured.any():
            is_seeded[unreviewed_volumes.argmax()] = True
        elif not plan.has_multi_lesion_label:
            is_seeded[:] = False  # a second lesion is then usually an error that both models share
        is_seeded = is_seeded & (unreviewed_volumes > 0)
        seeds: Mask = _expand_partial_contours(contoured, foreground, reviewed)
        seeds = seeds | _select_seed_slices(lesions, np.flatnonzero(is_seeded), source_mask)
        pixel_mm = case.spacing[1] * case.shape[1] / foreground.shape[1]
        radius = round(max(TRACKING_RADIUS_MM, case.spacing[0]) / pixel_mm)
        tracked = track_lesion(foreground, seeds, reviewed, source_mask, radius)
        untracked, tracked_volumes = foreground & ~tracked, count_overlap(tracked)
        set_background(probabilities, untracked)

        is_uncertain: Mask = (unreviewed_volumes > 0) & (tracked_volumes == 0)
        is_uncertain |= (count_overlap(contoured) > 0) & (tracked_volumes < MIN_TRACKED_FRACTION * volumes)
        source_lesions, source_count = label_components(source_mask)
        is_missed = (
            count_voxels(source_lesions, source_count, source_mask & (foreground | reviewed_mask)) == 0
        )
        uncertain = is_uncertain[lesions] | source_mask & (tracked_volumes > 0)[lesions]
        return np.asarray(untracked & uncertain | source_mask & is_missed[source_lesions])

    def compute_agreement(self, tuned: Model, cases: Sequence[Case], context: RunContext) -> float:
        """Return the mean Dice between the source model and `tuned`, times the source's lesion precision.

        Precision is the fraction of the source model's lesions that `tuned` also detects, over the
        multi-lesion labels. Dice is insensitive to small false positives, which interpolation would
        reintroduce. Cases in which neither model predicts foreground are excluded, and the result is 0 if
        none remains.
        """
        segmenter, scores, lesion_count, confirmed_count = Segmenter(tuned, context.device), [], 0, 0
        labels = [
            label for label, rule in enumerate(tuned.plan.postprocessing, 1) if not rule.is_single_lesion
        ]
        for case in context.iter_with_progress("Computing the source model's weight", cases):
            tuned_labels = decode_labels(segmenter.compute_case_probabilities(case, context))
            source_labels = self._predict_source_labels(case)
            total_voxels = int(np.count_nonzero(tuned_labels) + np.count_nonzero(source_labels))
            if total_voxels:
                scores.append(
                    compute_dice_from_counts(
                        int(np.count_nonzero(tuned_labels[tuned_labels == source_labels])), total_voxels
                    )
                )
            spacing = np.multiply(case.spacing, case.shape) / tuned_labels.shape
            for label in labels:
                counts = count_lesions(tuned_labels == label, source_labels == label, spacing.tolist())
                lesion_count += counts.lesion_count
                confirmed_count += counts.detected_lesion_count
        precision = confirmed_count / lesion_count if lesion_count else 1
        return fmean(scores) * precision if scores else 0.0

    def _predict_source_labels(self, case: Case) -> Labels:
        return self._cache_source_labels(
            case, lambda: decode_labels(self._segmenter.compute_case_probabilities(case, self._context))
        )

    def _cache_source_labels(self, case: Case, compute_labels: Callable[[], Labels]) -> Labels:
        name = f"labels-{compute_digest(self._digest, case.spacing)}"
        return load_memmap(cache_array(self._context, case, name, compute_labels))


def _expand_partial_contours(contoured: Mask, foreground: Mask, reviewed: Mask) -> Mask:
    """Grow contours to their 2D `foreground` component on slices where only some labels were reviewed."""
    expanded = contoured.copy()
    for index in np.flatnonzero(contoured.any(axis=(1, 2)) & ~reviewed):
        expanded[index] = ndimage.binary_propagation(contoured[index], mask=foreground[index])
    return expanded


def _select_seed_slices(lesions: Components, lesion_numbers: Indices, source_mask: Mask) -> Mask:
    """Return one slice of each listed lesion: that with the most `source_mask` overlap, then the largest."""
    seeds = np.zeros(lesions.shape, dtype=bool)
    for number in lesion_numbers:
        lesion = lesions == number
        index = np.lexsort([mask.sum(axis=(1, 2)) for mask in (lesion, lesion & source_mask)])[-1]
        seeds[index] |= lesion[index]
    return seeds
