"""Job kinds are declared by their request classes."""

import subprocess
import sys

import pytest
from pydantic import TypeAdapter, ValidationError

from sfada.server.launcher import SITE_CLASSES
from shared.service.worker import load_handlers
from target_site.schemas import Predict, TargetJob

IMPORT_KINDS = {"import", "pacs-search", "pacs-import"}
EXPECTED_KINDS = {
    "source": "train train-generator",
    "target": "pull pull-file select draft draft-item adapt label-free compare predict pacs-store "
    "evaluate route send check-destination",
}


@pytest.mark.parametrize("site_kind", EXPECTED_KINDS)
def test_every_job_kind_has_handler_and_title(site_kind):
    site_class = SITE_CLASSES[site_kind]
    handlers = load_handlers(site_class)
    assert handlers.keys() == IMPORT_KINDS | set(EXPECTED_KINDS[site_kind].split())
    assert all(map(callable, handlers.values()))
    assert all(job_class.title for job_class in site_class.job_classes.values())


def test_request_union_excludes_internal_and_other_site_kinds():
    adapter = TypeAdapter(TargetJob)
    assert adapter.validate_python({"kind": "predict"}) == Predict()
    for kind in "draft", "draft-item", "pull-file", "train":
        with pytest.raises(ValidationError, match="union_tag_invalid"):
            adapter.validate_python({"kind": kind})


def test_validators_resolve_without_importing_torch():
    script = """
import pkgutil, sys
from sfada.server.launcher import SITE_CLASSES
for site_class in SITE_CLASSES.values():
    for job_class in site_class.job_classes.values():
        if job_class.validator:
            pkgutil.resolve_name(job_class.validator)
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
