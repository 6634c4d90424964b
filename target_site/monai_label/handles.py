"""Handles, which identify a queue item to the plugin and authorise one download of its image.

The plugin downloads an image without its token, with the handle in the query string. A handle is therefore
single-use and short-lived, so one that a proxy or Slicer has logged is no longer a credential.
"""

import re
from dataclasses import dataclass

from shared.core.errors import NotFoundError, UnauthenticatedError
from shared.core.identifiers import ID_PATTERN, generate_secret, hash_secret
from target_site.prompting.expiring_cache import ExpiringCache

HANDLE_LIFETIME_SECONDS = 120
MAX_HANDLE_COUNT = 1000


@dataclass(frozen=True)
class DownloadGrant:
    actor: str
    item_id: str


class HandleStore:
    """The unused handles of one API process, by hash."""

    def __init__(self, lifetime_seconds: float = HANDLE_LIFETIME_SECONDS) -> None:
        self._grants = ExpiringCache[str, DownloadGrant](MAX_HANDLE_COUNT, lifetime_seconds)

    def issue_handle(self, actor: str, item_id: str) -> str:
        handle = f"{item_id}.{generate_secret()}"
        self._grants.get_or_create(hash_secret(handle), lambda: DownloadGrant(actor, item_id))
        return handle

    def redeem_handle(self, handle: str) -> DownloadGrant:
        """Invalidate `handle` for downloads and return its grant, or raise `UnauthenticatedError`."""
        if grant := self._grants.pop_value(hash_secret(handle)):
            return grant
        raise UnauthenticatedError("The image handle is unknown, used or expired. Choose Next Sample again.")


def parse_item_id(handle: str) -> str:
    """Return the queue item ID in `handle`. Requests with a token use only this part, which never expires."""
    item_id = handle.partition(".")[0]
    if not re.fullmatch(ID_PATTERN, item_id):
        raise NotFoundError("The image is not from this site's worklist. Choose Next Sample.")
    return item_id
