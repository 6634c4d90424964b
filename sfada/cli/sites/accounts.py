"""Commands that manage web interface accounts, at either site."""

from typing import Annotated, Literal

import typer

from sfada.cli.connection import AsJson, Commands, get_site_client
from sfada.console import output

AccountId = Annotated[str, typer.Argument(help="An account ID, from `accounts`.")]


def add_account(
    context: typer.Context, name: str, role: Literal["viewer", "annotator", "operator", "admin"] = "annotator"
) -> None:
    """Create an account for the web interface, and print its password. Use it for the first admin."""
    from shared.service.schemas.accounts import IssuedPassword, NewAccount

    client = get_site_client(context)
    account = client.send(IssuedPassword, "/accounts", NewAccount(name=name, role=role))
    output.print_status(f"{account.name} can sign in at {client.url}. The password below is shown only once.")
    print(account.password)


def list_accounts(context: typer.Context, as_json: AsJson = False) -> None:
    """List the accounts."""
    from shared.service.schemas.accounts import AccountInfo

    output.print_table(
        get_site_client(context).iter_items(AccountInfo, "/accounts"), "id name role disabled", as_json
    )


def reset_password(context: typer.Context, account: AccountId) -> None:
    """Print a new password for an account, and end all its sessions."""
    from shared.service.schemas.accounts import IssuedPassword

    print(get_site_client(context).send(IssuedPassword, f"/accounts/{account}/reset-password").password)


def disable_account(context: typer.Context, account: AccountId, undo: bool = False) -> None:
    """Disable an account, and revoke the tokens with its name, immediately."""
    get_site_client(context).request("PATCH", f"/accounts/{account}", json={"disabled": not undo})


COMMANDS: Commands = {
    "add-account": add_account,
    "accounts": list_accounts,
    "reset-password": reset_password,
    "disable-account": disable_account,
}
