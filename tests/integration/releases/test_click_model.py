"""The click model's files, from a source's release to an adapted model's deletion."""

from sfada.server import launcher
from shared.service.maintenance.verification import verify_site
from target_site.jobs.model_loader import load_click_model
from target_site.registry.deletion import delete_model
from target_site.schemas import Adapt, Select
from target_site.stored_files import get_click_weights_file
from target_site.tables import ModelRow
from tests.support.learning_cases import has_same_weights
from tests.support.running_site import submit_simulated_annotations


def test_adapted_model_stores_verifies_and_deletes_its_tuned_click_model(start_target, tmp_path):
    with (
        start_target(tmp_path, cases=2) as target,
        launcher.open_site(launcher.load_settings("target", target.site.data)) as site,
    ):
        target.run_job(Select(share=1))
        submit_simulated_annotations(target.admin, target.pool)
        model_id = target.run_job(Adapt(steps=2))["id"]
        target.wait_for_jobs()
        with site.db.read() as session:
            rows = [session.get(ModelRow, row_id) for row_id in (target.source_model_id, model_id)]
            released, tuned = (load_click_model(site, row) for row in rows)
            path = get_click_weights_file(site, rows[1]).path
        assert released.weights.keys() == tuned.weights.keys()
        assert not has_same_weights(released, tuned)
        assert verify_site(site) == {}

        path.write_bytes(b"corrupt")
        assert len(verify_site(site)) == 1
        delete_model(site, "admin", model_id)
        assert not path.exists()
        assert verify_site(site) == {}
