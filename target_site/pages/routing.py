"""Pages for received series, deliveries, rules and destinations."""

from typing import Annotated

from fastapi import Form, Query, Request, Response

from shared.core.base_models import Paging
from shared.core.patterns import SLUG
from shared.service.api.authorisation import ADMIN, OPERATOR, VIEWER, ActorName
from shared.service.api.routes.parameters import PathId
from shared.service.cases import annotations, records
from shared.service.cases.tasks import get_tasks
from shared.web.rendering import redirect_to, render_template
from shared.web.routing import FormFields, create_page_router
from target_site.registry import predictions
from target_site.routes.parameters import Target
from target_site.routes.routing import PathName
from target_site.routing import activity, deliveries, destinations, rules
from target_site.routing.inputs import list_complete_series
from target_site.schemas import PredictionFilter
from target_site.spool.schemas import DeliveryFilter, Destination, Rule, SeriesFilter

FormName = Annotated[str, Form(pattern=SLUG)]
_ALL = Paging(limit=1000)

router = create_page_router()


@router.get("/routing", openapi_extra=VIEWER)
def show_received_series(
    request: Request, site: Target, filters: Annotated[SeriesFilter, Query()]
) -> Response:
    return render_template(
        request,
        "routing.html",
        series_page=activity.list_received_series(site, filters),
        paging=filters,
        rejections=activity.list_recent_rejections(site),
        is_enabled=bool(site.settings.dicom_senders),
        address=f"{site.settings.dicom_ae_title}, port {site.settings.dicom_port}",
    )


@router.post("/received-series/{series_id}/process", openapi_extra=OPERATOR)
def process_series(request: Request, site: Target, actor: ActorName, series_id: PathId) -> Response:
    activity.process_series(site, actor, series_id)
    return redirect_to(request, "/routing")


@router.post("/received-series/{series_id}/delete", openapi_extra=ADMIN)
def delete_series(request: Request, site: Target, actor: ActorName, series_id: PathId) -> Response:
    activity.delete_series(site, actor, series_id)
    return redirect_to(request, "/routing")


@router.get("/deliveries", openapi_extra=VIEWER)
def show_deliveries(request: Request, site: Target, filters: Annotated[DeliveryFilter, Query()]) -> Response:
    delivery_page = activity.list_deliveries(site, filters)
    return render_template(request, "deliveries.html", delivery_page=delivery_page, paging=filters)


@router.post("/deliveries/{delivery_id}/retry", openapi_extra=OPERATOR)
def retry_delivery(request: Request, site: Target, actor: ActorName, delivery_id: PathId) -> Response:
    deliveries.retry_delivery(site, actor, delivery_id)
    return redirect_to(request, "/deliveries")


@router.post("/deliveries/{delivery_id}/cancel", openapi_extra=OPERATOR)
def cancel_delivery(request: Request, site: Target, actor: ActorName, delivery_id: PathId) -> Response:
    deliveries.cancel_delivery(site, actor, delivery_id)
    return redirect_to(request, "/deliveries")


@router.get("/cases/{case_id}/send", openapi_extra=OPERATOR)
def show_send_form(request: Request, site: Target, case_id: PathId) -> Response:
    case = records.get_case(site, case_id)
    with site.db.read() as session:
        ct_series = list_complete_series(session, case.patient, "CT")
    return render_template(
        request,
        "send.html",
        case=case,
        versions=[version for version in annotations.list_annotations(site, case_id) if version.in_use],
        predictions=predictions.list_predictions(site, PredictionFilter(case=case_id)).items,
        destinations=destinations.list_destinations(site, _ALL).items,
        ct_series=ct_series,
        deliveries=activity.list_deliveries(site, DeliveryFilter(case=case_id)).items,
    )


@router.get("/rules", openapi_extra=VIEWER)
def show_rules(request: Request, site: Target) -> Response:
    with site.db.read() as session:
        task_names = [task.name for task in get_tasks(session)]
    return render_template(
        request,
        "rules.html",
        rules=rules.list_rules(site, _ALL).items,
        destinations=destinations.list_destinations(site, _ALL).items,
        task_names=task_names,
    )


@router.post("/rules", openapi_extra=ADMIN)
def set_rule(
    request: Request, site: Target, actor: ActorName, name: FormName, fields: FormFields
) -> Response:
    del fields["name"]
    fields["descriptions"] = str(fields.get("descriptions", "*")).split(";")
    rules.set_rule(site, actor, name, Rule.model_validate(fields))
    return redirect_to(request, "/rules")


@router.post("/rules/{name}/delete", openapi_extra=ADMIN)
def delete_rule(request: Request, site: Target, actor: ActorName, name: PathName) -> Response:
    rules.delete_rule(site, actor, name)
    return redirect_to(request, "/rules")


@router.post("/destinations", openapi_extra=ADMIN)
def set_destination(
    request: Request, site: Target, actor: ActorName, name: FormName, fields: FormFields
) -> Response:
    del fields["name"]
    destinations.set_destination(site, actor, name, Destination.model_validate(fields))
    return redirect_to(request, "/rules")


@router.post("/destinations/{name}/delete", openapi_extra=ADMIN)
def delete_destination(request: Request, site: Target, actor: ActorName, name: PathName) -> Response:
    destinations.delete_destination(site, actor, name)
    return redirect_to(request, "/rules")
