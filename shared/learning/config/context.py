"""The settings and progress reporting of one training, selection or prediction call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path

from shared.learning.config.options import DevicePreference, RecipeName
from shared.learning.config.plan import Architecture

HeartbeatCallback = Callable[[], None]  # called periodically during long work; may raise to cancel it


@dataclass(frozen=True)
class Progress:
    stage: str
    fraction: float  # of the whole call, approximately proportional to time
    loss: float | None = None


def ignore_progress(*_: object) -> None:
    """Do nothing. This is the default progress and heartbeat callback."""


@dataclass
class RunContext:
    cache_directory: Path  # each case's derived files are stored in the subdirectory `case.key`
    seed: int = 0
    recipe: RecipeName | None = None  # None selects the default recipe
    steps: int | None = None  # overrides the step count of each stage, or of the longest round
    network: Architecture | None = None  # for source training; None lets the plan choose
    encoder_directory: Path | None = None  # pretrained weights; None downloads them from the model hub
    device: DevicePreference = "auto"
    checkpoint_directory: Path | None = None  # an identical call resumes from the checkpoints here
    progress_callback: Callable[[Progress], None] = ignore_progress  # may raise to cancel the call
    _last_progress: Progress | None = field(default=None, init=False, repr=False, compare=False)

    def report_progress(self, progress: Progress) -> None:
        """Pass `progress` to `progress_callback`, and store it for `send_heartbeat`."""
        self._last_progress = replace(progress, loss=None)
        self.progress_callback(progress)

    def send_heartbeat(self) -> None:
        """Repeat the last report of this context or a sub-range, so that long work can be cancelled."""
        if self._last_progress:
            self.progress_callback(self._last_progress)

    def iter_with_progress[Item](self, stage: str, items: Sequence[Item]) -> Iterator[Item]:
        """Yield `items`, and report the completed fraction before each."""
        for index, item in enumerate(items):
            self.report_progress(Progress(stage, index / len(items)))
            yield item

    def with_progress_range(self, start: float, end: float) -> "RunContext":
        """Return a copy whose progress from 0 to 1 maps to this context's range from `start` to `end`."""

        def report_scaled(progress: Progress) -> None:
            fraction = min(start + (end - start) * progress.fraction, end)
            self.report_progress(replace(progress, fraction=fraction))

        return replace(self, progress_callback=report_scaled)

    def split_progress(self, *durations: float) -> list["RunContext"]:
        """Return one context per phase, with consecutive progress ranges proportional to `durations`."""
        offsets = list(accumulate(durations, initial=0.0))
        bounds = [offset / offsets[-1] for offset in offsets]
        return [self.with_progress_range(start, end) for start, end in pairwise(bounds)]

    def create_subtask(self) -> "RunContext":
        """Return a copy whose reports become heartbeats, leaving this context's progress unchanged."""
        return replace(self, progress_callback=lambda _: self.send_heartbeat())
