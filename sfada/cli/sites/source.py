"""`sfada source`: commands that run and manage a source site."""

from pathlib import Path
from typing import Annotated

import typer

from sfada.cli.connection import (
    AsJson,
    OutputDirectory,
    Recipe,
    Steps,
    add_commands,
    create_site_app,
    get_source_client,
)
from sfada.cli.sites import accounts, admin, cases, deletion, keys, maintenance, server
from sfada.console import output
from sfada.console.job_progress import run_job
from sfada.server.supervisor import exit_with_parent
from shared.core.errors import InvalidInputError
from shared.learning.config.plan import Architecture

Network = Annotated[
    Architecture | None, typer.Option(help="Default: resnet18 for colour images, else light.")
]


def initialise_source(
    data_directory: server.DataDirectory,
    import_root: server.ImportRoot = None,
    port: server.Port = None,
    publisher_url: Annotated[str | None, typer.Option(help="The publisher's URL for partners.")] = None,
    publisher_host: server.Host = None,
    publisher_port: server.Port = None,
    certificate: keys.PemFile = None,
    key: keys.PemFile = None,
) -> None:
    """Create a source site and its keys, and print its first admin token."""
    server.initialise_site(
        "source",
        data_directory,
        certificate=keys.validate_pem_pair(certificate, key),
        import_root=import_root,
        port=port,
        publisher_url=publisher_url,
        publisher_host=publisher_host,
        publisher_port=publisher_port,
    )


def run_publisher(data_directory: server.DataDirectory) -> None:
    """Run only the publisher."""
    exit_with_parent()
    from source_site.publisher.app import serve_publisher
    from source_site.publisher.settings import PublisherSettings

    serve_publisher(PublisherSettings.from_directory(data_directory))


def train_model(
    context: typer.Context,
    recipe: Recipe = None,
    steps: Steps = None,
    seed: int = 0,
    network: Network = None,
    name: Annotated[str | None, typer.Option(help="The release's name. Default: the previous one's.")] = None,
    description: Annotated[str | None, typer.Option(help="One line about the release, for partners.")] = None,
    publisher: Annotated[
        str | None, typer.Option(help="Your institution. Default: the previous release's.")
    ] = None,
) -> None:
    """Train on the contoured cases, and print the ID of the unpublished release."""
    from source_site.schemas import TrainingResult, TrainRequest

    client = get_source_client(context)
    result = TrainingResult(
        **run_job(
            client,
            TrainRequest(
                name=name,
                description=description,
                publisher=publisher,
                recipe=recipe,
                steps=steps,
                seed=seed,
                network=network,
            ),
        )
    )
    output.print_case_errors(result.left_out)
    for name, dice in client.get_release(result.release_id).manifest.validation_dice.items():
        output.print_status(f"Dice for {name} on the validation patients: {dice}")
    print(result.release_id)


def train_generator(
    context: typer.Context, release_id: str, recipe: Recipe = None, steps: Steps = None, seed: int = 0
) -> None:
    """Train a HEAL generator for a release, and print the ID of the new, unpublished release."""
    from source_site.schemas import TrainGeneratorRequest, TrainingResult

    client = get_source_client(context)
    result = TrainingResult(
        **run_job(client, TrainGeneratorRequest(release=release_id, recipe=recipe, steps=steps, seed=seed))
    )
    output.print_case_errors(result.left_out)
    if generator := client.get_release(result.release_id).manifest.generator:
        output.print_status(
            generator.objection or f"{generator.likeness.format_summary()} It can be published."
        )
    print(result.release_id)


def list_releases(context: typer.Context, as_json: AsJson = False) -> None:
    """List the releases."""
    columns = "id created state manifest.name manifest.training_patients manifest.validation_dice"
    output.print_table(get_source_client(context).list_releases(), columns, as_json)


def show_release(context: typer.Context, release_id: str) -> None:
    """Show the complete contents of a release."""
    output.print_json(get_source_client(context).get_release(release_id))


def assign_patient(
    context: typer.Context,
    case: Annotated[list[str], typer.Argument(help="Names or IDs.")],
    patient: Annotated[str, typer.Option(help="The patient's ID.")],
) -> None:
    """Assign the cases to one patient."""
    client = get_source_client(context)
    client.assign_patients(dict.fromkeys(client.resolve_case_ids(case), patient))


def publish_release(
    context: typer.Context,
    release_id: str,
    distinct_patients: Annotated[
        bool,
        typer.Option("--distinct-patients", help="Each case with no stated patient is a different person."),
    ] = False,
    override: Annotated[
        bool,
        typer.Option("--override", help="Even if it was trained on a deleted patient or failed validation."),
    ] = False,
) -> None:
    """Let invited partners pull a release."""
    get_source_client(context).publish_release(release_id, distinct_patients, override)
    output.print_status(f"Published {release_id}.")


def withdraw_release(context: typer.Context, release_id: str) -> None:
    """Stop serving a release, and notify the partners that pulled it."""
    get_source_client(context).withdraw_release(release_id)
    output.print_status(f"Withdrew {release_id}.")


def export_release(
    context: typer.Context, release_id: str, output_directory: OutputDirectory = Path()
) -> None:
    """Save a published release as one file, for a partner with no network connection."""
    print(get_source_client(context).export_release(release_id, output_directory))


def invite_partner(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The partner hospital.")],
    output_path: Annotated[Path, typer.Option("--out", dir_okay=False)] = Path("invitation.json"),
    days: int = 365,
) -> None:
    """Write the invitation that a partner's admin connects with."""
    from shared.core.filesystem import write_atomically
    from shared.release.invitation import get_loopback_warning
    from source_site.schemas import NewPartner

    if output_path.exists():
        raise InvalidInputError(f"{output_path} exists. Choose another name with --out.")
    partner = get_source_client(context).invite_partner(NewPartner(name=name, days=days))
    write_atomically(output_path, partner.invitation.model_dump_json(indent=2).encode())
    output.print_status(f"Wrote {output_path}. It contains a secret, so send it as you would a password.")
    if warning := get_loopback_warning(partner.invitation.url):
        output.print_status(warning)


def list_partners(context: typer.Context, as_json: AsJson = False) -> None:
    """List the partners."""
    output.print_table(get_source_client(context).list_partners(), "id name expires revoked", as_json)


def revoke_partner(context: typer.Context, partner: str) -> None:
    """Revoke a partner's invitation immediately."""
    get_source_client(context).revoke_partner(partner)


def list_downloads(context: typer.Context, as_json: AsJson = False) -> None:
    """List the partners' downloads."""
    output.print_table(get_source_client(context).list_downloads(), "time partner release_id file", as_json)


app = create_site_app("source", "http://127.0.0.1:8000", "Run and manage a source site, which trains models.")
add_commands(
    app,
    {
        "init": initialise_source,
        **server.COMMANDS,
        "publisher": run_publisher,
        "train": train_model,
        "train-generator": train_generator,
        "releases": list_releases,
        "show": show_release,
        "assign-patient": assign_patient,
        "publish": publish_release,
        "withdraw": withdraw_release,
        "export": export_release,
        "invite": invite_partner,
        "partners": list_partners,
        "revoke-partner": revoke_partner,
        "downloads": list_downloads,
        **cases.COMMANDS,
        **admin.COMMANDS,
        "delete-case": deletion.delete_case,
        "delete-patient": deletion.delete_patient,
        "delete-release": deletion.delete_release,
        **accounts.COMMANDS,
        **maintenance.COMMANDS,
        **keys.COMMANDS,
    },
)
