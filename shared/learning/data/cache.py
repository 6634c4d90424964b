"""Disk cache of preprocessed slices and training targets.

Files are memory-mapped only while they are read, so neither memory use nor the number of open files grows
with the number of cases.
"""

import hashlib
import os
import secrets
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from shared.core.array_files import save_array
from shared.core.filesystem import atomic_output_path
from shared.learning.config.cases import Case, Indices, Labels, Mask
from shared.learning.config.channels import match_channels
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Plan
from shared.learning.data.preprocess import TARGET_SCALE, prepare_image, prepare_mask, prepare_targets

_CHECKSUM_BYTES = 4
_READ_BYTES = 2**20


def compute_digest(*parts: object) -> str:
    """Return a 20-character hash of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cache_array(context: RunContext, case: Case, name: str, compute: Callable[[], NDArray[Any]]) -> Path:
    """Return the path of the cached array, and compute it first if the file is missing or corrupt."""
    path = context.cache_directory / case.key / f"{name}.npy"
    if _has_valid_checksum(path):
        os.utime(path)  # eviction orders files by modification time
    else:
        with atomic_output_path(path) as temporary_path:
            save_array(temporary_path, compute())
            with temporary_path.open("r+b") as file:
                file.write(_compute_checksum(file, temporary_path.stat().st_size))
    return path


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Return the CRC-32 of the next `byte_count` bytes. NumPy ignores it when appended to an array file."""
    checksum = 0
    for start in range(0, byte_count, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, byte_count - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)


def _has_valid_checksum(path: Path) -> bool:
    if not path.exists():
        return False
    array_bytes = path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        return array_bytes > 0 and _compute_checksum(file, array_bytes) == file.read()


def load_memmap(path: Path) -> NDArray[Any]:
    return np.asarray(np.load(path, mmap_mode="r"))


def cache_slices(case: Case, plan: Plan, context: RunContext) -> Path:
    """Return the path of the case's prepared (slices, channels, rows, columns), computed if needed."""
    names = case.channel_names, match_channels(case.channel_names, plan)
    name = f"slices-{compute_digest(plan.intensity, plan.pixel_mm or plan.crop, case.spacing, names)}"
    return cache_array(
        context, case, name, lambda: prepare_image(case.load_image(), case.spacing, plan, case.channel_names)
    )


@dataclass(frozen=True)
class TrainingCase:
    """The slices of one case that are available to a sampler."""

    case: Case
    image: Path
    targets: Path | None  # (len(slices), labels + 1, rows, columns); the last channel is the ignore mask
    slices: Indices
    label_mask: Mask  # (len(slices), labels)
    has_foreground: Mask  # (len(slices),)
    digest: str


def prepare_unlabelled_case(case: Case, plan: Plan, context: RunContext) -> TrainingCase:
    """Return all slices of `case` without targets, for unsupervised losses."""
    label_mask = np.zeros((case.shape[0], plan.classes - 1), dtype=bool)
    image = cache_slices(case, plan, context)
    return TrainingCase(case, image, None, np.arange(len(label_mask)), label_mask, label_mask[:, 0], case.key)


def _get_targets_prefix(checkpoint_directory: Path | None) -> str:
    return f"targets-{compute_digest(checkpoint_directory and checkpoint_directory.name)}"


def clear_targets(cache_directory: Path, checkpoint_directory: Path) -> None:
    """Delete the target files that killed attempts of a finished job left in `cache_directory`."""
    for path in cache_directory.glob(f"*/{_get_targets_prefix(checkpoint_directory)}-*"):
        path.unlink(missing_ok=True)


class TargetStore:
    """Context manager for one job's training target files, which are deleted on exit."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self._plan, self._context = plan, context
        self._files: list[Path] = []
        # The prefix is unique per attempt, because a stale worker may resume and delete its files.
        self._prefix = f"{_get_targets_prefix(context.checkpoint_directory)}-{secrets.token_hex(8)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)

    def add_annotated_case(self, case: Case) -> TrainingCase:
        """Store the targets of the case's reviewed slices."""
        assert case.reviewed is not None
        slices = np.flatnonzero(case.get_reviewed_slices())
        targets = prepare_targets(case.get_reviewed_labels()[slices], case.spacing, self._plan)
        ignored = prepare_mask(case.get_unknown_mask()[slices], case.spacing, self._plan)
        return self.add_targets(case, slices, targets, case.reviewed[slices], ignored)

    def add_targets(
        self, case: Case, slices: Indices, targets: Labels, label_mask: Mask, ignored: Mask
    ) -> TrainingCase:
        """Store `targets` (slices, labels, rows, columns). Pixels in `ignored` get no loss."""
        has_foreground = np.asarray(targets.max(axis=(1, 2, 3)) > TARGET_SCALE // 2)
        targets = np.concatenate([targets, ignored[:, None] * np.uint8(TARGET_SCALE)], axis=1)
        path = self._context.cache_directory / case.key / f"{self._prefix}-{len(self._files)}.npy"
        self._files.append(path)
        with atomic_output_path(path) as temporary_path:
            save_array(temporary_path, targets)
        content_digest = hashlib.sha256(
            targets.tobytes() + label_mask.tobytes() + slices.tobytes()
        ).hexdigest()
        image = cache_slices(case, self._plan, self._context)
        return TrainingCase(
            case, image, path, slices, label_mask, has_foreground, compute_digest(case.key, content_digest)
        )
