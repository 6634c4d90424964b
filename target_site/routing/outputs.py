"""Generation of the DICOM objects for a prediction or an annotation, and the send job."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from shared.imaging.planning.export import export_on_planning_ct
from shared.imaging.planning.link import PlanningLink
from shared.imaging.writers import write_contours
from shared.learning.config.context import Progress
from shared.service.cases.downloads import load_annotation_contour
from shared.service.cases.exported_contours import record_export
from shared.service.cases.records import load_case_scan
from shared.service.jobs.attempt import Attempt
from target_site.planning.links import record_planning_link
from target_site.registry.predictions import load_prediction_contour
from target_site.routing.deliveries import queue_deliveries
from target_site.routing.inputs import load_planning_inputs
from target_site.schemas import SendContour
from target_site.site import TargetSite
from target_site.spool.schemas import OutputOptions, SendResult
from target_site.spool.tables import RoutingRun


@dataclass(frozen=True)
class Output:
    """The encoded objects of one contour, in the order in which they are sent."""

    case_id: str
    contour_id: str
    objects: list[bytes]
    destinations: list[str]
    link: PlanningLink | None = None

    def queue_deliveries(
        self, site: TargetSite, session: Session, actor: str, run: RoutingRun | None = None
    ) -> list[str]:
        """Store the objects and the planning link, and return the IDs of the deliveries."""
        delivery_ids = queue_deliveries(
            site, session, actor, self.contour_id, self.objects, self.destinations, run
        )
        if self.link:
            record_planning_link(session, self.case_id, self.link)
        return delivery_ids


def generate_output(
    site: TargetSite, contour_id: str, options: OutputOptions, ct_id: str | None = None
) -> Output:
    """Encode the prediction or annotation `contour_id` on its image or on the planning CT."""
    load_contour = (
        load_annotation_contour if contour_id.startswith("annotation-") else load_prediction_contour
    )
    contour = load_contour(site, contour_id)
    case_id, labels, metadata = contour.case_id, contour.labels, contour.metadata
    is_automatic = contour.automatic
    scan = load_case_scan(site, case_id)
    classes = scan.grid.from_stack(contour.classes)
    if is_automatic:
        record_export(site, case_id, classes, scan.grid, labels)
    if not (options.planning_ct or ct_id):
        content = write_contours(
            classes, scan, labels, options.format, case_id, (), is_automatic, metadata, options.split_nodes
        )
        return Output(case_id, contour_id, [content], options.destinations)
    ct, registrations = load_planning_inputs(site, scan, options, ct_id)
    export = export_on_planning_ct(
        classes, scan, ct, labels, case_id, registrations, is_automatic, metadata, options.split_nodes
    )
    objects = [content for content in (export.spatial_registration, export.rtstruct) if content]
    return Output(case_id, contour_id, objects, options.destinations, export.link)


def run_send_job(site: TargetSite, attempt: Attempt) -> None:
    """Generate the objects of one contour, and queue their deliveries."""
    request = SendContour.model_validate(attempt.request)
    attempt.report_progress(Progress("Generating the DICOM objects", 0))
    output = generate_output(site, request.contour, request, request.ct)
    attempt.commit_result(
        lambda session: SendResult(delivery_ids=output.queue_deliveries(site, session, attempt.author))
    )
