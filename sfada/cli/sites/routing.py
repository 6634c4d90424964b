"""Commands for DICOM routing: the listener, destinations, rules, received series and deliveries."""

from typing import Annotated, Literal

import typer

from sfada.cli.connection import AsJson, Commands, SkipConfirmation, get_target_client
from sfada.cli.sites.server import DataDirectory
from sfada.console import output
from sfada.console.job_progress import run_job
from sfada.server.supervisor import exit_with_parent

Destinations = Annotated[list[str], typer.Option("--to", help="A destination's name. Repeat it for several.")]
DicomFormat = Annotated[Literal["rtstruct", "seg"], typer.Option("--format")]
PlanningCt = Annotated[bool, typer.Option("--planning-ct", help="Put the contours on the planning CT.")]
SplitNodes = Annotated[bool, typer.Option("--split-nodes", help="Write each lymph node as its own ROI.")]


def run_listener(data_directory: DataDirectory) -> None:
    """Run only the DICOM listener."""
    exit_with_parent()
    from sfada.server import launcher

    launcher.run_listener(launcher.load_settings("target", data_directory))


def list_destinations(context: typer.Context, as_json: AsJson = False) -> None:
    """List the systems that can receive contours."""
    destinations = get_target_client(context).list_destinations()
    output.print_table(destinations, "name protocol ae_title host port tls url", as_json)


def set_destination(
    context: typer.Context,
    name: str,
    ae_title: Annotated[str | None, typer.Option(help="C-STORE: the called AE title.")] = None,
    host: Annotated[str | None, typer.Option(help="C-STORE: the host name or address.")] = None,
    port: Annotated[int | None, typer.Option(help="C-STORE: the port.")] = None,
    tls: Annotated[bool, typer.Option("--tls", help="C-STORE: use TLS.")] = False,
    url: Annotated[str | None, typer.Option("--dicomweb", help="DICOMweb: the base URL.")] = None,
    username: Annotated[str | None, typer.Option(help="DICOMweb: the user name.")] = None,
    password: Annotated[str | None, typer.Option(envvar="SFADA_DESTINATION_PASSWORD")] = None,
    token: Annotated[str | None, typer.Option("--bearer-token", envvar="SFADA_DESTINATION_TOKEN")] = None,
    pacs: Annotated[bool, typer.Option("--pacs", help="Use the PACS of SFADA_PACS_URL.")] = False,
) -> None:
    """Create or replace a destination."""
    from target_site.spool.schemas import Destination

    destination = Destination(
        protocol="pacs" if pacs else "dicomweb" if url else "c-store",
        ae_title=ae_title,
        host=host,
        port=port,
        tls=tls,
        url=url,
        username=username,
        password=password if url else None,
        token=token if url else None,
    )
    get_target_client(context).set_destination(name, destination)
    output.print_status(f"Saved the destination {name}. Test it with `check-destination {name}`.")


def check_destination(context: typer.Context, name: str) -> None:
    """Connect to a destination from the worker, by C-ECHO or a DICOMweb search."""
    from target_site.schemas import CheckDestination

    run_job(get_target_client(context), CheckDestination(destination=name))
    output.print_status(f"{name} is reachable.")


def delete_destination(context: typer.Context, name: str) -> None:
    """Delete a destination that no rule and no pending delivery uses."""
    get_target_client(context).delete_destination(name)
    output.print_status(f"Deleted the destination {name}.")


def list_rules(context: typer.Context, as_json: AsJson = False) -> None:
    """List the routing rules."""
    columns = "name task sender modality descriptions format planning_ct destinations enabled"
    output.print_table(get_target_client(context).list_rules(), columns, as_json)


def set_rule(
    context: typer.Context,
    name: str,
    destinations: Destinations,
    descriptions: Annotated[
        list[str] | None,
        typer.Option("--description", help="A SeriesDescription pattern, once per sequence. Default: *."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="Default: the site's only task.")] = None,
    sender: Annotated[str | None, typer.Option(help="The calling AE title. Default: any.")] = None,
    modality: Literal["MR", "CT", "PT"] = "MR",
    volume: Annotated[str | None, typer.Option(help="A volume, such as W, of a series with several.")] = None,
    file_format: DicomFormat = "rtstruct",
    planning_ct: PlanningCt = False,
    ct_description: Annotated[str, typer.Option(help="The planning CT's SeriesDescription pattern.")] = "*",
    max_ct_days: Annotated[int, typer.Option(help="The most days between the CT and the image.")] = 30,
    require_registration: Annotated[
        bool, typer.Option("--require-registration", help="Wait for a REG object instead of registering.")
    ] = False,
    split_nodes: SplitNodes = False,
    add_to_pool: Annotated[
        bool, typer.Option("--add-to-pool", help="Let selection and adaptation use the cases unannotated.")
    ] = False,
    disabled: Annotated[bool, typer.Option("--disabled", help="Save the rule without applying it.")] = False,
) -> None:
    """Create or replace a rule that contours received series and sends the result."""
    from target_site.spool.schemas import Rule

    rule = Rule(
        destinations=destinations,
        descriptions=descriptions or ["*"],
        task=task,
        sender=sender,
        modality=modality,
        volume=volume,
        format=file_format,
        planning_ct=planning_ct,
        ct_description=ct_description,
        max_ct_days=max_ct_days,
        require_registration=require_registration,
        split_nodes=split_nodes,
        add_to_pool=add_to_pool,
        enabled=not disabled,
    )
    get_target_client(context).set_rule(name, rule)
    output.print_status(f"Saved the rule {name}.")


def delete_rule(context: typer.Context, name: str) -> None:
    """Delete a routing rule."""
    get_target_client(context).delete_rule(name)
    output.print_status(f"Deleted the rule {name}.")


def list_received_series(
    context: typer.Context,
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Omit series that need nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the received series, with the outcome of each rule."""
    series = list(get_target_client(context).list_received_series(unfinished))
    columns = "id last_received patient modality description instance_count state runs.rule runs.state"
    output.print_table(series, columns, as_json)
    for item in () if as_json else series:
        errors = (delivery.error for run in item.runs for delivery in run.deliveries)
        if details := " ".join(filter(None, [item.detail, *(run.detail for run in item.runs), *errors])):
            output.print_status(f"{item.id}: {details}")


def process_series(context: typer.Context, series_id: str) -> None:
    """Treat a received series as complete, and apply the current rules to it."""
    series = get_target_client(context).process_series(series_id)
    output.print_status(f"Queued {series.id}." if series.runs else f"{series.id}: {series.detail}")


def delete_series(context: typer.Context, series_id: str, is_confirmed: SkipConfirmation = False) -> None:
    """Delete a received series from the spool. A case that was imported from it is kept."""
    if not is_confirmed:
        typer.confirm(f"Permanently delete {series_id}?", abort=True)
    get_target_client(context).delete_series(series_id)
    output.print_status(f"Deleted {series_id}.")


def send_contour(
    context: typer.Context,
    contour_id: Annotated[str, typer.Argument(help="The ID of a prediction or an annotation.")],
    destinations: Destinations,
    file_format: DicomFormat = "rtstruct",
    planning_ct: PlanningCt = False,
    ct: Annotated[str | None, typer.Option(help="The ID of the planning CT's received series.")] = None,
    split_nodes: SplitNodes = False,
) -> None:
    """Queue a contour for delivery, and print the IDs of the deliveries."""
    from target_site.schemas import SendContour
    from target_site.spool.schemas import SendResult

    request = SendContour(
        contour=contour_id,
        destinations=destinations,
        format=file_format,
        planning_ct=planning_ct,
        ct=ct,
        split_nodes=split_nodes,
    )
    print(*SendResult(**run_job(get_target_client(context), request)).delivery_ids, sep="\n")
    output.print_status("Queued. `deliveries` shows when each object is sent.")


def list_deliveries(
    context: typer.Context,
    state: Annotated[Literal["pending", "sent", "cancelled"] | None, typer.Option()] = None,
    as_json: AsJson = False,
) -> None:
    """List the objects that were sent or are queued."""
    columns = "id case_name modality destination state attempt_count sent error"
    output.print_table(get_target_client(context).list_deliveries(state), columns, as_json)


def retry_delivery(context: typer.Context, delivery_id: str) -> None:
    """Send a delivery's object now, with the same UIDs."""
    output.print_status(f"Queued {get_target_client(context).retry_delivery(delivery_id).id}.")


def cancel_delivery(context: typer.Context, delivery_id: str) -> None:
    """Stop the attempts of a pending delivery."""
    output.print_status(f"Cancelled {get_target_client(context).cancel_delivery(delivery_id).id}.")


COMMANDS: Commands = {
    "listener": run_listener,
    "destinations": list_destinations,
    "set-destination": set_destination,
    "check-destination": check_destination,
    "delete-destination": delete_destination,
    "rules": list_rules,
    "set-rule": set_rule,
    "delete-rule": delete_rule,
    "received": list_received_series,
    "process-series": process_series,
    "delete-series": delete_series,
    "send": send_contour,
    "deliveries": list_deliveries,
    "retry-delivery": retry_delivery,
    "cancel-delivery": cancel_delivery,
}
