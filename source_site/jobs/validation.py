"""Validation of job requests before they are queued."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.learning.heal.plan import require_heal_extra
from shared.service.cases.acquisitions import describe_mismatch
from shared.service.cases.labels import add_site_aliases
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.database import get_row
from shared.service.storage.tables import FIRST_TASK_ID
from source_site.cohort import Cohort, require_all_labels, select_training_cohort
from source_site.schemas import TrainGeneratorRequest, TrainRequest
from source_site.site import SourceSite
from source_site.tables import Release


def validate_train(site: SourceSite, request: TrainRequest) -> None:
    """Require a training cohort with a contour of every label."""
    with site.db.read() as session:
        require_all_labels(session, select_training_cohort(site, session))


def validate_train_generator(site: SourceSite, request: TrainGeneratorRequest) -> None:
    """Require the `heal` extra, and a release that matches the site's cohort."""
    with site.db.read() as session:
        get_generator_inputs(site, session, request)


def get_generator_inputs(
    site: SourceSite,
    session: Session,
    request: TrainGeneratorRequest,
    corrupt_cases: Sequence[RejectedCase] = (),
) -> tuple[Release, Cohort]:
    """Return the base release of `request`, and the training cohort with that release's labels."""
    require_heal_extra()
    release, cohort = (
        get_row(session, Release, request.release),
        select_training_cohort(site, session, corrupt_cases),
    )
    if release.state == "withdrawn":
        raise ConflictError(
            f"{release.id} is withdrawn, and a release with its generator would carry its model."
        )
    if describe_mismatch(cohort.acquisition, release.manifest.acquisition):
        raise ConflictError(
            f"Most of the site's contoured scans are now of another kind than {release.id} learned from. "
            "Train a new release first."
        )
    return release, replace(
        cohort,
        acquisition=release.manifest.acquisition,
        labels=add_site_aliases(session, FIRST_TASK_ID, release.manifest.labels),
    )
