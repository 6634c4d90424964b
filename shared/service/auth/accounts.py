"""User accounts for a site's web pages."""

import secrets
import unicodedata
from typing import cast

from pwdlib import PasswordHash
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.core.errors import ConflictError
from shared.core.identifiers import generate_id, hash_secret
from shared.service import audit
from shared.service.schemas.accounts import AccountChange, AccountInfo, IssuedPassword, NewAccount
from shared.service.schemas.cases import Role, includes_role
from shared.service.site import Site
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import Account, LoginAttempt, LoginSession, Token

PASSWORD_HASHER = PasswordHash.recommended()
PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


def fold_name(name: str) -> str:
    """Return `name` stripped, NFKC-normalised and case-folded, for comparison."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_account(session: Session, name: str) -> Account | None:
    """Return the account whose folded name matches `name`, or None."""
    return session.scalar(select(Account).filter_by(folded_name=fold_name(name)))


def is_disabled(session: Session, name: str) -> bool:
    """Return whether a disabled account has this name."""
    account = find_account(session, name)
    return account is not None and account.disabled


def create_account(site: Site, actor: str, request: NewAccount) -> IssuedPassword:
    """Create an account with a random password. Raise `ConflictError` if the name exists."""
    password = _generate_password()
    account = Account(
        id=generate_id("account"),
        name=request.name,
        folded_name=fold_name(request.name),
        role=request.role,
        password_hash=PASSWORD_HASHER.hash(password),
    )
    with site.db.write() as session:
        if find_account(session, request.name):
            raise ConflictError(
                "An account with that name already exists. Reset its password, or choose another name."
            )
        session.add(account)
        audit.record_entry(session, actor, "added account", account.id, f"{account.role} {account.name}")
    return IssuedPassword(password=password, **dict(AccountInfo.model_validate(account)))


def reset_password(site: Site, actor: str, account_id: str) -> IssuedPassword:
    """Replace an account's password with a random one, and return it."""
    password = _generate_password()
    return IssuedPassword(password=password, **dict(set_password(site, actor, account_id, password)))


def set_password(site: Site, actor: str, account_id: str, password: str) -> AccountInfo:
    """Set an account's password, and delete its login sessions and failed login attempts."""
    password_hash = PASSWORD_HASHER.hash(password)
    with site.db.write() as session:
        account = get_row(session, Account, account_id)
        account.password_hash = password_hash
        session.execute(delete(LoginSession).filter_by(account_id=account.id))
        session.execute(delete(LoginAttempt).filter_by(name_hash=hash_secret(account.folded_name)))
        audit.record_entry(session, actor, "set password", account.id, account.name)
        return AccountInfo.model_validate(account)


def update_account(site: Site, actor: str, account_id: str, request: AccountChange) -> AccountInfo:
    """Set an account's role or disabled flag, and revoke the tokens that exceed its new access."""
    with site.db.write() as session:
        account = get_row(session, Account, account_id)
        was_disabled = account.disabled
        if request.disabled or request.role not in (None, "admin"):
            _require_other_admin(session, account)
        account.role = request.role or account.role
        if request.disabled is not None:
            account.disabled = request.disabled
        if account.disabled:
            session.execute(delete(LoginSession).filter_by(account_id=account.id))
        _revoke_tokens(session, actor, account, revoke_all=was_disabled or account.disabled)
        status = "disabled" if account.disabled else account.role
        audit.record_entry(session, actor, "changed account", account.id, f"{status} {account.name}")
        return AccountInfo.model_validate(account)


def list_accounts(site: Site, paging: Paging) -> Page[AccountInfo]:
    with site.db.read() as session:
        query = select(Account).order_by(Account.folded_name)
        return fetch_page(session, query, paging, AccountInfo.model_validate)


def _require_other_admin(session: Session, account: Account) -> None:
    admin_ids = session.scalars(select(Account.id).filter_by(role="admin", disabled=False)).all()
    if admin_ids == [account.id]:
        raise ConflictError(f"{account.name} is the last admin account. Add or enable another admin first.")


def _revoke_tokens(session: Session, actor: str, account: Account, revoke_all: bool) -> None:
    """Revoke the tokens with the account's name: all of them, or those with a role that it lacks."""
    for token in session.scalars(select(Token).filter_by(revoked=False)).all():
        exceeds_role = not includes_role(cast(Role, account.role), cast(Role, token.role))
        if fold_name(token.name) == account.folded_name and (revoke_all or exceeds_role):
            token.revoked = True
            audit.record_entry(session, actor, "revoked token", token.id, token.name)


def _generate_password() -> str:
    """Return a password of 79 random bits, with no ambiguous characters."""
    return "-".join("".join(secrets.choice(PASSWORD_ALPHABET) for _ in range(4)) for _ in range(4))
