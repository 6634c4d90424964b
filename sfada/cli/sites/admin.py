"""Commands for jobs, tokens and the audit log, at either site."""

import json
from itertools import islice
from typing import Annotated, Literal

import typer

from sfada.cli.connection import AsJson, Commands, get_site_client
from sfada.console import job_progress, output
from shared.core.errors import InvalidInputError

RowLimit = Annotated[int, typer.Option("--last", min=1, help="The number of most recent rows to show.")]


def list_jobs(context: typer.Context, row_limit: RowLimit = 20, as_json: AsJson = False) -> None:
    """List the jobs."""
    output.print_table(
        islice(get_site_client(context).list_jobs(), row_limit),
        "id kind created state stage progress error",
        as_json,
    )


def follow_job(context: typer.Context, job_id: str) -> None:
    """Wait for a job to finish, and print its result."""
    print(json.dumps(job_progress.follow_job(get_site_client(context), job_id), indent=2))


def cancel_job(context: typer.Context, job_id: str) -> None:
    """Cancel a job."""
    get_site_client(context).cancel_job(job_id)


def issue_token(
    context: typer.Context,
    name: str,
    role: Literal["viewer", "annotator", "operator", "admin"] = "annotator",
    days: int = 365,
) -> None:
    """Print a new token for a person or a program."""
    from shared.service.schemas.cases import NewToken

    print(get_site_client(context).issue_token(NewToken(name=name, role=role, days=days)).secret)


def list_tokens(context: typer.Context, as_json: AsJson = False) -> None:
    """List the tokens."""
    output.print_table(get_site_client(context).list_tokens(), "id name role expires revoked", as_json)


def revoke_token(context: typer.Context, token_id: str) -> None:
    """Revoke a token immediately."""
    get_site_client(context).revoke_token(token_id)


def rotate_token(context: typer.Context, token_id: str) -> None:
    """Revoke a token and print its replacement."""
    print(get_site_client(context).rotate_token(token_id).secret)


def show_audit_log(
    context: typer.Context,
    subject: Annotated[str | None, typer.Option(help="The ID of a case, release, model or job.")] = None,
    case: Annotated[str | None, typer.Option(help="A case's name or ID, instead of --subject.")] = None,
    actor: Annotated[str | None, typer.Option(help="A substring of the actor's name.")] = None,
    since: Annotated[str | None, typer.Option(help="The first day in UTC, as 2027-01-31.")] = None,
    until: Annotated[str | None, typer.Option(help="The last day in UTC.")] = None,
    row_limit: RowLimit = 100,
    as_json: AsJson = False,
) -> None:
    """List audit log entries, newest first."""
    if case and subject:
        raise InvalidInputError("Give --case or --subject, not both.")
    client = get_site_client(context)
    entries = client.list_audit_entries(
        client.resolve_case_ids([case])[0] if case else subject, actor=actor, since=since, until=until
    )
    output.print_table(islice(entries, row_limit), "time actor action subject detail", as_json)


COMMANDS: Commands = {
    "jobs": list_jobs,
    "follow": follow_job,
    "cancel": cancel_job,
    "issue-token": issue_token,
    "tokens": list_tokens,
    "revoke-token": revoke_token,
    "rotate-token": rotate_token,
    "audit": show_audit_log,
}
