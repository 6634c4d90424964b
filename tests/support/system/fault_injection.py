"""Hooks that run in a child process to trace its progress or to kill it at a specific point."""

import itertools
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

BEFORE_COMMIT, AFTER_COMMIT = "before the commit", "after the commit"


def kill_current_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class KillAtCall:
    """Kill the process `pid` (default: this one) before or after one call of `owner`'s function `name`."""

    owner: str  # a module, or "module:Class"
    name: str
    is_after: bool = True
    call_number: int = 1
    pid: int | None = None

    def __call__(self):
        owner, call_numbers = resolve_name(self.owner), itertools.count(1)
        original_function = getattr(owner, self.name)

        def call_and_kill(*arguments, **options):
            is_due = next(call_numbers) == self.call_number
            if is_due and not self.is_after:
                os.kill(self.pid or os.getpid(), signal.SIGKILL)
            result = original_function(*arguments, **options)
            if is_due and self.is_after:
                os.kill(self.pid or os.getpid(), signal.SIGKILL)
            return result

        setattr(owner, self.name, call_and_kill)


@dataclass(frozen=True)
class ProgressTracer:
    """Make a worker checkpoint and report at every step, and append each report to `trace_file`.

    The worker kills itself at `kill_point`: a report's (stage, fraction), BEFORE_COMMIT or AFTER_COMMIT.
    """

    trace_file: Path
    kill_point: tuple[str, float] | str | None = None

    def __call__(self):
        from shared.learning.training import loop
        from shared.service.jobs import attempt

        loop.CHECKPOINT_SECONDS = loop.REPORT_SECONDS = attempt.REPORT_INTERVAL_SECONDS = 0
        original_report, original_commit = attempt.Attempt.report_progress, attempt.Attempt.commit_result

        def traced_report(job_attempt, progress):
            original_report(job_attempt, progress)
            with self.trace_file.open("a") as file:
                print(json.dumps([progress.stage, progress.fraction, progress.loss]), file=file)
            if self.kill_point == (progress.stage, progress.fraction):
                kill_current_process()

        def traced_commit(job_attempt, store_result):
            def traced_store(session):
                result = store_result(session)
                if self.kill_point == BEFORE_COMMIT:
                    session.flush()
                    kill_current_process()
                return result

            original_commit(job_attempt, traced_store)
            if self.kill_point == AFTER_COMMIT:
                kill_current_process()

        attempt.Attempt.report_progress, attempt.Attempt.commit_result = traced_report, traced_commit

    def pop_reports(self):
        """Return the traced (stage, fraction, loss) reports, and delete `trace_file`."""
        reports = [tuple(json.loads(line)) for line in self.trace_file.read_text().splitlines()]
        self.trace_file.unlink()
        return reports


def kill_on_job_start():
    """Make the worker kill itself after DBOS dequeues a job and before the job's row is updated."""
    from shared.service import worker

    worker.begin_attempt = kill_current_process


@dataclass(frozen=True)
class KillAtFlush:
    """Make the API kill itself at a request's `flush_number`th flush: each fsync, then the commit."""

    flush_number: int

    def __call__(self):
        from sqlalchemy import event
        from sqlalchemy.orm import Session

        from shared.core.logging_config import request_id

        original_fsync, flush_count = os.fsync, 0

        def count_flush(*_):
            nonlocal flush_count
            flush_count += request_id.get() is not None
            if flush_count == self.flush_number:
                kill_current_process()

        def counted_fsync(descriptor):
            count_flush()
            original_fsync(descriptor)

        os.fsync = counted_fsync
        event.listen(Session, "after_commit", lambda _: flush_count and count_flush())
