"""The worker process, which executes the jobs that DBOS dequeues or recovers after a crash."""

import fcntl
import gc
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name

import torch
from dbos import DBOS, DBOSPortableJSONSerializer

from shared.core.errors import InvalidInputError, SfadaError
from shared.core.filesystem import is_disk_full, remove_directory
from shared.learning.config.device import select_device, verify_device
from shared.learning.data.cache import clear_targets
from shared.service.jobs import lifecycle, notifications
from shared.service.jobs.attempt import Attempt, JobAbortedError, begin_attempt
from shared.service.jobs.heartbeat import Heartbeat
from shared.service.jobs.job_threads import JobThreads
from shared.service.maintenance.cache_eviction import evict_cache
from shared.service.maintenance.periodic import run_periodic_maintenance
from shared.service.schemas.jobs import QueueName
from shared.service.site import Site
from shared.service.storage.database import DatabaseUnavailableError, get_row
from shared.service.storage.tables import Job

type Handlers = Mapping[str, Callable[[Site, Attempt], None]]

POLL_INTERVAL_SECONDS = 1.0
WAKE_DELAYS_SECONDS = (0.02, 0.1)
MAINTENANCE_INTERVAL_SECONDS = 300
RETRY_DELAY_SECONDS = 2
CUDA_ERROR_MEMORY_ALLOCATION = 2

log = logging.getLogger(__name__)


def load_handlers(site: Site) -> Handlers:
    """Import the handler of each of the site's job kinds."""
    return {kind: resolve_name(job_class.handler) for kind, job_class in site.job_classes.items()}


def run_worker(site: Site, queues: Sequence[QueueName]) -> None:
    """Execute jobs from `queues`, and run periodic maintenance, until the process is stopped."""
    handlers = load_handlers(site)
    name = site.settings.worker_name
    with (site.data / f"worker-{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # DBOS would recover the other worker's running jobs as if they had crashed.
            raise InvalidInputError(
                f"A worker named {name} is running. Give each its own SFADA_WORKER_NAME."
            ) from None
        device, fault = None, None
        try:
            verify_device(selected_device := select_device(site.settings.device))
            device = str(selected_device)
        except SfadaError as error:
            fault = str(error)
            log.error("The worker accepts no jobs: %s", fault)
        heartbeat = Heartbeat(site, device, fault)
        _call_and_log_errors(heartbeat.send_heartbeat)
        if fault is None:
            _launch_dbos(site, handlers, queues)
            threading.Thread(target=_run_maintenance_loop, args=(site,), daemon=True).start()
        while True:
            time.sleep(heartbeat.interval)
            _call_and_log_errors(heartbeat.send_heartbeat)


def _launch_dbos(site: Site, handlers: Handlers, queues: Sequence[QueueName]) -> None:
    DBOS(
        config={
            "name": "sfada",
            "system_database_url": site.settings.database,
            "application_version": lifecycle.WORKFLOW_VERSION,
            "executor_id": site.settings.worker_name,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
        }
    )

    wake_event = threading.Event()

    def wake_queues() -> None:
        wake_event.set()
        for queue in queues:
            DBOS.wake_queue(queue)

    threads = JobThreads()

    # The job's row and checkpoints hold its state, so the workflow needs no steps of its own.
    @DBOS.workflow(name=lifecycle.WORKFLOW_NAME, max_recovery_attempts=None)
    def run_workflow(job_id: str, workflow_id: str) -> None:
        if attempt := _retry_forever(
            lambda: begin_attempt(site, job_id, workflow_id), DatabaseUnavailableError, OSError
        ):
            try:
                with site.hold_work_lock():
                    handler = partial(handlers[attempt.kind], site, attempt)
                    _execute_job(attempt, partial(threads.run_job, attempt.queue, handler))
            except JobAbortedError:
                log.info("%s was cancelled or reassigned", job_id)
        notifications.notify(site.data / notifications.JOB_FINISHED_FILE)
        _retry_forever(lambda: _clean_up_job(site, job_id), DatabaseUnavailableError)
        # DBOS frees the queue's concurrency slot only after this workflow returns.
        for delay in WAKE_DELAYS_SECONDS:
            threading.Timer(delay, wake_queues).start()

    gc.freeze()  # excludes torch's imported objects from later full collections
    DBOS.listen_queues(queues)
    DBOS.launch()
    for queue in queues:
        DBOS.register_queue(queue, worker_concurrency=1, polling_interval_sec=POLL_INTERVAL_SECONDS)
    threading.Thread(
        target=notifications.watch_notifications,
        args=(site.data / notifications.JOB_QUEUED_FILE, wake_queues),
        daemon=True,
    ).start()
    if site.scheduled_tasks and "transfer" in queues:
        threading.Thread(target=_run_scheduled_tasks, args=(site, wake_event), daemon=True).start()


def _run_scheduled_tasks(site: Site, wake_event: threading.Event) -> None:
    tasks = [partial(resolve_name(name), site) for name in site.scheduled_tasks]
    while True:
        wake_event.clear()
        for task in tasks:
            _call_and_log_errors(task)
        wake_event.wait(POLL_INTERVAL_SECONDS)


def _execute_job(attempt: Attempt, handler: Callable[[], None]) -> None:
    try:
        # After a database outage, the handler restarts from its checkpoints, as it does after a crash.
        _retry_forever(handler, DatabaseUnavailableError)
    except JobAbortedError:
        raise
    except Exception as error:
        message = _describe_failure(error, attempt.job_id)
        _retry_forever(lambda: attempt.mark_failed(message), DatabaseUnavailableError, OSError)


def _retry_forever[Result](action: Callable[[], Result], *retryable_errors: type[Exception]) -> Result:
    """Call `action` until it raises none of `retryable_errors`, and return its result."""
    while True:
        try:
            return action()
        except retryable_errors as error:
            log.warning("Retrying the job after a transient error: %s", error)
            time.sleep(RETRY_DELAY_SECONDS)


def _describe_failure(error: Exception, job_id: str) -> str:
    """Return the job's user-facing error message, and log unexpected errors."""
    if isinstance(error, SfadaError) and not is_disk_full(error):
        return str(error)
    log.error("%s failed", job_id, exc_info=error)
    if is_disk_full(error):
        return "The site's disk is full. Free some space and start the job again."
    if _is_out_of_memory(error):
        return "The worker ran out of memory. Give it more, or use the fast recipe."
    return f"The job failed unexpectedly ({type(error).__name__}). The worker's log has the details."


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _clean_up_job(site: Site, job_id: str) -> None:
    """Release cached GPU memory, and delete the temporary files of a finished job."""
    with site.db.read() as session:
        job = get_row(session, Job, job_id)
    if job.queue == "training" and torch.cuda.is_initialized():
        # A traceback's frames can reference tensors, and torch caches freed GPU memory.
        gc.collect()
        torch.cuda.empty_cache()
    if job.state not in lifecycle.UNFINISHED_STATES:
        # Only an interrupted attempt leaves target files, and finding them scans every case's cache.
        if job.queue == "training" and (job.attempt, job.state) != (1, "succeeded"):
            clear_targets(site.cache_directory, site.get_job_directory(job_id))
        remove_directory(site.get_job_directory(job_id))
    if job.queue == "training":
        _call_and_log_errors(partial(evict_cache, site))


def _run_maintenance_loop(site: Site) -> None:
    while True:
        _call_and_log_errors(partial(evict_cache, site))
        _call_and_log_errors(partial(run_periodic_maintenance, site))
        time.sleep(MAINTENANCE_INTERVAL_SECONDS)


def _call_and_log_errors(action: Callable[[], None]) -> None:
    try:
        action()
    except DatabaseUnavailableError as error:
        log.warning("The database is unavailable: %s", error.orig)
    except Exception:
        log.exception("A background task failed, and will be retried")
