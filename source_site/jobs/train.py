"""The `train` job."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.identifiers import generate_id
from shared.learning.prompting.training import train_click_model
from shared.learning.source.pipeline import train_source
from shared.release.bundle import create_bundle
from shared.release.manifest import ReleaseDescription
from shared.service.cases.learning_cases import get_annotation_versions
from shared.service.jobs.attempt import Attempt
from shared.service.storage.tables import get_utc_now
from source_site.cohort import (
    find_corrupt_cases,
    get_learning_cases,
    get_publishable_labels,
    require_all_labels,
    select_training_cohort,
)
from source_site.patients import partition_by_patient
from source_site.schemas import TrainingResult, TrainRequest
from source_site.site import SourceSite
from source_site.tables import Release


def run_train_job(site: SourceSite, attempt: Attempt) -> None:
    """Train a model on the site's annotated cases, and store it as a signed draft release."""
    request = TrainRequest.model_validate(attempt.request)
    corrupt_cases = find_corrupt_cases(site, attempt)
    with site.db.read() as session:
        cohort = select_training_cohort(site, session, corrupt_cases)
        require_all_labels(session, cohort)
        previous = session.scalar(select(Release.manifest).order_by(Release.created.desc()).limit(1))
        published_labels = get_publishable_labels(session, cohort.labels)
    cases = get_learning_cases(site, cohort)
    segmenter_context, click_context = attempt.create_run_context(request=request).split_progress(87, 13)
    segmenter_context.network = request.network
    segmenter_context.encoder_directory = site.settings.encoder_directory
    result = train_source(cases, len(cohort.labels) + 1, segmenter_context)
    click_model = train_click_model(result.model.plan, cases, click_context)
    plan_channels = result.model.plan.channel_names
    channel_names = tuple(name for name in cohort.acquisition.channel_names if name in plan_channels)
    description = ReleaseDescription(
        id=generate_id("release"),
        created=get_utc_now().date(),
        name=request.name or (previous.name if previous else None),
        description=request.description,
        publisher=request.publisher or (previous.publisher if previous else None),
        plan=result.model.plan,
        labels=published_labels,
        acquisition=cohort.acquisition.model_copy(update={"channel_names": channel_names}),
        recipe=result.recipe,
        training_patients=result.training_patients,
        validation_patients=result.validation_patients,
        validation_dice={
            label.name: dice and round(dice, 3)
            for label, dice in zip(cohort.labels, result.validation_dice, strict=True)
        },
        missing_channel_dice={name: round(dice, 3) for name, dice in result.missing_channel_dice.items()},
        patients_per_reference={name: references.patients for name, references in result.references.items()},
    )
    vectors = {str(name): references.vectors for name, references in result.references.items()}
    bundle = create_bundle(
        description,
        result.model.weights,
        vectors,
        site.signing_key_file.read_bytes(),
        click_weights=click_model.weights,
    )

    def store_release(session: Session) -> TrainingResult:
        bundle.save(site.get_release_directory(description.id))
        session.add(
            Release(
                id=description.id,
                manifest=bundle.manifest,
                seed=request.seed,
                annotation_versions=get_annotation_versions(cohort.cases),
                patient_partitions=[partition_by_patient(cohort.cases)],
            )
        )
        return TrainingResult(release_id=description.id, left_out=cohort.excluded_cases)

    attempt.commit_result(store_release)
