"""Multi-sequence phantoms through both services, with a target that lacks one sequence."""

import numpy as np
import pytest

from shared.core.errors import SfadaError
from shared.service.schemas.jobs import ImportDirectory
from source_site.schemas import NewPartner, TrainRequest
from target_site.schemas import Adapt, Predict, Pull, Select
from tests.support.imaging.studies import convert_to_channels
from tests.support.running_site import (
    read_voxels,
    start_site,
    submit_simulated_annotations,
    write_small_phantoms,
)


def test_target_without_one_sequence_adapts_and_is_told_cost(tmp_path):
    with start_site("source", tmp_path / "a") as source, start_site("target", tmp_path / "b") as target:
        convert_to_channels(write_small_phantoms(source.root / "cohort", "source", 7), ["T1c", "T1", "T2"])
        source.run_job(ImportDirectory(folder="cohort"))
        release_id = source.run_job(TrainRequest(steps=2))["release_id"]
        source.admin.publish_release(release_id, distinct_patients=True, override=True)
        target.admin.connect_source(source.admin.invite_partner(NewPartner(name="Target")).invitation)

        pulled = target.run_job(Pull())
        manifest = next(target.admin.list_releases()).manifest
        assert manifest.format_version == 2
        assert manifest.plan.channel_names == tuple(manifest.missing_channel_dice) == ("T1c", "T1", "T2")
        assert "reads T1c, T1, T2" in pulled["channel_notes"][0]

        pool = convert_to_channels(write_small_phantoms(target.root / "pool", "target", 3), ["T2", "T1c"])
        case = target.run_job(ImportDirectory(folder="pool"))["cases"][0]
        cost = f"{manifest.missing_channel_dice['T1']:.2f} without T1."
        [note] = target.run_job(Select(share=0.5))["channel_notes"]
        assert note.startswith("3 of 3 cases lack T1.") and note.endswith(cost)
        target.wait_for_jobs()
        assert [job.error for job in target.admin.list_jobs() if job.state != "succeeded"] == []
        submit_simulated_annotations(target.admin, pool)
        model_id = target.run_job(Adapt(steps=2))["id"]
        predicted = target.run_job(Predict(cases=[case["id"]], model=model_id))
        assert predicted["channel_notes"][0].endswith(cost)
        contour_path = target.admin.download_prediction(predicted["predictions"][case["id"]], tmp_path)
        assert read_voxels(contour_path).shape == (8, 48, 48)

        image_route = f"/cases/{case['id']}/image"
        image_path = tmp_path / "channel.nii.gz"
        image_path.write_bytes(target.admin.request("GET", image_route, params={"channel_index": 1}).content)
        expected = read_voxels(pool / "imagesTr" / f"{case['name']}_0001.nii.gz")
        assert np.array_equal(read_voxels(image_path), expected)
        with pytest.raises(SfadaError, match="channel_index must be from 0 to 1"):
            target.admin.request("GET", image_route, params={"channel_index": 2})
