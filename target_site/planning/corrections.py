"""Record an approved structure set as a correction of the prediction that it derives from."""

from typing import TYPE_CHECKING

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError
from shared.imaging.model.contours import Contours
from shared.service.cases.annotations import Submission
from shared.service.cases.labels import extend_labels, get_site_labels
from shared.service.cases.records import load_case_scan
from shared.service.integrity import get_verified_path
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow
from target_site.planning.comparison import compare_with_prediction
from target_site.planning.pairing import find_matching_case, require_same_registration, select_prediction
from target_site.sources.releases import get_release_labels
from target_site.stored_files import get_prediction_file
from target_site.tables import Agreement

if TYPE_CHECKING:
    from target_site.site import TargetSite


def record_correction(
    site: TargetSite, actor: str, contours: Contours, case_id: str | None = None, task: str | None = None
) -> Annotation | None:
    """Store `contours` as a correction, with its agreement. Return None if they match no predicted case.

    Raise `SfadaError` if they match one but are unapproved, superseded or unusable. A repeated structure set
    returns its existing annotation.
    """
    with site.db.read() as session:
        if (match := find_matching_case(session, contours, case_id, task)) is None:
            return None
        case, link = match.case, match.link
        prediction = select_prediction(session, case.id, contours.model_id)
        model_labels = get_release_labels(session, prediction.model.release)
        labels = extend_labels(model_labels, (label.name for label in get_site_labels(session, case.task_id)))
    if not contours.approved:
        raise InvalidInputError(
            f"The structure set for {case.id} is not APPROVED, so it was not recorded. Approve it in the "
            "planning system, and send it again."
        )
    if link:
        require_same_registration(contours, case, link)
    stack = masks.load_stack(get_verified_path(site, get_prediction_file(site, case.id, prediction.id)))
    segmentation, scores = compare_with_prediction(
        contours, load_case_scan(site, case.id), link, labels, case.grid.from_stack(stack)
    )
    submission = Submission(segmentation, actor, "correction")
    agreement = Agreement(
        case_id=case.id,
        prediction_id=prediction.id,
        model_id=prediction.model_id,
        predicted=prediction.created,
        review_time=contours.review_time,
        ct_series_uid=link.ct_series_uid if link else None,
        scores={label.name: scores[label.name] for label in model_labels if label.name in scores},
    )
    with site.db.write() as session:
        if existing := _find_existing_annotation(session, agreement, submission.digest):
            return existing
        annotation = submission.append_version(site, session, get_row(session, CaseRow, case.id))
        agreement.annotation_id = annotation.id
        session.merge(agreement)
        return annotation


def _find_existing_annotation(session: Session, agreement: Agreement, digest: str) -> Annotation | None:
    """Return the annotation of an identical structure set. Raise if a later approval supersedes this one."""
    query = select(Agreement, Annotation).join(Annotation, Annotation.id == Agreement.annotation_id)
    rows = session.execute(query.where(Agreement.case_id == agreement.case_id)).all()
    for earlier, annotation in rows:
        if annotation.digest == digest and agreement.review_time <= earlier.review_time:
            return annotation
    for earlier, annotation in rows:
        is_newer = bool(agreement.review_time) and earlier.review_time > agreement.review_time
        if is_newer and annotation.in_use and earlier.scores.keys() & agreement.scores.keys():
            raise ConflictError(
                f"Version {annotation.version} of {agreement.case_id} is from a structure set that was "
                "approved later, so this one was not recorded."
            )
    return None
