"""The pull jobs: import a release from a source's publisher or from an uploaded file."""

from sqlalchemy.orm import Session

from shared.core.errors import ConflictError, InvalidInputError
from shared.core.filesystem import remove_directory
from shared.core.identifiers import generate_id
from shared.learning.config import plan
from shared.learning.config.context import Progress
from shared.learning.config.device import select_device
from shared.learning.heal.denoiser import load_denoiser
from shared.learning.heal.plan import Generator
from shared.learning.inference.segmenter import Segmenter
from shared.learning.prompting.click_segmenter import ClickSegmenter
from shared.learning.source.references import validate_references
from shared.release.bundle import Bundle, read_bundle_directory
from shared.release.manifest import CLICK_WEIGHTS, GENERATOR, REFERENCES, WEIGHTS
from shared.service import audit
from shared.service.cases.tasks import require_task
from shared.service.integrity import store_file
from shared.service.jobs.attempt import Attempt
from shared.service.storage.tables import get_utc_now
from target_site.registry.label_sync import sync_site_labels
from target_site.registry.missing_channels import describe_release_channels
from target_site.registry.models import get_active_model, get_source_model
from target_site.schemas import Pull, PullFile, PullResult
from target_site.site import TargetSite
from target_site.sources.connections import get_source
from target_site.sources.publisher_client import PublisherClient
from target_site.sources.releases import get_upload_directory
from target_site.tables import ModelRow, Release
from target_site.tasks.release_assignment import choose_release_task, resolve_pull_source


def run_pull_job(site: TargetSite, attempt: Attempt) -> None:
    """Download and register the requested release, or by default the source's newest."""
    request = Pull.model_validate(attempt.request)
    with site.db.read() as session:
        source = resolve_pull_source(site, session, request)
    client = PublisherClient(
        site,
        source,
        progress_callback=lambda: attempt.report_progress(Progress("Downloading the release", 0.1)),
    )
    release_ids = [listing.id for listing in client.fetch_listings() if not listing.withdrawn]
    if not (request.release or release_ids):
        raise InvalidInputError("The source offers no release. Ask its admin to publish one.")
    _register_release(
        site, attempt, client.fetch_release(request.release or release_ids[0]), source.id, request.task
    )


def run_pull_file_job(site: TargetSite, attempt: Attempt) -> None:
    """Register an uploaded release, and delete its upload directory."""
    request = PullFile.model_validate(attempt.request)
    directory, source = get_upload_directory(site, request.release), get_source(site, request.source)
    _register_release(
        site, attempt, read_bundle_directory(directory, source.invitation.public_key), source.id, request.task
    )
    remove_directory(directory)


def _register_release(
    site: TargetSite, attempt: Attempt, bundle: Bundle, source_id: str, task: str | None
) -> None:
    """Validate the bundle by loading its networks, then store its files and rows."""
    attempt.report_progress(Progress("Validating the model", 0.9))
    manifest = bundle.manifest
    Segmenter(plan.Model(manifest.plan, bundle.load_arrays(WEIGHTS)), "cpu")
    validate_references(bundle.load_arrays(REFERENCES))
    if manifest.has_click_model:
        ClickSegmenter(plan.Model(manifest.plan, bundle.load_arrays(CLICK_WEIGHTS)))
    if manifest.generator:
        generator = Generator(manifest.generator.plan, bundle.load_arrays(GENERATOR))
        load_denoiser(generator, manifest.plan, select_device("cpu"))

    def store_result(session: Session) -> PullResult:
        release = session.get(Release, manifest.id)
        if release is None:
            task_id = choose_release_task(session, manifest, source_id, task)
            release = Release(id=manifest.id, manifest=manifest, source_id=source_id, task_id=task_id)
            session.add(ModelRow(id=generate_id("model"), release=release, kind="source"))
        elif release.manifest != manifest:
            raise ConflictError(f"This site already holds a different release named {manifest.id}.")
        require_task(session, release.id, release.task_id, task)
        release.created = get_utc_now()
        sync_site_labels(session, release.task_id, get_active_model(session, release.task_id))
        # Written even if the release is already stored, which repairs a damaged copy.
        for name, content in bundle.files.items():
            store_file(site, session, site.get_release_directory(manifest.id) / name, content)
        audit.record_entry(session, attempt.author, "pulled", manifest.id)
        return PullResult(
            channel_notes=describe_release_channels(manifest),
            task_id=release.task_id,
            release_id=manifest.id,
            model_id=get_source_model(session, manifest.id).id,
        )

    attempt.commit_result(store_result)
