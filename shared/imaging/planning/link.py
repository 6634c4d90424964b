"""The geometric relation between an MR series and a planning CT."""

from dataclasses import dataclass
from typing import Literal

from shared.imaging.model.grid import Floats, Grid

LinkMethod = Literal["same_frame", "study", "automatic"]


@dataclass(frozen=True, eq=False)
class PlanningLink:
    """The geometry that transfers contours between an MR series and a CT series."""

    method: LinkMethod
    mr_to_ct: Floats  # rigid 4x4 affine between LPS millimetres
    ct_grid: Grid
    ct_series_uid: str
    ct_frame_of_reference: str
