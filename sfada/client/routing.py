"""Client methods for a target site's DICOM routing."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from sfada.client.connection import Connection
from target_site.spool.schemas import (
    DeliveryInfo,
    DeliveryState,
    Destination,
    DestinationInfo,
    ReceivedSeriesInfo,
    Rule,
    RuleInfo,
    Slug,
)


def _format_path(collection: str, name: str) -> str:
    return f"/{collection}/{TypeAdapter[str](Slug).validate_python(name)}"


class RoutingClient(Connection):
    def list_destinations(self) -> Iterator[DestinationInfo]:
        """Yield the destinations, without their secrets."""
        return self.iter_items(DestinationInfo, "/destinations")

    def set_destination(self, name: str, destination: Destination) -> DestinationInfo:
        """Create or replace the destination `name`."""
        return self.send(DestinationInfo, _format_path("destinations", name), destination, "PUT")

    def delete_destination(self, name: str) -> None:
        """Delete a destination that no rule and no pending delivery uses."""
        self.request("DELETE", _format_path("destinations", name))

    def list_rules(self) -> Iterator[RuleInfo]:
        """Yield the routing rules."""
        return self.iter_items(RuleInfo, "/rules")

    def set_rule(self, name: str, rule: Rule) -> RuleInfo:
        """Create or replace the routing rule `name`."""
        return self.send(RuleInfo, _format_path("rules", name), rule, "PUT")

    def delete_rule(self, name: str) -> None:
        """Delete a routing rule. The deliveries that it has already queued are still sent."""
        self.request("DELETE", _format_path("rules", name))

    def list_received_series(self, unfinished: bool = False) -> Iterator[ReceivedSeriesInfo]:
        """Yield the series in the spool with the outcome of each rule, most recent first."""
        return self.iter_items(ReceivedSeriesInfo, "/received-series", unfinished=unfinished)

    def process_series(self, series_id: str) -> ReceivedSeriesInfo:
        """Treat a received series as complete, and apply the current rules to it."""
        return self.send(ReceivedSeriesInfo, f"/received-series/{series_id}/process")

    def delete_series(self, series_id: str) -> None:
        """Delete a series from the spool. A case that was imported from it remains."""
        self.request("DELETE", f"/received-series/{series_id}")

    def list_deliveries(
        self, state: DeliveryState | None = None, case: str | None = None
    ) -> Iterator[DeliveryInfo]:
        """Yield the objects that were sent or are queued, newest first."""
        return self.iter_items(DeliveryInfo, "/deliveries", state=state, case=case)

    def retry_delivery(self, delivery_id: str) -> DeliveryInfo:
        """Send the delivery's object now, with the same UIDs."""
        return self.send(DeliveryInfo, f"/deliveries/{delivery_id}/retry")

    def cancel_delivery(self, delivery_id: str) -> DeliveryInfo:
        """Stop the attempts of a pending delivery."""
        return self.send(DeliveryInfo, f"/deliveries/{delivery_id}/cancel")
