"""Routing rules, and the received series that they select."""

from fnmatch import fnmatchcase

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.service import audit
from shared.service.cases.tasks import resolve_task_id
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import TaskRow
from target_site.routing.destinations import require_destinations
from target_site.site import TargetSite
from target_site.spool.schemas import Rule, RuleInfo
from target_site.spool.tables import RuleRow, SpooledSeries


def match_description(series: SpooledSeries, pattern: str) -> bool:
    """Return whether the whole description matches `pattern`, in which only * and ? are special."""
    return fnmatchcase(series.description.casefold(), pattern.casefold().replace("[", "[[]"))


def match_series(rule: Rule, series: SpooledSeries, pattern: str) -> bool:
    """Return whether `series` has the rule's sender and modality, and a description that fits `pattern`."""
    return (
        rule.sender in (None, series.sender)
        and rule.modality == series.modality
        and match_description(series, pattern)
    )


def _describe_rule(session: Session, row: RuleRow) -> RuleInfo:
    task_name = get_row(session, TaskRow, row.task_id).name
    return RuleInfo(name=row.name, **row.definition.model_dump() | {"task": task_name})


def list_rules(site: TargetSite, paging: Paging) -> Page[RuleInfo]:
    """Return one page of the rules, ordered by name."""
    with site.db.read() as session:
        query = select(RuleRow).order_by(RuleRow.name)
        return fetch_page(session, query, paging, lambda row: _describe_rule(session, row))


def set_rule(site: TargetSite, actor: str, name: str, rule: Rule) -> RuleInfo:
    """Create or replace the rule `name`. It applies to series that are completed or retried afterwards."""
    with site.db.write() as session:
        require_destinations(session, rule.destinations)
        task_id = resolve_task_id(session, rule.task)
        definition = rule.model_copy(update={"task": task_id})
        row = session.merge(RuleRow(name=name, definition=definition, task_id=task_id))
        audit.record_entry(session, actor, "set rule", "site", f"{name} {definition.model_dump_json()}")
        return _describe_rule(session, row)


def delete_rule(site: TargetSite, actor: str, name: str) -> None:
    """Delete a rule. The deliveries that it has already queued are still sent."""
    with site.db.write() as session:
        session.delete(get_row(session, RuleRow, name))
        audit.record_entry(session, actor, "deleted rule", "site", name)
