"""The verdict at a site with too few annotated patients for a hold-out set."""

import pytest

from shared.service.schemas.jobs import ImportDirectory
from target_site.schemas import Adapt
from tests.support.running_site import write_small_phantoms


@pytest.fixture(scope="module")
def target(start_target, tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("small-site"), cases=0) as site:
        write_small_phantoms(site.root / "pool", "target", 3)
        site.run_job(ImportDirectory(folder="pool", contours=True))
        yield site


def run_adaptation(target, **options):
    return target.admin.get_model(target.run_job(Adapt(steps=2, **options))["id"])


def test_small_site_trains_on_every_patient_and_gets_verdict_against_source_model_only(target):
    first = run_adaptation(target)
    (comparison,) = first.comparisons
    assert comparison.cross_validated and comparison.baseline_id == target.source_model_id
    assert {patient.case_id for patient in comparison.patients} == first.annotation_versions.keys()
    assert len(comparison.patients) == 3
    assert first.verdict == comparison.verdict != "unchecked"

    target.admin.activate_model(first.id, override=True)
    second = run_adaptation(target, seed=1)
    assert [comparison.baseline_id for comparison in second.comparisons] == [target.source_model_id]
    assert second.verdict != "passed"


def test_paper_method_is_not_cross_validated(target):
    model = run_adaptation(target, method="paper")
    assert (model.verdict, model.comparisons) == ("unchecked", [])
