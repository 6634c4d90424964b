"""Decide whether an automatic registration is good enough to place contours."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from shared.core.errors import InvalidInputError
from shared.imaging.model.grid import Floats
from shared.imaging.planning.similarity import BodySamples, ReducedImage

MIN_OVERLAP_FRACTION = 0.5
MAX_AIR_FRACTION = 0.05
MAX_ROTATION_DEGREES = 30.0
MIN_MUTUAL_INFORMATION = 0.15  # nats
MIN_PEAK_DROP = 0.1
PROBE_DISTANCE_MM = 5.0


class RegistrationError(InvalidInputError):
    """An automatic registration failed, or did not pass its quality check."""

    code = "registration_failed"

    @classmethod
    def from_cause(cls, cause: str) -> RegistrationError:
        """Create the error for `cause`, with the remedy."""
        return cls(
            f"The automatic registration of the MR to the planning CT failed its quality check: {cause}. "
            "Check that both show the same anatomy, or register them in the planning system and send that "
            "Spatial Registration."
        )


class RegistrationQuality(NamedTuple):
    """The measurements that `check_quality` compares with its limits."""

    mutual_information: float
    overlap_fraction: float
    air_fraction: float
    rotation_degrees: float
    peak_drop: float  # the smallest relative loss of mutual information over the 12 probe displacements


def measure_quality(samples: BodySamples, ct: ReducedImage, mr_to_ct: Floats) -> RegistrationQuality:
    """Measure the similarity under `mr_to_ct`, and how much it falls in each degree of freedom."""
    similarity = samples.compare_with(ct, mr_to_ct)
    best_probe = max(
        samples.compare_with(ct, mr_to_ct @ probe).mutual_information
        for probe in _create_probes(samples.points)
    )
    return RegistrationQuality(
        *similarity,
        float(np.degrees(Rotation.from_matrix(mr_to_ct[:3, :3]).magnitude())),
        1 - best_probe / max(similarity.mutual_information, 1e-6),
    )


def check_quality(quality: RegistrationQuality) -> None:
    """Raise `RegistrationError` for the first measurement that is beyond its limit."""
    if quality.overlap_fraction < MIN_OVERLAP_FRACTION:
        cause = (
            f"{quality.overlap_fraction:.0%} of the MR's anatomy is inside the CT, and at least "
            f"{MIN_OVERLAP_FRACTION:.0%} is required"
        )
    elif quality.air_fraction > MAX_AIR_FRACTION:
        cause = (
            f"{quality.air_fraction:.0%} of the MR's tissue falls on air in the CT, and at most "
            f"{MAX_AIR_FRACTION:.0%} is allowed"
        )
    elif quality.mutual_information < MIN_MUTUAL_INFORMATION:
        cause = (
            f"the mutual information inside the body is {quality.mutual_information:.2f} nats, and at least "
            f"{MIN_MUTUAL_INFORMATION:g} is required"
        )
    elif quality.rotation_degrees > MAX_ROTATION_DEGREES:
        cause = (
            f"the rotation is {quality.rotation_degrees:.0f} degrees, and at most "
            f"{MAX_ROTATION_DEGREES:g} are allowed"
        )
    elif quality.peak_drop < MIN_PEAK_DROP:
        cause = (
            f"the optimum is not distinct: a displacement of {PROBE_DISTANCE_MM:g} mm lowers the mutual "
            f"information by {quality.peak_drop:.0%}, and at least {MIN_PEAK_DROP:.0%} is required"
        )
    else:
        return
    raise RegistrationError.from_cause(cause)


def _create_probes(points: Floats) -> list[Floats]:
    """Return 6 translations and 6 rotations that each move `points` by `PROBE_DISTANCE_MM` (RMS)."""
    centre, probes = points.mean(axis=0), []
    for axis in np.concatenate([np.eye(3), -np.eye(3)]):
        translation, rotation = np.eye(4), np.eye(4)
        translation[:3, 3] = PROBE_DISTANCE_MM * axis
        radius = np.sqrt((np.cross(points - centre, axis) ** 2).sum(axis=1).mean())
        rotation[:3, :3] = Rotation.from_rotvec(axis * PROBE_DISTANCE_MM / radius).as_matrix()
        rotation[:3, 3] = centre - rotation[:3, :3] @ centre
        probes += [translation, rotation]
    return probes
