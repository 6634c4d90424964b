import pytest

from shared.core.errors import UnauthenticatedError
from target_site.monai_label.handles import HandleStore
from target_site.prompting.expiring_cache import ExpiringCache


def test_least_recently_used_entry_is_evicted():
    cache = ExpiringCache(max_entry_count=2, idle_timeout_seconds=3600)
    values = [cache.get_or_create(key, object) for key in "abac"]
    assert values[0] is values[2]
    assert cache.list_keys() == ["a", "c"]


def test_failed_creation_is_retried():
    cache = ExpiringCache(max_entry_count=2, idle_timeout_seconds=3600)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_create("a", lambda: 1 / 0)
    assert cache.get_or_create("a", lambda: 1) == 1


def test_expired_handle_is_rejected():
    handles = HandleStore(lifetime_seconds=0)
    with pytest.raises(UnauthenticatedError, match="expired"):
        handles.redeem_handle(handles.issue_handle("Clinician", "item-0123456789ab"))
