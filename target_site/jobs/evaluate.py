"""The evaluate job: score models on the commissioning set, and render each label's worst cases."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
from sqlalchemy.orm import Session

from shared.core.identifiers import generate_id
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Mask
from shared.learning.config.context import RunContext
from shared.learning.evaluation.metrics import score_label
from shared.learning.inference.segmenter import Segmenter
from shared.plotting import render_overlay_png
from shared.service.cases.intact_cases import partition_cases
from shared.service.cases.labels import find_label_index
from shared.service.cases.learning_cases import create_learning_case, get_annotation_versions
from shared.service.cases.records import load_case_scan
from shared.service.integrity import compute_sha256, get_verified_path, store_file
from shared.service.jobs.attempt import Attempt
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.jobs.model_loader import load_model
from target_site.quality.evaluations import resolve_cases, resolve_models
from target_site.schemas import Evaluate, EvaluationResult, ModelProvenance
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.stored_files import get_overlay_files, get_weights_file
from target_site.tables import POSTPROCESSING_VERSION, EvaluatedCase, Evaluation, ModelRow, Overlay

WORST_CASE_COUNT = 3  # overlays per model and label


@dataclass(frozen=True)
class _ScoredSlice:
    """The slice of a case on which one label's prediction and truth differ most."""

    dice: float  # of the whole case
    case: CaseRow
    overlay: Overlay
    contours: Mapping[str, Mask]


def run_evaluate_job(site: TargetSite, attempt: Attempt) -> None:
    """Score every model on the same cases, and store the scores with the models' provenance."""
    request = Evaluate.model_validate(attempt.request)
    with site.db.read() as session:
        models = resolve_models(session, request)
        reasons = resolve_cases(session, models)
        baseline_labels = get_release_labels(session, models[0].release)
        evaluation = Evaluation(
            id=generate_id("evaluation"),
            task_id=models[0].task_id,
            author=attempt.author,
            software_version=version("sfada"),
            tolerance_mm=request.tolerance_mm,
            models=[_describe_provenance(site, model) for model in models],
        )
    cases, damaged_cases = partition_cases(attempt, [case for case, reason in reasons.items() if not reason])
    damage_causes = {rejected.name: rejected.cause for rejected in damaged_cases}
    evaluation.scored_case_count = len(cases)
    rows = {
        case: EvaluatedCase(
            evaluation_id=evaluation.id,
            case_id=case.id,
            left_out=reason or damage_causes.get(case.name),
            annotation_versions=get_annotation_versions([case])[case.id],
            scores={},
            overlays=[],
        )
        for case, reason in reasons.items()
    }
    scored_rows = {case: rows[case] for case in cases}
    images = defaultdict[CaseRow, list[bytes]](list)
    contexts = attempt.create_run_context().split_progress(*[1] * len(models))
    for model, context in zip(models, contexts, strict=True):
        for worst in _score_model(
            site, model.id, baseline_labels, scored_rows, request.tolerance_mm, context
        ):
            context.send_heartbeat()
            rows[worst.case].overlays.append(worst.overlay)
            images[worst.case].append(_render_overlay(site, worst))

    def store_result(session: Session) -> EvaluationResult:
        session.add(evaluation)
        session.flush()
        for case, row in rows.items():
            for file, image in zip(get_overlay_files(site, row), images[case], strict=True):
                store_file(site, session, file.path, image)
            session.add(row)
        left_out = [
            RejectedCase(name=case.name, cause=row.left_out) for case, row in rows.items() if row.left_out
        ]
        return EvaluationResult(evaluation_id=evaluation.id, left_out=left_out)

    attempt.commit_result(store_result)


def _score_model(
    site: TargetSite,
    model_id: str,
    baseline_labels: Sequence[Label],
    rows: Mapping[CaseRow, EvaluatedCase],
    tolerance_mm: float,
    context: RunContext,
) -> list[_ScoredSlice]:
    """Add the model's scores to `rows`, and return the WORST_CASE_COUNT worst cases of each label.

    A label is scored in the cases that review it on every slice, under its name in `baseline_labels`.
    """
    with site.db.read() as session:
        model = get_row(session, ModelRow, model_id)
        labels, acquisition = get_release_labels(session, model.release), model.release.manifest.acquisition
        segmenter = Segmenter(load_model(site, model), context.device)
    baseline_indices = (find_label_index(label.name, baseline_labels) for label in labels)
    label_names = [
        label.name if index is None else baseline_labels[index].name
        for label, index in zip(labels, baseline_indices, strict=True)
    ]
    worst_slices = defaultdict[str, list[_ScoredSlice]](list)
    for case_row in context.iter_with_progress(f"Scoring {model_id}", list(rows)):
        case = create_learning_case(site, case_row, labels, acquisition)
        assert case.reviewed is not None
        prediction = case.mask_unreviewed(segmenter.predict_case(case, context))
        truth = case.get_reviewed_labels()
        rows[case_row].scores[model_id] = scores = {}
        for label_index in np.flatnonzero(case.reviewed.all(axis=0)):
            name = label_names[label_index]
            predicted, true = prediction == label_index + 1, truth == label_index + 1
            scores[name] = score_label(predicted, true, case.spacing, tolerance_mm)
            if (error_areas := np.count_nonzero(predicted ^ true, axis=(1, 2))).any():
                index = int(error_areas.argmax())
                contours = {"Clinician": true[index].copy(), "Model": predicted[index].copy()}
                scored = _ScoredSlice(scores[name].dice, case_row, Overlay(model_id, name, index), contours)
                worst_slices[name] = heapq.nsmallest(
                    WORST_CASE_COUNT, [*worst_slices[name], scored], key=lambda entry: entry.dice
                )
            context.send_heartbeat()
    return [entry for entries in worst_slices.values() for entry in entries]


def _render_overlay(site: TargetSite, scored: _ScoredSlice) -> bytes:
    grid = scored.case.grid
    image = load_case_scan(site, scored.case.id).get_display_slice(scored.overlay.slice_index)
    return render_overlay_png(image, scored.contours, grid.stack_spacing[1:])


def _describe_provenance(site: TargetSite, model: ModelRow) -> ModelProvenance:
    return ModelProvenance(
        id=model.id,
        kind=model.kind,
        created=model.created,
        weights_sha256=compute_sha256(get_verified_path(site, get_weights_file(site, model))),
        settings=model.settings,
        training_case_count=len(model.annotation_versions),
        annotated_slices=model.annotated_slices,
        postprocessing_version=POSTPROCESSING_VERSION,
        source_id=model.release.source_id,
        release_withdrawn=model.release.withdrawn,
        manifest=model.release.manifest,
    )
