"""A thread-safe LRU cache whose entries expire when they are not used."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field


@dataclass
class _Entry[Value]:
    value: Value | None = None
    expiry_time: float = 0
    creation_lock: threading.Lock = field(default_factory=threading.Lock)


class ExpiringCache[Key: Hashable, Value]:
    """Holds at most `max_entry_count` values, each until `idle_timeout_seconds` after its last use."""

    def __init__(self, max_entry_count: int, idle_timeout_seconds: float) -> None:
        self._max_entry_count, self._idle_timeout_seconds = max_entry_count, idle_timeout_seconds
        self._entries = OrderedDict[Key, _Entry[Value]]()
        self._lock = threading.Lock()

    def get_or_create(self, key: Key, create_value: Callable[[], Value]) -> Value:
        """Return the value of `key`. A call of `create_value` blocks only the callers with the same key."""
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            entry.expiry_time = time.monotonic() + self._idle_timeout_seconds
            self._entries.move_to_end(key)
            self._evict_entries()
        with entry.creation_lock:
            if entry.value is None:
                entry.value = create_value()
            return entry.value

    def pop_value(self, key: Key) -> Value | None:
        """Remove `key`, and return its value. Return None if it is absent or has expired."""
        with self._lock:
            self._evict_entries()
            entry = self._entries.pop(key, None)
        return entry.value if entry else None

    def list_keys(self) -> list[Key]:
        """Evict the expired entries, and return the remaining keys, least recently used first."""
        with self._lock:
            self._evict_entries()
            return list(self._entries)

    def _evict_entries(self) -> None:
        while self._entries and (
            len(self._entries) > self._max_entry_count
            or next(iter(self._entries.values())).expiry_time <= time.monotonic()
        ):
            self._entries.popitem(last=False)
