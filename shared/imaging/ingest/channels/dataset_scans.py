"""Read the image of a data directory's case: one file, one file per channel, or one 4D file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shared.core.channel_names import find_channel_indices, get_channel_name
from shared.core.errors import InvalidInputError
from shared.imaging.files.format_detection import read_volume
from shared.imaging.ingest.channels.resampling import combine_scans
from shared.imaging.ingest.datasets import Dataset, DatasetCase
from shared.imaging.ingest.readers import convert_to_scan, read_scan
from shared.imaging.model.scan import Scan


def read_case_scan(case: DatasetCase, root: Path | None = None, channel_names: Sequence[str] = ()) -> Scan:
    """Read the image of `case`. Symbolic links that resolve outside `root` are not followed.

    `channel_names` selects and orders the channels of a multi-channel case; it may lack all but one of them.
    """
    if not case.channel_names:
        return read_scan(case.image, root=root, label_path=case.label)
    indices = find_channel_indices(case.channel_names, channel_names or case.channel_names)
    if not indices:
        raise InvalidInputError(
            f"It has the channels {', '.join(case.channel_names)}, and none of {', '.join(channel_names)}."
        )
    if case.channel_files:
        return combine_scans(
            {
                name: partial(_read_channel_file, case.channel_files[index], root)
                for name, index in indices.items()
            }
        )
    volume = read_volume(case.image)
    if len(volume.layers) != len(case.channel_names):
        raise InvalidInputError(
            f"dataset.json names {len(case.channel_names)} channels, but the image file holds "
            f"{len(volume.layers)}. Give one 4D file, or CASE_0000, CASE_0001 and so on."
        )
    return combine_scans(
        {
            name: partial(convert_to_scan, replace(volume, layers=volume.layers[index : index + 1]))
            for name, index in indices.items()
        }
    )


def select_source_channels(source: Dataset, requested_names: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the channels to train on: `requested_names`, which `source` must have, or else all."""
    names = _get_dataset_channels(source)
    _require_channels(names, requested_names)
    return tuple(find_channel_indices(names, requested_names or names))


def select_target_channels(
    target: Dataset, source_names: Sequence[str], requested_names: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return the channels of `target` for a model of `source_names`, restricted to any `requested_names`.

    A single-channel model takes any one channel, because adapting to another sequence is a supported use.
    """
    names = _get_dataset_channels(target)
    _require_channels(names, requested_names)
    available_names = tuple(requested_names or names)
    if len(source_names) <= 1 and len(available_names) <= 1:
        return available_names
    if shared_names := tuple(find_channel_indices(available_names, source_names)):
        return shared_names
    raise InvalidInputError(
        f"Its channels are {', '.join(available_names) or 'unnamed'}, and the source's are "
        f"{', '.join(source_names) or 'unnamed'}. Name them in dataset.json, or choose one with "
        "--target-channels."
    )


def _get_dataset_channels(dataset: Dataset) -> tuple[str, ...]:
    return dataset.channel_names or ((get_channel_name(dataset.sequence),) if dataset.sequence else ())


def _require_channels(names: Sequence[str], requested_names: Sequence[str]) -> None:
    found_names = find_channel_indices(names, requested_names)
    if missing_names := [name for name in requested_names if name not in found_names]:
        raise InvalidInputError(
            f"It has no channel {', '.join(missing_names)}. Its channels: {', '.join(names) or 'none'}."
        )


def _read_channel_file(path: Path, root: Path | None) -> Scan:
    scan = read_scan(path, root=root)
    if scan.dicom:
        raise InvalidInputError(
            "A channel file of a data directory must be NIfTI, NRRD or MetaImage. Import DICOM series as an "
            "export, with the `channels` option."
        )
    return scan
