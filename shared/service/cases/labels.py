"""A task's labels and their aliases."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from pydantic import ValidationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError, format_validation_errors
from shared.imaging.model.labels import Label, is_same_name
from shared.learning.config.plan import MAX_CLASSES
from shared.release.manifest import LabelEntry
from shared.service import audit
from shared.service.cases.tasks import resolve_task_id
from shared.service.site import Site
from shared.service.storage.tables import Annotation, CaseRow, SiteLabel


def get_site_labels(session: Session, task_id: str) -> list[Label]:
    """Return the task's labels in their stored order."""
    rows = session.scalars(select(SiteLabel).filter_by(task_id=task_id).order_by(SiteLabel.position))
    return [Label(row.name, row.value, tuple(row.aliases)) for row in rows]


def find_label_index(name: str, labels: Sequence[Label]) -> int | None:
    """Return the index of the label whose name or alias matches `name`, or None."""
    for index, label in enumerate(labels):
        if any(is_same_name(name, label_name) for label_name in (label.name, *label.aliases)):
            return index
    return None


def add_site_aliases(session: Session, task_id: str, entries: Sequence[LabelEntry]) -> list[Label]:
    """Return a release's label `entries` as labels that also have this site's names as aliases."""
    site_labels = get_site_labels(session, task_id)
    labels = []
    for entry in entries:
        index = find_label_index(entry.name, site_labels)
        site_names = () if index is None else (site_labels[index].name, *site_labels[index].aliases)
        aliases = [alias for alias in dict.fromkeys((*entry.aliases, *site_names)) if alias != entry.name]
        labels.append(Label(entry.name, entry.value, tuple(aliases)))
    return labels


def map_to_site_labels(
    site: Site, session: Session, task_id: str, declared_labels: Sequence[Label]
) -> list[Label]:
    """Return the site's label for each of a data set's `declared_labels`, with the data set's value.

    A source also accepts a new label whose value is unused. Any other label raises `ConflictError`.
    """
    site_labels = get_site_labels(session, task_id)
    labels = []
    for label in declared_labels:
        index = find_label_index(label.name, site_labels)
        if index is not None:
            aliases = tuple(dict.fromkeys((*site_labels[index].aliases, *label.aliases)))
            labels.append(replace(site_labels[index], value=label.value, aliases=aliases))
        elif site.imports_define_labels and all(label.value != other.value for other in site_labels):
            labels.append(label)
        else:
            raise ConflictError(
                f"The label '{label.name}' (value {label.value}) matches no site label: "
                f"{_format_labels(site_labels)}. If it is one of them, add its name as an alias."
            )
    return labels


def extend_labels(site_labels: Sequence[Label], names: Iterable[str]) -> list[Label]:
    """Return `site_labels` plus a new label for each of `names` that matches none of them."""
    labels = list(site_labels)
    for name in names:
        if find_label_index(name, labels) is None:
            labels.append(Label(name, max((label.value for label in labels), default=0) + 1))
    return labels


def add_missing_labels(session: Session, task_id: str, labels: Sequence[Label]) -> None:
    """Append those of `labels` that match no site label to the site's labels."""
    site_labels = get_site_labels(session, task_id)
    if new_labels := [label for label in labels if find_label_index(label.name, site_labels) is None]:
        store_labels(session, task_id, [*site_labels, *new_labels])


def store_labels(session: Session, task_id: str, labels: Sequence[Label]) -> None:
    """Validate `labels` and replace the task's labels with them."""
    if len(labels) >= MAX_CLASSES:
        raise InvalidInputError(f"A site can have at most {MAX_CLASSES - 1} labels, not {len(labels)}.")
    for label in labels:
        try:
            LabelEntry.model_validate(label)
        except ValidationError as error:
            raise InvalidInputError(
                f"A label is not valid: {format_validation_errors(error.errors())}"
            ) from None
    for first, second in combinations(labels, 2):
        has_shared_name = any(
            find_label_index(name, [second]) is not None for name in (first.name, *first.aliases)
        )
        if has_shared_name or first.value == second.value:
            raise InvalidInputError(
                f"The labels {_format_labels([first, second])} share a name, an alias or a value."
            )
    session.execute(delete(SiteLabel).filter_by(task_id=task_id))
    session.add_all(
        SiteLabel(
            task_id=task_id, position=index, name=label.name, value=label.value, aliases=list(label.aliases)
        )
        for index, label in enumerate(labels)
    )


def list_labels(site: Site, task: str | None = None) -> list[LabelEntry]:
    """Return the labels of `task`, or by default of the site's only task."""
    with site.db.read() as session:
        task_id = resolve_task_id(session, task)
        return [LabelEntry.model_validate(label) for label in get_site_labels(session, task_id)]


def set_labels(
    site: Site, actor: str, entries: Sequence[LabelEntry], task: str | None = None
) -> list[LabelEntry]:
    """Replace the task's labels. Raise `ConflictError` if the change would invalidate annotations."""
    labels = [Label(entry.name, entry.value, entry.aliases) for entry in entries]
    with site.db.write() as session:
        task_id = resolve_task_id(session, task)
        site_labels = get_site_labels(session, task_id)
        removed_labels = [label for label in site_labels if find_label_index(label.name, labels) is None]
        if annotated_labels := _filter_drawn_labels(session, task_id, removed_labels):
            raise ConflictError(
                f"Annotations are stored by label name, so keep {_format_labels(annotated_labels)} "
                "as a name or an alias."
            )
        retained_labels = [label for label in site_labels if label not in removed_labels]
        _require_stored_names(session, task_id, retained_labels, labels)
        if len({find_label_index(label.name, labels) for label in retained_labels}) < len(retained_labels):
            raise ConflictError(
                f"Two of {_format_labels(site_labels)} cannot become one label: a slice reviewed for one "
                "of them would be treated as background for the other."
            )
        if not site.imports_define_labels and _get_name_value_pairs(labels) != _get_name_value_pairs(
            site_labels
        ):
            raise ConflictError(
                f"A target's labels are its release's, {_format_labels(site_labels)}; "
                "only aliases can change."
            )
        store_labels(session, task_id, labels)
        audit.record_entry(session, actor, "changed labels", task_id, _format_labels(labels))
    return list(entries)


def _require_stored_names(
    session: Session, task_id: str, site_labels: Sequence[Label], labels: Sequence[Label]
) -> None:
    """Raise `ConflictError` if `labels` drops a name under which an annotation is stored."""
    query = select(Annotation.labels).join(CaseRow).where(CaseRow.task_id == task_id)
    stored_names = {name for names in session.scalars(query) for name in names}
    for name in sorted(stored_names):
        if find_label_index(name, site_labels) is not None and find_label_index(name, labels) is None:
            raise ConflictError(f"Annotations are stored under the name '{name}', so keep it as an alias.")


def _filter_drawn_labels(session: Session, task_id: str, labels: Sequence[Label]) -> list[Label]:
    """Return those of `labels` that have a contour in any annotation version."""
    query = select(Annotation.drawn).join(CaseRow).where(CaseRow.task_id == task_id)
    names = {name for drawn in session.scalars(query) for name in drawn} if labels else ()
    return [label for label in labels if any(label.has_name(name) for name in names)]


def _get_name_value_pairs(labels: Sequence[Label]) -> list[tuple[str, int]]:
    return [(label.name, label.value) for label in labels]


def _format_labels(labels: Sequence[Label]) -> str:
    return ", ".join(f"'{name}' ({value})" for name, value in _get_name_value_pairs(labels)) or "none yet"
