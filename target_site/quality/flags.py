"""The quality flags of a new prediction, from its signals and from the task's other cases."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from shared.learning.evaluation.flags import (
    DEFAULT_THRESHOLDS,
    UNRELIABLE_CODES,
    compute_plausible_range,
    find_contour_flags,
    is_unusual_image,
)
from shared.service.storage.tables import Annotation, CaseRow
from target_site.schemas import QualityFlag
from target_site.tables import Prediction, PredictionFlag

MAX_REFERENCE_COUNT = 200  # the newest rows that one prediction is compared with
MAX_SPACING_RATIO = 1.5  # along any axis, between two cases of one protocol


def find_flags(
    session: Session,
    case: CaseRow,
    volumes_ml: Mapping[str, float],
    stabilities: Sequence[float],
    feature_distance: float,
) -> list[PredictionFlag]:
    """Return the unsaved flags of a prediction for `case`. `stabilities` is ordered as `volumes_ml`."""
    flags = list(_find_acquisition_flags(session, case))
    if is_unusual_image(feature_distance):
        message = (
            f"The image is unlike the model's training data: its feature distance is {feature_distance:.3f}, "
            f"above {DEFAULT_THRESHOLDS.max_feature_distance:g}."
        )
        flags.append(QualityFlag(code="unusual-image", message=message))
    references = _get_reference_volumes(session, case) if case.grid.has_spacing else []
    for (label, volume_ml), stability in zip(volumes_ml.items(), stabilities, strict=True):
        plausible_range = compute_plausible_range([volumes.get(label, 0) for volumes in references])
        flags += _describe_contour_flags(label, volume_ml, stability, plausible_range)
    return [PredictionFlag(position=position, **dict(flag)) for position, flag in enumerate(flags)]


def _describe_contour_flags(
    label: str, volume_ml: float, stability: float, plausible_range: tuple[float, float] | None
) -> list[QualityFlag]:
    low_ml, high_ml = plausible_range or (0, 0)
    messages = {
        "empty": f"The model found no {label}.",
        "unstable": f"The model is unsure of {label}: its stability is {stability:.3f}, "
        f"below {DEFAULT_THRESHOLDS.min_stability:g}.",
        "implausible-volume": f"{label} measures {volume_ml:.1f} ml, outside the {low_ml:.1f} to "
        f"{high_ml:.1f} ml that this site's other predictions make plausible.",
    }
    return [
        QualityFlag(code=code, label=label, message=messages[code])
        for code in find_contour_flags(volume_ml, stability, plausible_range)
    ]


def _get_reference_volumes(session: Session, case: CaseRow) -> list[dict[str, float]]:
    """Return the volumes of the newest reliable prediction of each of the task's other cases."""
    rows = session.execute(
        select(Prediction.case_id, Prediction.volumes_ml)
        .join(CaseRow)
        .where(CaseRow.task_id == case.task_id, CaseRow.id != case.id, Prediction.is_quality_checked)
        .where(~Prediction.flags.any(PredictionFlag.code.in_(UNRELIABLE_CODES)))
        .order_by(Prediction.created.desc())
        .limit(MAX_REFERENCE_COUNT)
    ).all()
    return list({row.case_id: row.volumes_ml for row in reversed(rows)}.values())


def _find_acquisition_flags(session: Session, case: CaseRow) -> Iterator[QualityFlag]:
    if case.scanner and (references := _find_reference_cases(session, case, CaseRow.scanner)):
        condition, description = references
        if not _has_case(session, condition & (CaseRow.scanner == case.scanner)):
            yield QualityFlag(code="new-scanner", message=f"No {description} comes from {case.scanner}.")
    if case.protocol and (references := _find_reference_cases(session, case, CaseRow.protocol)):
        condition, description = references
        query = select(CaseRow.grid).where(condition, CaseRow.protocol == case.protocol)
        spacing = np.array(case.grid.stack_spacing)
        if not any(
            np.abs(np.log(grid.stack_spacing / spacing)).max() <= np.log(MAX_SPACING_RATIO)
            for grid in session.scalars(
                query.order_by(CaseRow.created.desc()).limit(MAX_REFERENCE_COUNT)
            ).all()
        ):
            voxel_size = " x ".join(f"{value:.2g}" for value in spacing[::-1])
            message = f"No {description} has the protocol {case.protocol} with voxels near {voxel_size} mm."
            yield QualityFlag(code="new-protocol", message=message)


def _find_reference_cases(
    session: Session, case: CaseRow, column: InstrumentedAttribute[str | None]
) -> tuple[ColumnElement[bool], str] | None:
    """Return the condition and description of the cases whose `column` counts as seen, or None.

    These are the task's contoured cases or, until there is one, those imported before `case`.
    """
    is_known = (CaseRow.task_id == case.task_id) & column.is_not(None)
    for condition, description in (
        (is_known & CaseRow.annotations.any(Annotation.in_use), "case with a clinician's contour"),
        (is_known & (CaseRow.created < case.created), "earlier case"),
    ):
        if _has_case(session, condition):
            return condition, description
    return None


def _has_case(session: Session, condition: ColumnElement[bool]) -> bool:
    return session.scalar(select(CaseRow.id).where(condition).limit(1)) is not None
