"""Score predictions against the ground truth, for each case and label."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sfada.evaluation.case_pairs import CasePair, pair_cases
from sfada.evaluation.common_grid import MatchedContours, rasterise_on_common_grid
from sfada.evaluation.scoring_options import DEFAULT_SCORING, LengthUnit, ScoringOptions
from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.file_index import get_filesystem_root
from shared.imaging.ingest.label_inference import infer_file_labels
from shared.imaging.ingest.matching import find_unmatched_lesions, format_names, list_structures, match_labels
from shared.imaging.ingest.readers import read_contours
from shared.imaging.model.contours import Contours
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label, is_same_name
from shared.learning.config.cases import Mask
from shared.learning.evaluation.metrics import score_label

Regions = Mapping[str, Sequence[int]]  # name to label values


class CaseScore(BaseModel, frozen=True):
    """The metrics of one label or region in one case. For a 2D image, lengths are in pixels."""

    case: str
    label: str
    dice: float
    hd95_mm: float | None
    asd_mm: float | None
    lesion_count: int
    detected_lesion_count: int
    false_positive_count: int
    truth_ml: float | None  # None for a 2D image, which has no spacing
    predicted_ml: float | None
    surface_dice: float
    added_path_mm: float


def get_length_unit(scores: Iterable[CaseScore]) -> LengthUnit:
    """Return the unit of the lengths in `scores`, which are all of volumes or all of 2D images."""
    return "px" if any(score.truth_ml is None for score in scores) else "mm"


class MeanScore(BaseModel, frozen=True):
    """Mean metrics and counts. Undefined distances are excluded from the distance means."""

    dice: float
    hd95_mm: float | None
    asd_mm: float | None
    cases: int
    scores: int
    undefined_distances: int
    missing_predictions: int
    predictions_without_truth: int


class Evaluation(BaseModel, frozen=True):
    """The scores of all cases, their mean, and notes for the user."""

    cases: list[CaseScore]
    mean: MeanScore
    notes: list[str] = Field(default=[], exclude=True)

    def compute_case_dice(self, case: str) -> float:
        """Return the mean Dice over the labels of `case`."""
        return fmean(score.dice for score in self.cases if score.case == case)


def compute_mean_score(
    scores: Sequence[CaseScore], missing_predictions: int = 0, predictions_without_truth: int = 0
) -> MeanScore:
    """Average `scores`, which must not be empty. The two counts are copied to the result."""
    hd95 = [score.hd95_mm for score in scores if score.hd95_mm is not None]
    asd = [score.asd_mm for score in scores if score.asd_mm is not None]
    return MeanScore(
        dice=fmean(score.dice for score in scores),
        hd95_mm=fmean(hd95) if hd95 else None,
        asd_mm=fmean(asd) if asd else None,
        cases=len({score.case for score in scores}),
        scores=len(scores),
        undefined_distances=len(scores) - len(hd95),
        missing_predictions=missing_predictions,
        predictions_without_truth=predictions_without_truth,
    )


def score_case(
    name: str,
    prediction: NDArray[np.uint8],
    truth: NDArray[np.uint8],
    grid: Grid,
    labels: Sequence[Label],
    regions: Regions,
    options: ScoringOptions = DEFAULT_SCORING,
) -> list[CaseScore]:
    """Return one score for each of `regions`, or for each of `labels` if `regions` is empty.

    `prediction` and `truth` have shape (z, y, x) on `grid`, with value i + 1 for `labels[i]`.
    """
    if not prediction.shape == truth.shape == grid.shape:
        raise ValueError(
            f"prediction shape {prediction.shape} and truth shape {truth.shape} must equal {grid.shape}."
        )
    predicted, true = (
        [classes == index + 1 for index in range(len(labels))] for classes in (prediction, truth)
    )
    return _score_groups(name, predicted, true, grid, _group_label_indices(labels, regions), options)


def evaluate_paths(
    prediction: Path,
    truth: Path,
    only: Collection[str] | None = None,
    options: ScoringOptions = DEFAULT_SCORING,
) -> Evaluation:
    """Score two files, or two directories by case name. A case with no prediction scores Dice 0.

    If `only` is given, only the cases with those names are scored.
    """
    pairing = pair_cases(prediction, truth, only)
    labels, regions = pairing.descriptor.get_labels_and_regions()
    # Without dataset.json the labels are inferred from the values in all files, so all are read first.
    predictions = [_read_contour_path(pair.prediction) if pair.prediction else None for pair in pairing.pairs]
    truths = [_read_contour_path(pair.truth) for pair in pairing.pairs]
    default_labels = labels or _infer_labels_from_values(filter(None, predictions), truths, regions)
    scores, notes = [], pairing.notes
    for pair, predicted, true in zip(pairing.pairs, predictions, truths, strict=True):
        with prefix_errors(pair.name):
            case_labels = (
                default_labels if labels or regions else _infer_case_labels(predicted, true, default_labels)
            )
            case_scores, case_notes = _score_pair(pair, predicted, true, case_labels, regions, options)
        scores += case_scores
        notes += [f"{pair.name}: {note}" for note in case_notes]
    if not scores:
        raise InvalidInputError(f"Nothing can be scored. {notes[-1]}")
    if len({score.truth_ml is None for score in scores}) > 1:
        raise InvalidInputError(
            "The truth has both 2D images and volumes, whose distances have different units. "
            "Score them separately."
        )
    mean = compute_mean_score(scores, predictions.count(None), len(pairing.without_truth))
    return Evaluation(cases=scores, mean=mean, notes=notes)


def _score_pair(
    pair: CasePair,
    prediction: Contours | None,
    truth: Contours,
    labels: Sequence[Label],
    regions: Regions,
    options: ScoringOptions,
) -> tuple[list[CaseScore], list[str]]:
    with prefix_errors("the truth"):
        structures = match_labels(truth, labels)
        true = MatchedContours(truth, structures, find_unmatched_lesions(truth, structures, labels))
    predicted, notes = MatchedContours(truth, {}), []
    if prediction is not None:
        _check_same_case(prediction, truth)
        with prefix_errors("the prediction"):
            is_empty = not any(item.sections for item in prediction.structures)
            predicted = MatchedContours(prediction, {} if is_empty else match_labels(prediction, labels))
        notes = [*_describe_unmatched(predicted, "prediction"), *_describe_unmatched(true, "truth")]
    masks = rasterise_on_common_grid(predicted, true, labels, pair.image)
    known_indices = set(structures if truth.named else range(len(labels)))
    known_indices -= masks.unknown.unreviewed_label_indices
    all_groups = _group_label_indices(labels, regions)
    groups = {name: indices for name, indices in all_groups.items() if known_indices.issuperset(indices)}
    unscored_notes = [
        f'"{name}" is not drawn in the truth, so it is unknown and not scored.'
        for name in all_groups
        if name not in groups
    ]
    scores = _score_groups(
        pair.name, masks.prediction, masks.truth, masks.grid, groups, options, masks.unknown.masks
    )
    if prediction is None:
        # Without the overrides, a missing prediction would score Dice 1 against an empty truth.
        overrides = {"dice": 0.0, "surface_dice": 0.0, "hd95_mm": None, "asd_mm": None}
        scores = [score.model_copy(update=overrides) for score in scores]
        return scores, [*unscored_notes, "There is no prediction, which counts as Dice 0."]
    return scores, [*unscored_notes, *notes, *masks.notes]


def _describe_unmatched(matched: MatchedContours, role: str) -> list[str]:
    """Return a note that lists the non-empty structures without a label, or `[]` if there are none."""
    assigned = list_structures(matched.structures)
    unmatched = [item for item in matched.contours.structures if item.sections and item not in assigned]
    return [f"Not scored in the {role}: {format_names(unmatched)}."] if unmatched else []


def _check_same_case(prediction: Contours, truth: Contours) -> None:
    for identifier_name, predicted_id, true_id in (
        ("case IDs", prediction.case_id, truth.case_id),
        ("Patient IDs", prediction.patient_id, truth.patient_id),
    ):
        if predicted_id and true_id and predicted_id != true_id:
            raise InvalidInputError(
                f"The prediction and the truth have different {identifier_name}. Check the file names."
            )


def _group_label_indices(labels: Sequence[Label], regions: Regions) -> dict[str, list[int]]:
    """Map the name of each region, or else of each label, to its indices in `labels`."""
    values_by_name = regions or {label.name: [label.value] for label in labels}
    return {
        name: [index for index, label in enumerate(labels) if label.value in values]
        for name, values in values_by_name.items()
    }


def _score_groups(
    case: str,
    prediction: Sequence[Mask],
    truth: Sequence[Mask],
    grid: Grid,
    groups: Mapping[str, list[int]],
    options: ScoringOptions,
    unknown: Sequence[Mask] | None = None,
) -> list[CaseScore]:
    """Score the union of each group's masks, excluding predicted voxels in its `unknown` masks."""
    scores, spacing = [], grid.stack_spacing
    for name, label_indices in groups.items():
        predicted, true = (
            grid.to_stack(np.any([masks[index] for index in label_indices], axis=0))
            for masks in (prediction, truth)
        )
        if unknown is not None:
            predicted &= true | ~grid.to_stack(np.any([unknown[index] for index in label_indices], axis=0))
        score = score_label(predicted, true, spacing, options.tolerance_mm, options.min_lesion_ml)
        overrides = {} if grid.has_spacing else {"truth_ml": None, "predicted_ml": None}
        scores.append(CaseScore(case=case, label=name, **asdict(score) | overrides))
    return scores


def _infer_labels_from_values(
    predictions: Iterable[Contours], truths: Iterable[Contours], regions: Regions
) -> list[Label]:
    predicted, true = (
        {
            label.value
            for file in files
            if not file.named and file.structures
            for label in infer_file_labels(file)
        }
        for files in (predictions, truths)
    )
    if len(predicted) == len(true) == 1 and predicted != true:
        raise InvalidInputError(
            f"The prediction has only the value {min(predicted)}, and the truth only {min(true)}. "
            "Give both the same value, or name the labels in a dataset.json beside the truth."
        )
    values = predicted.union(true, *regions.values())
    return (
        [Label("tumour", 1)]
        if values <= {1}
        else [Label(f"label {value}", value) for value in sorted(values)]
    )


def _infer_case_labels(
    prediction: Contours | None, truth: Contours, default_labels: list[Label]
) -> list[Label]:
    """Infer labels without dataset.json. A single predicted structure matches a single true value."""
    if truth.named:
        return _infer_labels_from_names(prediction, truth)
    structures = [item for item in prediction.structures if item.sections] if prediction else []
    if len(default_labels) == len(structures) == 1:
        return [replace(default_labels[0], aliases=(structures[0].name,))]
    return default_labels


def _infer_labels_from_names(prediction: Contours | None, truth: Contours) -> list[Label]:
    """Return labels for the truth's tumours, and for other structures that both files contain."""
    predicted = prediction.structures if prediction and prediction.named else []
    names = [
        item.name
        for item in truth.structures
        if item.sections and any(is_same_name(item.name, other.name) for other in predicted)
    ]
    try:
        labels = infer_file_labels(truth)
        matched_names = {item.name for item in list_structures(match_labels(truth, labels))}
    except SfadaError:
        if not names:
            raise
        labels, matched_names = [], set()
    # A single structure with a free-text name is scored under that name.
    labels = [Label(label.aliases[0], label.value) if label.aliases else label for label in labels]
    other_names = dict.fromkeys(name for name in names if name not in matched_names)
    labels += [Label(name, value) for value, name in enumerate(other_names, start=len(labels) + 1)]
    if len(labels) > 1 and prediction and not prediction.named and prediction.structures:
        raise InvalidInputError(
            f"The truth names {format_names(labels)}, and the prediction has only values. "
            'Map each name to its value under "labels" in a dataset.json beside the truth.'
        )
    return labels


def _read_contour_path(path: Path) -> Contours:
    with prefix_errors(str(path)):
        return read_contours(path, get_filesystem_root(path))


@contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Prepend `subject` to the message of any `SfadaError` raised in the block."""
    try:
        yield
    except SfadaError as error:
        raise type(error)(f"{subject}: {error}") from None
