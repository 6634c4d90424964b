"""Pair prediction files with ground truth files by case name."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.file_index import get_filesystem_root, list_directory
from shared.imaging.files.format_detection import read_volume
from shared.imaging.files.labelmaps import is_likely_label_map
from shared.imaging.ingest.dataset_json import DatasetJson, read_dataset_json
from shared.imaging.ingest.datasets import (
    build_dataset,
    drop_previews,
    has_dataset_layout,
    is_image_file,
    parse_case_name,
)


@dataclass(frozen=True)
class CasePair:
    """The files of one case. `prediction` is None if the case has no prediction."""

    name: str
    prediction: Path | None
    truth: Path
    image: Path | None = None


@dataclass
class CasePairing:
    """The cases to score, and the names of the predictions that have no ground truth."""

    pairs: list[CasePair]
    descriptor: DatasetJson
    without_truth: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _CaseFiles:
    contours: dict[str, list[Path]]
    images: dict[str, Path] = field(default_factory=dict)
    test_case_names: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)

    def get_file(self, name: str) -> Path:
        files = self.contours[name]
        if len(files) > 1:
            raise InvalidInputError(
                f"The case {name} has several files: {_format_names(file.name for file in files)}. Keep one."
            )
        return files[0]


def pair_cases(prediction: Path, truth: Path, case_names: Collection[str] | None = None) -> CasePairing:
    """Pair two files regardless of their names, or the cases of two directories by name.

    `case_names` restricts the result to those cases, each of which must have a ground truth file.
    """
    for role, path in ("prediction", prediction), ("truth", truth):
        if not path.exists():
            raise InvalidInputError(f"The {role} {path} does not exist.")
    descriptor = _find_dataset_json(truth)
    if not prediction.is_dir() and not truth.is_dir():
        return CasePairing([CasePair(parse_case_name(truth.name), prediction, truth)], descriptor)
    predictions, truths = _list_case_files(prediction), _list_case_files(truth)
    notes = [f"{name}: {cause}" for name, cause in (*predictions.problems, *truths.problems)]
    predicted_names, truth_names = set(predictions.contours), set(truths.contours)
    if not predicted_names & truth_names:
        raise InvalidInputError(
            f"No prediction has the name of a truth case. Predictions: {_format_names(predicted_names)}. "
            f"Truth: {_format_names(truth_names)}. {' '.join(notes[:1])}".rstrip()
        )
    if case_names is None and not (prediction.is_dir() and truth.is_dir()):
        case_names = predicted_names & truth_names
    if case_names is not None:
        expected_names, without_truth = set(case_names), []
        if not expected_names or not expected_names <= truth_names:
            raise InvalidInputError(
                f"Each case to score needs a truth file. "
                f"Without one: {_format_names(expected_names - truth_names)}."
            )
    else:
        expected_names, without_truth = truth_names, sorted(predicted_names - truth_names)
        for split, split_names in (
            ("test", descriptor.test or truths.test_case_names),
            ("train", descriptor.train),
        ):
            split_members = truth_names.intersection(map(parse_case_name, split_names))
            if predicted_names & truth_names <= split_members < truth_names:
                expected_names = split_members
                notes.append(
                    f"Every prediction is for a {split} case, "
                    f"so the other {len(truth_names - split_members)} cases are not scored."
                )
                break
    if without_truth:
        notes.append(f"These predictions have no truth, and are not scored: {', '.join(without_truth)}.")
    pairs = [
        CasePair(
            name,
            predictions.get_file(name) if name in predicted_names else None,
            truths.get_file(name),
            truths.images.get(name),
        )
        for name in sorted(expected_names)
    ]
    return CasePairing(pairs, descriptor, without_truth, notes)


def _find_dataset_json(truth: Path) -> DatasetJson:
    directory = truth.absolute() if truth.is_dir() else truth.absolute().parent
    is_dataset_directory = (directory / "labels").is_dir()
    for search_directory in [directory] if is_dataset_directory else [directory, directory.parent]:
        for path in sorted(search_directory.glob("*.[jJ][sS][oO][nN]")):
            if path.name.lower() == "dataset.json":
                return read_dataset_json(path)
    return DatasetJson()


def _list_case_files(path: Path) -> _CaseFiles:
    if not path.is_dir():
        return _CaseFiles({parse_case_name(path.name): [path]})
    file_index = drop_previews(list_directory(path, get_filesystem_root(path)))
    # Only the ground truth's dataset.json applies. nnU-Net also writes one to its prediction directory.
    file_index.files = {
        name: file for name, file in file_index.files.items() if name.suffix.lower() != ".json"
    }
    dataset = build_dataset(file_index)
    label_paths = {case.name: [case.label] for case in dataset.cases if case.label}
    images = {case.name: case.image for case in dataset.cases}
    # By name alone, the cases "T" and "T_mask" would be paired as an image and its label map.
    if has_dataset_layout(file_index) or (label_paths and not _is_label_map(images[min(label_paths)])):
        return _CaseFiles(label_paths, images, dataset.test, dataset.problems + file_index.problems)
    if (path / "labels").is_dir():
        return _list_case_files(path / "labels")
    # A case is a file or a subdirectory, such as one with a structure set and its registration.
    entries = {
        name.parts[0] for name in file_index.files if len(name.parts) <= 2 and is_image_file(name.name)
    }
    contours = defaultdict(list)
    for entry in entries:
        contours[parse_case_name(entry)].append(path / entry)
    return _CaseFiles(contours, problems=file_index.problems)


def _is_label_map(path: Path) -> bool:
    try:
        return is_likely_label_map(read_volume(path))
    except SfadaError:
        return False


def _format_names(names: Iterable[str], max_count: int = 5) -> str:
    ordered = sorted(names)
    suffix = f" and {len(ordered) - max_count} more" if len(ordered) > max_count else ""
    return ", ".join(ordered[:max_count]) + suffix or "none"
