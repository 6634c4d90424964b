"""Read data directories: images/ with labels/, nnU-Net's raw layout, or a flat directory of files."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import numpy as np

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.file_index import FileIndex, get_filesystem_root, list_directory
from shared.imaging.files.format_detection import read_volume
from shared.imaging.ingest.dataset_json import DatasetJson, read_dataset_json
from shared.imaging.ingest.raster_layout import (
    RASTER_SUFFIX,
    drop_incidental_rasters,
    flatten_frame_directories,
    has_raster_files,
    parse_video_name,
)
from shared.imaging.model.labels import Label

_VOLUME_SUFFIX = re.compile(r"\.(nii(\.gz)?|(seg\.)?(nrrd|nhdr)|mh[ad]|hdr)$", re.IGNORECASE)
_DICOM_SUFFIX = re.compile(r"((\.rtstruct|\.seg)?\.dcm|\.zip)$", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"(^|[-_. ])(seg|segmentation|mask|labels?|gt)(-label)?$", re.IGNORECASE)
# An image may be named "brain_tumour", so these suffixes apply only if an image has the name without them.
_PAIRED_MASK_SUFFIX = re.compile(
    r"[-_. ](rois?|gtv|tumou?r|lesions?|contours?|truth|annotations?|labelmap|segs|masks)$", re.IGNORECASE
)
_CHANNEL_SUFFIX = re.compile(r"_(\d{4})$")
_IMAGE_DIRECTORIES = ("images", "imagestr", "imagests")
_LABEL_DIRECTORIES = ("labels", "labelstr", "labelsts")
# These are read only if labels/ is absent, because otherwise they often contain brain or body masks.
_FALLBACK_LABEL_DIRECTORIES = ("masks", "segmentations", "annotations")

_PathsByCase = dict[str, list[Path]]


@dataclass(frozen=True)
class DatasetCase:
    """The image and label paths of one case."""

    name: str
    patient: str  # defaults to `name` if dataset.json has no entry
    image: Path
    label: Path | None
    # The files under `label`, if it is a directory. Extracted zip members have numeric names on disk.
    label_index: FileIndex | None = None
    channel_names: tuple[str, ...] = ()  # empty unless dataset.json names several channels
    channel_files: tuple[Path, ...] = ()  # one per name, starting with `image`; empty if `image` is 4D


@dataclass
class Dataset:
    """The cases of a data directory, with the settings from its dataset.json."""

    cases: list[DatasetCase] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    regions: dict[str, list[int]] = field(default_factory=dict)
    train: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    modality: str | None = None
    sequence: str | None = None
    channel_names: tuple[str, ...] = ()
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patients: dict[str, str] = field(
        default_factory=dict
    )  # only those of dataset.json, and the videos of frames


def parse_case_name(file_name: str) -> str:
    """Return `file_name` without its format suffix, in Unicode NFC. macOS stores names decomposed."""
    name = _DICOM_SUFFIX.sub("", _VOLUME_SUFFIX.sub("", RASTER_SUFFIX.sub("", file_name)))
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def parse_frame_video(file_name: str) -> str | None:
    """Return VIDEO if `file_name` is that of a 2D image such as VIDEO_frame12.png, or else None."""
    return parse_video_name(parse_case_name(file_name)) if RASTER_SUFFIX.search(file_name) else None


def is_image_file(file_name: str) -> bool:
    return any(suffix.search(file_name) for suffix in (_VOLUME_SUFFIX, _DICOM_SUFFIX, RASTER_SUFFIX))


def drop_previews(file_index: FileIndex) -> FileIndex:
    """Return `file_index` without its PNG, JPEG and TIFF files if its cases are 3D images."""
    return drop_incidental_rasters(
        file_index, _IMAGE_DIRECTORIES, (*_LABEL_DIRECTORIES, *_FALLBACK_LABEL_DIRECTORIES)
    )


def has_dataset_layout(file_index: FileIndex) -> bool:
    """Return whether the cases are in images/. A DICOM export's directory of slices is excluded."""
    file_index = drop_previews(file_index)
    top_names = {name.parts[0].lower() for name in file_index.files}
    return bool(top_names.intersection(_IMAGE_DIRECTORIES)) and (
        bool(top_names.intersection([*_LABEL_DIRECTORIES, *_FALLBACK_LABEL_DIRECTORIES, "dataset.json"]))
        or any(name.parent.name.lower() in _IMAGE_DIRECTORIES for name in list_volume_files(file_index))
        or has_raster_files(file_index)
    )


def list_volume_files(file_index: FileIndex) -> list[PurePosixPath]:
    """Return the relative names that have a NIfTI, NRRD, MetaImage or 2D image suffix, at any depth."""
    return [
        name
        for name in file_index.files
        if _VOLUME_SUFFIX.search(name.name) or RASTER_SUFFIX.search(name.name)
    ]


def read_dataset(directory: Path) -> Dataset:
    """Read a local data directory, following every symbolic link. A site uses `discover_cases` instead."""
    if not directory.is_dir():
        raise InvalidInputError("There is no such data directory, or it may not be read.")
    file_index = list_directory(directory, get_filesystem_root(directory))
    dataset = build_dataset(file_index)
    dataset.problems += file_index.problems
    if not dataset.cases and not dataset.problems:
        raise InvalidInputError(
            "The directory contains no cases: expected images/CASE.nii.gz, with labels/CASE.nii.gz."
        )
    return dataset


def build_dataset(file_index: FileIndex) -> Dataset:
    """Pair the images and labels in `file_index` by name, and apply dataset.json if there is one."""
    json_paths = [path for name, path in file_index.files.items() if str(name).lower() == "dataset.json"]
    dataset_json = read_dataset_json(json_paths[0]) if json_paths else DatasetJson()
    dataset = Dataset()
    dataset.labels, dataset.regions = dataset_json.get_labels_and_regions()
    file_index, videos = flatten_frame_directories(drop_previews(file_index), _IMAGE_DIRECTORIES)
    is_2d = has_raster_files(file_index)
    if not is_2d:  # a 2D file has all of its colours, whatever dataset.json calls them
        dataset.modality, dataset.sequence = dataset_json.get_modality_and_sequence()
        dataset.channel_names = dataset_json.get_channel_names()
    test_images: _PathsByCase = {}
    if has_dataset_layout(file_index):
        label_directories = _choose_label_directories(file_index)
        dataset.notes = _describe_unread_files(file_index, (*_IMAGE_DIRECTORIES, *label_directories))
        labels = _group_files_by_case(file_index, *label_directories)
        test_images = _strip_channel_suffixes(_group_files_by_case(file_index, "imagests"))
        images = _strip_channel_suffixes(_group_files_by_case(file_index, "imagestr", "imagests"))
        for name, paths in _group_files_by_case(file_index, "images").items():
            case = name.removesuffix("_0000")
            images[case if case in labels else name] += paths
    else:
        images, labels = _classify_flat_files(file_index)
    channel_files: dict[str, dict[str, Path]] = {}
    if dataset.channel_names:
        if has_dataset_layout(file_index):
            images = _group_files_by_case(file_index, *_IMAGE_DIRECTORIES)
        channel_files = _merge_channel_files(dataset, images, labels)
        test_images = {
            _CHANNEL_SUFFIX.sub("", name): [] for name in test_images if channel_files
        } | test_images
    if is_2d:
        dataset.patients = _find_frame_videos(images, videos)
    _pair_images_with_labels(dataset, images, labels, dataset_json)
    _attach_channels(dataset, channel_files)
    _attach_label_indexes(dataset, file_index)
    names = [case.name for case in dataset.cases]
    dataset.test = _resolve_split(dataset, dataset_json.test, images) or [
        name for name in names if name in test_images
    ]
    dataset.train = _resolve_split(dataset, dataset_json.train, images)
    if "train" not in dataset_json.model_fields_set:
        test_names = set(dataset.test)
        dataset.train = [name for name in names if name not in test_names]
    if overlapping_names := sorted(set(dataset.train) & set(dataset.test)):
        raise InvalidInputError(
            f"dataset.json lists {', '.join(overlapping_names)} under both train and test."
        )
    return dataset


def _find_frame_videos(images: _PathsByCase, videos_by_path: dict[Path, str]) -> dict[str, str]:
    """Return the video of each case that is a frame, from its directory or else from its name."""
    return {
        name: video
        for name, paths in images.items()
        if (video := videos_by_path.get(paths[0]) or parse_video_name(name))
    }


def _choose_label_directories(file_index: FileIndex) -> tuple[str, ...]:
    top_names = {name.parts[0].lower() for name in file_index.files}
    if top_names.intersection(_LABEL_DIRECTORIES):
        return _LABEL_DIRECTORIES
    return tuple(name for name in _FALLBACK_LABEL_DIRECTORIES if name in top_names)[:1]


def _describe_unread_files(file_index: FileIndex, read_directories: tuple[str, ...]) -> list[str]:
    counts = Counter(
        f"{name.parts[0]}/" if len(name.parts) > 1 else "the top directory"
        for name in file_index.files
        if is_image_file(name.name) and name.parts[0].lower() not in read_directories
    )
    return [
        f"{count} image or contour files in {directory} were not read. Contours belong in labels/."
        for directory, count in counts.items()
    ]


def _attach_label_indexes(dataset: Dataset, file_index: FileIndex) -> None:
    indexes: dict[Path | None, FileIndex] = defaultdict(FileIndex)
    for name, path in file_index.files.items():
        indexes[path.parent].files[PurePosixPath(name.name)] = path
    dataset.cases = [replace(case, label_index=indexes.get(case.label)) for case in dataset.cases]


def _group_files_by_case(file_index: FileIndex, *directory_names: str) -> _PathsByCase:
    """Return the image files and DICOM subdirectories in `directory_names`, keyed by case name."""
    paths_by_case: _PathsByCase = defaultdict(list)
    for name, path in file_index.files.items():
        if name.parts[0].lower() not in directory_names:
            continue
        if len(name.parts) == 2 and is_image_file(name.name):
            paths_by_case[parse_case_name(name.name)].append(path)
        elif len(name.parts) > 2 and path.parent not in paths_by_case[parse_case_name(name.parts[1])]:
            paths_by_case[parse_case_name(name.parts[1])].append(path.parent)
    return paths_by_case


def _strip_channel_suffixes(images: _PathsByCase) -> _PathsByCase:
    """Remove nnU-Net's channel suffix, as in CASE_0000, from the keys. nnU-Net v1 tasks may have none."""
    cases: _PathsByCase = defaultdict(list)
    has_channel_suffixes = any(name.endswith("_0000") for name in images) and all(
        (match := _CHANNEL_SUFFIX.search(name)) and f"{name[: match.start()]}_0000" in images
        for name in images
    )
    for name, paths in images.items():
        cases[_CHANNEL_SUFFIX.sub("", name) if has_channel_suffixes else name.removesuffix("_0000")] += paths
    return cases


def _merge_channel_files(
    dataset: Dataset, images: _PathsByCase, labels: _PathsByCase
) -> dict[str, dict[str, Path]]:
    """Replace CASE_0000, CASE_0001 and so on in `images` with CASE. Return each case's files by channel name.

    Return no files if the numbers are those of cases, as they may be for 4D files.
    """
    suffixes = {f"_{index:04}": name for index, name in enumerate(dataset.channel_names)}
    file_names = [name for name in sorted(images) if name[-5:] in suffixes and name not in labels]
    if 2 * len(file_names) <= len(images):
        return {}
    channel_files: dict[str, dict[str, Path]] = defaultdict(dict)
    for name in file_names:
        paths = _deduplicate_volumes(images.pop(name))
        case = name[:-5]
        # `_pair_images_with_labels` rejects a case with several paths.
        images[case] += paths if len(paths) > 1 or case not in channel_files else []
        channel_files[case][suffixes[name[-5:]]] = paths[0]
    return channel_files


def _attach_channels(dataset: Dataset, channel_files: dict[str, dict[str, Path]]) -> None:
    for index, case in enumerate(dataset.cases):
        files = channel_files.get(case.name, {})
        names = tuple(files) or dataset.channel_names
        dataset.cases[index] = replace(case, channel_names=names, channel_files=tuple(files.values()))
        if missing_names := [name for name in dataset.channel_names if name not in names]:
            dataset.notes.append(f"{case.name} has no file for {', '.join(missing_names)}.")


def _classify_flat_files(file_index: FileIndex) -> tuple[_PathsByCase, _PathsByCase]:
    """Split the top-level volume files into images and labels by their name suffixes."""
    images: _PathsByCase = defaultdict(list)
    labels: _PathsByCase = defaultdict(list)
    for name in list_volume_files(file_index):
        if len(name.parts) == 1:
            stem = parse_case_name(name.name)
            is_mask = _MASK_SUFFIX.search(stem) or name.name.lower().endswith(".seg.nrrd")
            (labels if is_mask else images)[stem].append(file_index.files[name])
    for stem in [
        stem for stem in images if (base := _PAIRED_MASK_SUFFIX.sub("", stem)) != stem and base in images
    ]:
        labels[stem] += images.pop(stem)
    return images, labels


def _pair_images_with_labels(
    dataset: Dataset, images: _PathsByCase, labels: _PathsByCase, dataset_json: DatasetJson
) -> None:
    by_case: _PathsByCase = defaultdict(list)
    for name, paths in labels.items():
        # A file named only "label" is paired if the directory has exactly one image.
        stem = _MASK_SUFFIX.sub("", name) or (next(iter(images)) if len(images) == 1 else "")
        case = next(
            (case for case in (name, stem, _PAIRED_MASK_SUFFIX.sub("", name)) if case in images), None
        )
        if case is None:
            dataset.problems.append((name, "This label file has no image of the same name."))
        else:
            by_case[case] += paths
    dataset.patients |= {
        parse_case_name(name): patient for name, patient in dataset_json.patients.items() if patient
    }
    dataset.problems += [
        (name, 'dataset.json names this case under "patients", but it has no image.')
        for name in dataset.patients
        if name not in images
    ]
    for name in sorted(images):
        image_paths, label_paths = _deduplicate_volumes(images[name]), _deduplicate_volumes(by_case[name])
        if len(image_paths) > 1 or len(label_paths) > 1:
            subject = "images or channels" if len(image_paths) > 1 else "label files"
            hint = ', or name the channels under "channel_names" in dataset.json' * (len(image_paths) > 1)
            dataset.problems.append((name, f"This case has several different {subject}. Keep one{hint}."))
        else:
            patient = dataset.patients.get(name, name)
            dataset.cases.append(
                DatasetCase(name, patient, image_paths[0], label_paths[0] if label_paths else None)
            )


def _deduplicate_volumes(paths: list[Path]) -> list[Path]:
    """Return only the first of `paths` if all are the same volume, such as CASE.nii and CASE.nii.gz."""
    if len(paths) < 2:
        return paths
    try:
        volumes = [read_volume(path) for path in paths]
    except SfadaError:
        return paths
    first = volumes[0]
    is_identical = all(
        volume.grid.matches(first.grid) and np.array_equal(volume.layers, first.layers, equal_nan=True)
        for volume in volumes[1:]
    )
    return paths[:1] if is_identical else paths


def _resolve_split(dataset: Dataset, split_names: list[str], images: _PathsByCase) -> list[str]:
    """Return the valid cases among `split_names`. Append those without an image to `dataset.problems`."""
    valid_names = {case.name for case in dataset.cases}
    names = list(dict.fromkeys(parse_case_name(name) for name in split_names))
    missing = [name for name in names if name not in images]
    dataset.problems += [(name, "dataset.json lists this case, but it has no image.") for name in missing]
    return [name for name in names if name in valid_names]
