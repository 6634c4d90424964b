"""Listing and export of stored predictions."""

from pathlib import Path

from sqlalchemy import Select, select

from shared.core.base_models import Page
from shared.core.errors import ConflictError
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.formats import ContourFormat
from shared.service.cases import downloads
from shared.service.cases.tasks import resolve_task_id
from shared.service.integrity import get_verified_path
from shared.service.storage import masks
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import CaseRow
from target_site.registry.missing_channels import describe_missing_channels
from target_site.schemas import PredictionFilter, PredictionInfo, QualityFlag
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.sources.withdrawals import require_unblocked
from target_site.stored_files import get_prediction_file
from target_site.tables import POSTPROCESSING_VERSION, Prediction


def describe_prediction(row: Prediction) -> PredictionInfo:
    """Return the API representation of a prediction."""
    return PredictionInfo(
        id=row.id,
        created=row.created,
        task_id=row.case.task_id,
        case_id=row.case_id,
        case_name=row.case.name,
        model_id=row.model_id,
        release_withdrawn=row.model.release.withdrawn,
        volumes_ml=row.volumes_ml,
        candidate_count=row.candidate_count,
        flags=[QualityFlag.model_validate(flag) for flag in row.flags] if row.is_quality_checked else None,
        outdated=row.is_outdated,
        channel_notes=describe_missing_channels([row.case], row.model.release.manifest),
    )


def select_current_predictions(model_id: str) -> Select[Prediction]:
    """Build the query for the predictions of `model_id` that are not outdated."""
    return select(Prediction).filter_by(model_id=model_id, postprocessing_version=POSTPROCESSING_VERSION)


def list_predictions(site: TargetSite, filters: PredictionFilter) -> Page[PredictionInfo]:
    """Return one page of the predictions that match `filters`, newest first."""
    query = select(Prediction).order_by(Prediction.created.desc())
    if filters.case:
        query = query.filter_by(case_id=filters.case)
    if filters.model:
        query = query.filter_by(model_id=filters.model)
    if filters.flagged is not None:
        query = query.where(Prediction.flags.any() if filters.flagged else ~Prediction.flags.any())
    with site.db.read() as session:
        if filters.task:
            query = query.join(CaseRow).where(CaseRow.task_id == resolve_task_id(session, filters.task))
        return fetch_page(session, query, filters, describe_prediction)


def get_prediction_path(site: TargetSite, case_id: str, prediction_id: str) -> Path:
    """Return the path of a prediction's mask file, or raise `IntegrityError`."""
    return get_verified_path(site, get_prediction_file(site, case_id, prediction_id))


def require_pacs_eligible(prediction: Prediction, override: bool) -> None:
    """Raise `ConflictError` if the prediction is outdated, or if its model is blocked without `override`."""
    if prediction.is_outdated:
        raise ConflictError(
            f"{prediction.id} is outdated and may lack lesions. Run predict on {prediction.case_id} again, "
            "and store the new prediction."
        )
    require_unblocked(prediction.model, override)


def export_prediction(
    site: TargetSite, actor: str, prediction_id: str, file_format: ContourFormat, split_nodes: bool = False
) -> downloads.Download:
    """Return the prediction as a file in `file_format`, and audit the export."""
    return load_prediction_contour(site, prediction_id).export_file(site, actor, file_format, split_nodes)


def get_export_metadata(row: Prediction) -> ExportMetadata:
    """Return the metadata of a prediction's DICOM exports, with a summary of its flags."""
    phrases = []
    for flag in row.flags:
        phrase = flag.code.replace("-", " ")
        if flag.label:
            label_number = [label.name for label in row.model.release.manifest.labels].index(flag.label) + 1
            phrase += f" ({flag.label if flag.label.isascii() else f'label {label_number}'})"
        phrases.append(phrase)
    return ExportMetadata(
        row.created, row.model_id, quality_note=f"FLAGGED: {'; '.join(phrases)}." if phrases else ""
    )


def load_prediction_contour(site: TargetSite, prediction_id: str) -> downloads.StoredContour:
    """Load a prediction with its labels and export metadata."""
    with site.db.read() as session:
        row = get_row(session, Prediction, prediction_id)
        labels = get_release_labels(session, row.model.release)
    classes = masks.load_stack(get_prediction_path(site, row.case_id, row.id))
    metadata = get_export_metadata(row)
    return downloads.StoredContour(row.case_id, "prediction", classes, labels, True, metadata)
