"""The state of one training stage, and its checkpoint file."""

import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from shared.core.filesystem import atomic_output_path
from shared.learning.config.plan import Weights
from shared.learning.networks.base import extract_weights

log = logging.getLogger(__name__)


@dataclass
class TrainingState:
    """Network, optimiser and validation state. No random state is stored, because each step is reseeded."""

    network: nn.Module
    optimisers: list[torch.optim.Optimizer]  # each parameter belongs to one
    step: int = 0
    best_score: float = -math.inf
    best_weights: Weights = field(default_factory=dict)

    def update_best(self, score: float) -> None:
        if score >= self.best_score:
            self.best_score, self.best_weights = score, extract_weights(self.network)

    def save_checkpoint(self, path: Path) -> None:
        """Write the state to `path` atomically, with a checksum."""
        tensors = {"position": torch.tensor([self.step, self.best_score], dtype=torch.float64)}
        tensors |= {f"network/{name}": value for name, value in self.network.state_dict().items()}
        tensors |= {f"best/{name}": torch.from_numpy(value) for name, value in self.best_weights.items()}
        for name, _, moments in self._iter_moments():
            tensors |= {f"optimiser/{name}/{moment}": value for moment, value in moments.items()}
        tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
        tensors["checksum"] = torch.tensor([_compute_checksum(tensors)])
        with atomic_output_path(path) as temporary_path:
            # Unlike `save_file`, Python's write reports a full disk with an errno.
            temporary_path.write_bytes(save(tensors))

    def restore_checkpoint(self, path: Path) -> None:
        """Load the state from `path`. If the file is corrupt, leave the state unchanged."""
        tensors = _load_verified_tensors(path)
        if tensors is None:
            log.warning("Checkpoint %s is corrupt, so its training stage restarts", path.name)
            return

        def select_by_prefix(prefix: str) -> dict[str, Tensor]:
            return {name[len(prefix) :]: value for name, value in tensors.items() if name.startswith(prefix)}

        self.step, self.best_score = int(tensors["position"][0]), float(tensors["position"][1])
        self.network.load_state_dict(select_by_prefix("network/"))
        self.best_weights = {name: value.numpy().copy() for name, value in select_by_prefix("best/").items()}
        for name, parameter, moments in self._iter_moments():
            # Fused optimisers require each moment to have its parameter's memory layout.
            moments |= {
                moment: torch.empty_like(parameter).copy_(value)
                if value.ndim
                else value.to(parameter.device, copy=True)
                for moment, value in select_by_prefix(f"optimiser/{name}/").items()
            }

    def _iter_moments(self) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        for optimiser in self.optimisers:
            for parameter in optimiser.param_groups[0]["params"]:
                yield names[parameter], parameter, optimiser.state[parameter]


def _load_verified_tensors(path: Path) -> dict[str, Tensor] | None:
    """Return the tensors in `path`, or None if the file is unreadable or fails its checksum."""
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError):
        return None
    checksum = tensors.pop("checksum", None)
    return tensors if checksum is not None and checksum.tolist() == [_compute_checksum(tensors)] else None


def _compute_checksum(tensors: dict[str, Tensor]) -> int:
    """Return the CRC-32 of the names, dtypes, shapes and values of contiguous CPU `tensors`."""
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), checksum)
        checksum = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
