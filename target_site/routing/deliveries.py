"""The queue of outgoing DICOM objects, each of which is stored before it is first sent."""

import hashlib
import io
from collections.abc import Sequence

from pydicom import dcmread
from sqlalchemy import event, select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError
from shared.core.identifiers import generate_id
from shared.service import audit
from shared.service.integrity import store_file
from shared.service.jobs import notifications
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow, get_utc_now
from target_site.registry.predictions import require_pacs_eligible
from target_site.routing.destinations import require_destinations
from target_site.schemas import SendContour
from target_site.site import TargetSite
from target_site.spool.schemas import DeliveryInfo
from target_site.spool.storage import get_delivery_file
from target_site.spool.tables import Delivery, RoutingRun
from target_site.tables import ModelRow, Prediction


def require_sendable_model(model: ModelRow) -> None:
    """Raise `ConflictError` if the model's release is withdrawn, even if it is active by an override."""
    if model.release.withdrawn:
        raise ConflictError(
            f"The source has withdrawn {model.release_id}, the release of {model.id}, so its contours are "
            "not sent. Activate a model of another release."
        )


def require_sendable_contour(session: Session, contour_id: str) -> Annotation | Prediction:
    """Return the annotation or prediction `contour_id`. Raise `SfadaError` if it must not be sent."""
    if contour_id.startswith("annotation-"):
        annotation = get_row(session, Annotation, contour_id)
        if not annotation.in_use:
            raise ConflictError(f"{contour_id} is not in use, so it is not sent.")
        return annotation
    prediction = get_row(session, Prediction, contour_id)
    require_sendable_model(prediction.model)
    require_pacs_eligible(prediction, override=False)
    return prediction


def validate_send(site: TargetSite, request: SendContour) -> None:
    """Require existing destinations, and a sendable contour of a DICOM case."""
    if request.ct and request.format != "rtstruct":
        raise InvalidInputError("ct requires the format rtstruct.")
    with site.db.read() as session:
        require_destinations(session, request.destinations)
        case = get_row(session, CaseRow, require_sendable_contour(session, request.contour).case_id)
        if case.series_uid is None:
            raise ConflictError(f"{case.id} was not imported from DICOM, so its contours cannot be sent.")


def queue_deliveries(
    site: TargetSite,
    session: Session,
    actor: str,
    contour_id: str,
    objects: Sequence[bytes],
    destinations: list[str],
    run: RoutingRun | None = None,
) -> list[str]:
    """Store `objects`, queue them in order for each destination, and return the IDs of the deliveries.

    An object that a destination has already received is sent again only on request, that is, without `run`.
    """
    case_id = require_sendable_contour(session, contour_id).case_id
    require_destinations(session, destinations)
    delivery_ids = []
    for content in objects:
        header = dcmread(io.BytesIO(content), specific_tags=["SOPInstanceUID", "Modality"])
        sha256 = hashlib.sha256(content).hexdigest()
        store_file(site, session, get_delivery_file(site, case_id, sha256).path, content)
        for destination in dict.fromkeys(destinations):
            key = {"instance_uid": str(header.SOPInstanceUID), "destination": destination}
            delivery = session.scalar(select(Delivery).filter_by(**key))
            if delivery is None:
                delivery = Delivery(
                    id=generate_id("delivery"),
                    case_id=case_id,
                    modality=header.Modality,
                    sha256=sha256,
                    **key,
                )
                session.add(delivery)
            delivery.contour_id, delivery.author = contour_id, actor
            if run is not None:
                delivery.run_id, delivery.rule = run.id, run.rule
            if run is None or delivery.state != "sent":
                _make_pending(site, session, delivery)
            delivery_ids.append(delivery.id)
    return delivery_ids


def _make_pending(site: TargetSite, session: Session, delivery: Delivery) -> None:
    delivery.state, delivery.next_attempt = "pending", get_utc_now()
    notification_path = site.data / notifications.JOB_QUEUED_FILE
    event.listen(session, "after_commit", lambda _: notifications.notify(notification_path))


def mark_cancelled(delivery: Delivery, cause: str) -> None:
    """Stop the attempts of `delivery`, with `cause` as its error."""
    delivery.state, delivery.next_attempt, delivery.error = "cancelled", None, cause


def retry_delivery(site: TargetSite, actor: str, delivery_id: str) -> DeliveryInfo:
    """Send a delivery's object now, whatever its state."""
    with site.db.write() as session:
        delivery = get_row(session, Delivery, delivery_id)
        require_sendable_contour(session, delivery.contour_id)
        require_destinations(session, [delivery.destination])
        _make_pending(site, session, delivery)
        audit.record_entry(session, actor, "retried delivery", delivery.case_id, delivery.id)
        return DeliveryInfo.model_validate(delivery)


def cancel_delivery(site: TargetSite, actor: str, delivery_id: str) -> DeliveryInfo:
    """Stop the attempts of a pending delivery. An attempt in progress may still succeed."""
    with site.db.write() as session:
        delivery = get_row(session, Delivery, delivery_id)
        if delivery.state == "sent":
            raise ConflictError(
                f"{delivery.id} is already sent. Delete the object at {delivery.destination}."
            )
        if delivery.state == "pending":
            mark_cancelled(delivery, f"Cancelled by {actor}.")
            audit.record_entry(session, actor, "cancelled delivery", delivery.case_id, delivery.id)
        return DeliveryInfo.model_validate(delivery)
