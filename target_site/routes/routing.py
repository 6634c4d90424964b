"""Routes for routing rules, destinations, received series and deliveries."""

from typing import Annotated

from fastapi import Path, Query

from shared.core.base_models import Page
from shared.core.patterns import SLUG
from shared.service.api.authorisation import ADMIN, OPERATOR, VIEWER, ActorName, create_api_router
from shared.service.api.routes.parameters import PagingQuery, PathId
from target_site.routes.parameters import Target
from target_site.routing import activity, deliveries, destinations, rules
from target_site.spool.schemas import (
    DeliveryFilter,
    DeliveryInfo,
    Destination,
    DestinationInfo,
    ReceivedSeriesInfo,
    Rule,
    RuleInfo,
    SeriesFilter,
)

PathName = Annotated[str, Path(pattern=SLUG)]

router = create_api_router("routing")


@router.get("/destinations", openapi_extra=VIEWER)
def list_destinations(site: Target, paging: PagingQuery) -> Page[DestinationInfo]:
    """List the destinations, without their secrets."""
    return destinations.list_destinations(site, paging)


@router.put("/destinations/{name}", openapi_extra=ADMIN)
def set_destination(site: Target, actor: ActorName, name: PathName, request: Destination) -> DestinationInfo:
    """Create or replace a destination."""
    return destinations.set_destination(site, actor, name, request)


@router.delete("/destinations/{name}", status_code=204, openapi_extra=ADMIN)
def delete_destination(site: Target, actor: ActorName, name: PathName) -> None:
    """Delete a destination that no rule and no pending delivery uses."""
    destinations.delete_destination(site, actor, name)


@router.get("/rules", openapi_extra=VIEWER)
def list_rules(site: Target, paging: PagingQuery) -> Page[RuleInfo]:
    """List the routing rules."""
    return rules.list_rules(site, paging)


@router.put("/rules/{name}", openapi_extra=ADMIN)
def set_rule(site: Target, actor: ActorName, name: PathName, request: Rule) -> RuleInfo:
    """Create or replace a routing rule."""
    return rules.set_rule(site, actor, name, request)


@router.delete("/rules/{name}", status_code=204, openapi_extra=ADMIN)
def delete_rule(site: Target, actor: ActorName, name: PathName) -> None:
    """Delete a routing rule."""
    rules.delete_rule(site, actor, name)


@router.get("/received-series", openapi_extra=VIEWER)
def list_received_series(site: Target, filters: Annotated[SeriesFilter, Query()]) -> Page[ReceivedSeriesInfo]:
    """List the series in the spool, with the outcome of each rule, most recent first."""
    return activity.list_received_series(site, filters)


@router.post("/received-series/{series_id}/process", openapi_extra=OPERATOR)
def process_series(site: Target, actor: ActorName, series_id: PathId) -> ReceivedSeriesInfo:
    """Treat a series as complete, and apply the current rules to it."""
    return activity.process_series(site, actor, series_id)


@router.delete("/received-series/{series_id}", status_code=204, openapi_extra=ADMIN)
def delete_series(site: Target, actor: ActorName, series_id: PathId) -> None:
    """Delete a series from the spool. A case that was imported from it remains."""
    activity.delete_series(site, actor, series_id)


@router.get("/deliveries", openapi_extra=VIEWER)
def list_deliveries(site: Target, filters: Annotated[DeliveryFilter, Query()]) -> Page[DeliveryInfo]:
    """List the objects that were sent or are queued, newest first."""
    return activity.list_deliveries(site, filters)


@router.post("/deliveries/{delivery_id}/retry", openapi_extra=OPERATOR)
def retry_delivery(site: Target, actor: ActorName, delivery_id: PathId) -> DeliveryInfo:
    """Send the delivery's object now, with the same UIDs."""
    return deliveries.retry_delivery(site, actor, delivery_id)


@router.post("/deliveries/{delivery_id}/cancel", openapi_extra=OPERATOR)
def cancel_delivery(site: Target, actor: ActorName, delivery_id: PathId) -> DeliveryInfo:
    """Stop the attempts of a pending delivery."""
    return deliveries.cancel_delivery(site, actor, delivery_id)
