"""Incremental changes to a site's labels and aliases."""

from collections.abc import Iterable

from shared.core.errors import NotFoundError
from shared.release.manifest import LabelEntry
from shared.service.cases import labels
from shared.service.site import Site

# The options for a source without labels. Label names are published, so none comes from a patient's file.
INITIAL_LABEL_NAMES = ("GTVp", "GTVn", "GTV")


def list_label_options(site: Site, task: str | None = None) -> list[str]:
    """Return the label names that a structure name can be mapped to."""
    names = [entry.name for entry in labels.list_labels(site, task)]
    return list(INITIAL_LABEL_NAMES) if not names and site.imports_define_labels else names


def add_label(site: Site, actor: str, name: str, task: str | None = None) -> None:
    """Append a label with the next free value."""
    entries = labels.list_labels(site, task)
    labels.set_labels(site, actor, [*entries, _create_entry(name, entries)], task)


def add_aliases(site: Site, actor: str, pairs: Iterable[tuple[str, str]], task: str | None = None) -> None:
    """Add each (label name, alias) pair. A source creates the labels that it lacks."""
    entries = {entry.name: entry for entry in labels.list_labels(site, task)}
    for name, alias in sorted(pairs, key=lambda pair: pair[0] != INITIAL_LABEL_NAMES[0]):
        entry = entries.get(name) or _create_entry(name, entries.values())
        aliases = tuple(dict.fromkeys([*entry.aliases, alias]))
        entries[name] = LabelEntry(name=name, value=entry.value, aliases=aliases)
    labels.set_labels(site, actor, list(entries.values()), task)


def remove_alias(site: Site, actor: str, alias: str, task: str | None = None) -> None:
    """Remove `alias` from the label that has it."""
    entries = labels.list_labels(site, task)
    entry = next((entry for entry in entries if alias in entry.aliases), None)
    if entry is None:
        raise NotFoundError("No label has that alias. Reload the page.")
    entry.aliases = tuple(other for other in entry.aliases if other != alias)
    labels.set_labels(site, actor, entries, task)


def _create_entry(name: str, existing: Iterable[LabelEntry]) -> LabelEntry:
    return LabelEntry(name=name, value=max((entry.value for entry in existing), default=0) + 1)
