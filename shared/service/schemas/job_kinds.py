"""Discovery of a site's job kinds from the `JobRequest` subclasses."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from shared.service.schemas.jobs import JobDetail, JobRequest

type JobClasses = Mapping[str, type[JobRequest]]


def collect_job_classes(module_name: str) -> JobClasses:
    """Return the shared request classes and those defined so far in the module `module_name`, by kind."""
    return {
        job_class.model_fields["kind"].default: job_class
        for job_class in _iter_subclasses(JobRequest)
        if hasattr(job_class, "handler")
        and (job_class.__module__ == module_name or job_class.__module__.startswith("shared."))
    }


def build_request_union(job_classes: JobClasses) -> Any:
    """Return the discriminated union of the request classes that clients may submit."""
    public_classes = [job_class for job_class in job_classes.values() if not job_class.is_internal]
    return Annotated[reduce(or_, public_classes), Field(discriminator="kind")]


def build_job_union(job_classes: JobClasses) -> Any:
    """Return a discriminated union with one `JobDetail` subclass per kind, whose `result` is typed."""
    job_models = [_build_job_model(kind, job_class) for kind, job_class in job_classes.items()]
    return Annotated[reduce(or_, job_models), Field(discriminator="kind")]


def _build_job_model(kind: str, job_class: type[JobRequest]) -> type[JobDetail]:
    result_models = [resolve_name(name) for name in (job_class.result_model, job_class.failure_model) if name]
    return create_model(
        f"{kind.title().replace('-', '')}Job",
        __base__=JobDetail,
        kind=(Literal[kind], ...),  # type: ignore[arg-type]
        result=(reduce(or_, result_models) | None, ...),
    )


def _iter_subclasses(base: type[JobRequest]) -> Iterator[type[JobRequest]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)
