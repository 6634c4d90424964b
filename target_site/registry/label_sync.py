"""Synchronisation of a task's labels with its active model and its latest release."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from shared.imaging.model.labels import Label
from shared.service.cases import labels
from target_site.sources.releases import get_release_labels
from target_site.tables import ModelRow, get_latest_release


def sync_site_labels(session: Session, task_id: str, active_model: ModelRow | None) -> None:
    """Store the active model's labels, followed by any others of the release that was pulled last."""
    site_labels = get_release_labels(session, active_model.release) if active_model else []
    if release := get_latest_release(session, task_id):
        site_labels = _merge_labels(site_labels, get_release_labels(session, release))
    if site_labels:
        labels.store_labels(session, task_id, site_labels)


def _merge_labels(active_labels: Sequence[Label], pulled_labels: Sequence[Label]) -> list[Label]:
    """Return `active_labels` extended by `pulled_labels`. A renamed label's new name becomes an alias."""
    merged = list(active_labels)
    max_value = max(label.value for label in (*active_labels, *pulled_labels))
    for label in pulled_labels:
        indices = {name: labels.find_label_index(name, merged) for name in (label.name, *label.aliases)}
        new_names = [name for name, index in indices.items() if index is None]
        if (index := next((index for index in indices.values() if index is not None), None)) is not None:
            merged[index] = replace(merged[index], aliases=(*merged[index].aliases, *new_names))
        elif any(label.value == other.value for other in merged):
            max_value += 1
            merged.append(replace(label, value=max_value))
        else:
            merged.append(label)
    return merged
