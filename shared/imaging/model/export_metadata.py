"""The origin and completeness of exported contours."""

from dataclasses import dataclass
from datetime import UTC, datetime

from shared.imaging.model.regions import Mask


@dataclass(frozen=True, eq=False)
class ExportMetadata:
    """Stored metadata of an export. Writers never read the clock, so their output is deterministic."""

    created: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    model_id: str | None = None
    reviewed: Mask | None = None  # (slices, labels); None means that every slice is reviewed
    transfer_note: str = ""  # ASCII; how the contours were transferred from another series
    quality_note: str = ""  # ASCII; the quality flags of a prediction

    @property
    def is_partial(self) -> bool:
        """Whether some slice is unreviewed for some label."""
        return self.reviewed is not None and not self.reviewed.all()


DEFAULT_METADATA = ExportMetadata()
