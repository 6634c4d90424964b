"""The predict and pacs-store jobs."""

from functools import lru_cache

import numpy as np

from shared.core.errors import InvalidInputError, SfadaError
from shared.core.filesystem import write_atomically
from shared.core.identifiers import generate_id
from shared.learning.config.context import HeartbeatCallback
from shared.learning.inference.segmenter import Segmenter
from shared.service import audit
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.learning_cases import load_model_input
from shared.service.imports.import_jobs import create_pacs_client
from shared.service.integrity import find_integrity_error, store_file, verify_files
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import RejectedCase
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.jobs.draft import generate_pending_drafts
from target_site.jobs.model_loader import load_model
from target_site.quality.flags import find_flags
from target_site.registry import predictions
from target_site.registry.candidates import describe_candidates
from target_site.registry.job_validation import resolve_prediction_cases, resolve_prediction_model
from target_site.registry.missing_channels import describe_missing_channels
from target_site.schemas import PacsStoreResult, Predict, PredictionResult, StoreInPacs
from target_site.site import TargetSite
from target_site.sources.withdrawals import require_unblocked
from target_site.stored_files import get_prediction_file, get_weights_file
from target_site.tables import ModelRow, Prediction


@lru_cache(maxsize=2)
def _get_cached_segmenter(site: TargetSite, model_id: str) -> Segmenter:
    with site.db.read() as session:
        return Segmenter(load_model(site, get_row(session, ModelRow, model_id)), site.settings.device)


def run_predict_job(site: TargetSite, attempt: Attempt) -> None:
    """Store a prediction for each requested case, reusing current predictions that are intact."""
    request = Predict.model_validate(attempt.request)
    with site.db.read() as session:
        model = resolve_prediction_model(session, request)
        case_pool = resolve_prediction_cases(session, request, model)
        # The segmenter may be cached from before the file was damaged.
        verify_files(site, [get_weights_file(site, model)])
    intact_cases, damaged_cases = partition_cases(attempt, case_pool.cases)
    prediction_ids: dict[str, str] = {}
    context = attempt.create_run_context()
    for case in context.iter_with_progress("Contouring", intact_cases):
        if prediction_ids:
            generate_pending_drafts(site, attempt, context.send_heartbeat)
        with site.db.read() as session:
            require_unblocked(get_row(session, ModelRow, model.id), request.override)
        if prediction_id := predict_case(site, attempt, model, case, context.send_heartbeat):
            prediction_ids[case.id] = prediction_id
    attempt.commit_result(
        lambda _: PredictionResult(
            predictions=prediction_ids,
            left_out=case_pool.left_out + damaged_cases,
            channel_notes=describe_missing_channels(intact_cases, model.release.manifest),
        )
    )


def predict_case(
    site: TargetSite, attempt: Attempt, model: ModelRow, case: CaseRow, heartbeat: HeartbeatCallback
) -> str | None:
    """Store the model's prediction for `case` and return its ID, or None if the case was deleted meanwhile.

    `model.release` must be loaded.
    """
    query = predictions.select_current_predictions(model.id).filter_by(case_id=case.id)
    with site.db.read() as session:
        # Inference is deterministic, so a resumed or repeated job reuses the stored prediction.
        if (existing := session.scalar(query)) and existing.is_quality_checked and _is_intact(site, existing):
            return existing.id
    label_names = [label.name for label in model.release.manifest.labels]
    image, channel_names = load_model_input(site, case, model.release.manifest.acquisition)
    result = _get_cached_segmenter(site, model.id).predict_with_candidates(
        image, case.grid.stack_spacing, heartbeat, channel_names
    )
    content = masks.encode_stack(result.labels, result.candidate_labels)
    candidate_count = len(describe_candidates(result.candidate_labels, case.grid, label_names))
    volumes_ml = {
        name: int(np.count_nonzero(result.labels == value)) * case.grid.voxel_ml
        for value, name in enumerate(label_names, 1)
    }
    reported_volumes_ml = {
        name: round(volume, 3) for name, volume in volumes_ml.items() if case.grid.has_spacing
    }
    with site.db.read() as session:
        flags = find_flags(session, case, volumes_ml, result.stabilities, result.feature_distance)
    with attempt.begin_write() as (session, _):
        if session.get(CaseRow, case.id) is None:
            return None
        row = session.scalar(query)
        if row is None or not _is_intact(site, row):
            row = row or Prediction(id=generate_id("prediction"), case_id=case.id, model_id=model.id)
            row.volumes_ml, row.candidate_count = reported_volumes_ml, candidate_count
            store_file(site, session, site.get_contour_path(case.id, row.id), content)
            session.add(row)
        if not row.is_quality_checked:
            row.flags, row.is_quality_checked = flags, True
        return row.id


def _is_intact(site: TargetSite, row: Prediction) -> bool:
    return find_integrity_error(site, get_prediction_file(site, row.case_id, row.id)) is None


def run_pacs_store_job(site: TargetSite, attempt: Attempt) -> None:
    """Send each prediction to the PACS. The job fails only if none is stored."""
    request = StoreInPacs.model_validate(attempt.request)
    pacs = create_pacs_client(site)
    result = PacsStoreResult(stored=[], refused=[])
    for prediction_id in attempt.create_run_context().iter_with_progress(
        "Storing in the PACS", request.predictions
    ):
        # The marker file lets a resumed job skip the predictions that it has stored and audited.
        marker_path = site.get_job_directory(attempt.job_id) / prediction_id
        try:
            if not marker_path.exists():
                with site.db.read() as session:
                    prediction = get_row(session, Prediction, prediction_id)
                    predictions.require_pacs_eligible(prediction, request.override)
                pacs.store_instance(
                    predictions.export_prediction(
                        site, attempt.author, prediction_id, request.format, request.split_nodes
                    ).content
                )
                audit.record_access(
                    site,
                    attempt.author,
                    "stored in the PACS",
                    prediction.case_id,
                    f"{request.format} {prediction_id}",
                )
                write_atomically(marker_path, b"")
        except SfadaError as error:
            result.refused.append(RejectedCase(name=prediction_id, cause=str(error)))
        else:
            result.stored.append(prediction_id)
    if not result.stored:
        raise InvalidInputError(f"Nothing was stored. {result.refused[0].cause}")
    attempt.commit_result(lambda _: result)
