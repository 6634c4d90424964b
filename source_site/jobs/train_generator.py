"""The `train-generator` job."""

from sqlalchemy.orm import Session

from shared.core.identifiers import generate_id
from shared.learning.heal.training import train_generator
from shared.release.bundle import create_bundle, read_bundle_directory
from shared.release.manifest import CLICK_WEIGHTS, REFERENCES, WEIGHTS, GeneratorEntry, ReleaseDescription
from shared.service.cases.learning_cases import get_annotation_versions
from shared.service.integrity import verify_files
from shared.service.jobs.attempt import Attempt
from shared.service.storage.tables import get_utc_now
from source_site.cohort import find_corrupt_cases, get_learning_cases
from source_site.jobs.validation import get_generator_inputs
from source_site.patients import partition_by_patient
from source_site.schemas import TrainGeneratorRequest, TrainingResult
from source_site.site import SourceSite
from source_site.stored_files import get_signed_files
from source_site.tables import Release


def run_train_generator_job(site: SourceSite, attempt: Attempt) -> None:
    """Train a HEAL generator, and store it with the base release's model as a new draft release."""
    request = TrainGeneratorRequest.model_validate(attempt.request)
    corrupt_cases = find_corrupt_cases(site, attempt)
    with site.db.read() as session:
        base_release, cohort = get_generator_inputs(site, session, request, corrupt_cases)
        base_versions = base_release.annotation_versions
        partitions = [*base_release.patient_partitions, partition_by_patient(cohort.cases)]
    verify_files(site, get_signed_files(site, base_release.manifest))
    cases = get_learning_cases(site, cohort)
    result = train_generator(cases, base_release.manifest.plan, attempt.create_run_context(request=request))
    entry = GeneratorEntry(
        plan=result.generator.plan,
        training_patients=result.training_patients,
        held_out_patients=result.held_out_patients,
        likeness=result.memorisation_scores,
    )
    base_fields = {name: getattr(base_release.manifest, name) for name in ReleaseDescription.model_fields}
    description = ReleaseDescription(
        **base_fields | {"id": generate_id("release"), "created": get_utc_now().date(), "generator": entry}
    )
    base_bundle = read_bundle_directory(site.get_release_directory(base_release.id), site.public_key)
    key = site.signing_key_file.read_bytes()
    bundle = create_bundle(
        description,
        base_bundle.load_arrays(WEIGHTS),
        base_bundle.load_arrays(REFERENCES),
        key,
        result.generator.weights,
        base_bundle.load_arrays(CLICK_WEIGHTS) if base_bundle.manifest.has_click_model else None,
    )
    # Record the cases of both networks, so that deleting a patient of either one reports this release.
    merged_versions = base_versions | {
        case_id: sorted({*base_versions.get(case_id, ()), *generator_versions})
        for case_id, generator_versions in get_annotation_versions(cohort.cases).items()
    }

    def store_release(session: Session) -> TrainingResult:
        bundle.save(site.get_release_directory(description.id))
        session.add(
            Release(
                id=description.id,
                manifest=bundle.manifest,
                seed=request.seed,
                annotation_versions=merged_versions,
                patient_partitions=partitions,
            )
        )
        return TrainingResult(release_id=description.id, left_out=cohort.excluded_cases)

    attempt.commit_result(store_release)
