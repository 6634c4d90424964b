"""The select job: select slices for annotation and add them to the queue."""

from collections import defaultdict
from typing import cast

import safetensors.numpy
from sqlalchemy.orm import Session

from shared.core.identifiers import generate_id
from shared.learning.config.cases import Floats
from shared.learning.config.options import Projection
from shared.learning.selection.budget import compute_slice_budget
from shared.learning.selection.select import Selection, select_slices
from shared.release.manifest import REFERENCES
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.learning_cases import create_learning_case
from shared.service.integrity import get_verified_path
from shared.service.jobs.attempt import Attempt
from shared.service.storage.tables import get_utc_now
from target_site.annotation import drafts
from target_site.jobs.draft import store_draft_model
from target_site.jobs.model_loader import load_model
from target_site.registry import pool
from target_site.registry.missing_channels import describe_missing_channels
from target_site.registry.models import get_active_model, get_source_model
from target_site.schemas import DEFAULT_SHARE, Embedding, Select, SelectionResult
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels, resolve_release
from target_site.stored_files import get_release_file
from target_site.tables import QueueItem, Round


def run_select_job(site: TargetSite, attempt: Attempt) -> None:
    """Select slices within the budget, store the round and its queue items, and submit a draft job."""
    request = Select.model_validate(attempt.request)
    with site.db.read() as session:
        release = resolve_release(session, request.release, request.task)
        labels = get_release_labels(session, release)
        case_pool = pool.build_pool(session, release)
    intact_cases, damaged_cases = partition_cases(attempt, case_pool.cases)
    with site.db.read() as session:
        available = pool.get_available_slices(session, intact_cases)
        source_row = get_source_model(session, release.id)
        active_row = get_active_model(session, release.task_id)
        source_model = load_model(site, source_row)
        # A model of another release may have different labels.
        draft_model_row = active_row if active_row and active_row.release_id == release.id else source_row
    pool_slice_count = pool.require_available_slices(available)
    cases = {
        case.id: create_learning_case(site, case, labels, release.manifest.acquisition)
        for case in intact_cases
    }
    references = safetensors.numpy.load_file(
        get_verified_path(site, get_release_file(site, release, REFERENCES))
    )
    context = attempt.create_run_context()
    context.seed = request.seed
    selection = select_slices(
        source_model,
        cast(dict[Projection, Floats], references),
        list(cases.values()),
        available,
        _compute_budget(request, pool_slice_count),
        context,
        request.method,
        request.projection,
        request.unit,
    )

    def store_result(session: Session) -> SelectionResult:
        # Slices may have been reviewed, queued or deleted while this job ran.
        still_available = pool.get_available_slices(session, pool.build_pool(session, release).cases)
        requested_slices = defaultdict[str, dict[str, list[int]]](dict)
        selected_slices = [
            selected
            for selected in selection.selected_slices
            if selected.case in still_available and still_available[selected.case][selected.slice]
        ]
        for selected in selected_slices:
            requested_slices[selected.case].setdefault(selected.reason, []).append(int(selected.slice))
        round_row = Round(
            id=generate_id("round"),
            release_id=release.id,
            slices=len(selected_slices),
            cases=len(requested_slices),
            pool_slices=pool_slice_count,
            embedding=_build_embedding(selection).model_dump(mode="json"),
            **request.model_dump(include={"method", "projection", "unit"}),
        )
        session.add(round_row)
        if draft_model_row is source_row:
            store_draft_model(site, session, round_row.id, source_model, selection.draft_model)
        session.add_all(
            QueueItem(
                id=generate_id("item"),
                created=get_utc_now(),
                round=round_row,
                case_id=case_id,
                wanted=slices,
                slice_count=sum(map(len, slices.values())),
                draft_model_id=draft_model_row.id,
            )
            for case_id, slices in requested_slices.items()
        )
        drafts.submit_draft_job(site, session)
        return SelectionResult(
            round_id=round_row.id,
            channel_notes=describe_missing_channels(intact_cases, release.manifest),
            slices=round_row.slices,
            cases=round_row.cases,
            pool_slices=pool_slice_count,
            left_out=case_pool.left_out + damaged_cases,
        )

    attempt.commit_result(store_result)


def _compute_budget(request: Select, pool_slice_count: int) -> int:
    return min(
        request.slices or compute_slice_budget(request.share or DEFAULT_SHARE, pool_slice_count),
        pool_slice_count,
    )


def _build_embedding(selection: Selection) -> Embedding:
    reasons = {(selected.case, selected.slice): selected.reason for selected in selection.selected_slices}
    return Embedding(
        points=selection.map.points.tolist(),
        reasons=[reasons.get(slice_key) for slice_key in selection.map.slices],
        references=selection.map.references.tolist(),
    )
