"""The polyp task through both services, on generated images."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from sfada.evaluation.scores import evaluate_paths
from shared.core.errors import InvalidInputError
from shared.service.schemas.jobs import ImportDirectory
from source_site.schemas import NewPartner, TrainRequest
from target_site.schemas import Adapt, Predict, Pull, Select
from tests.support.accounts import open_signed_in_client
from tests.support.colour_images import HEIGHT, WIDTH, read_png, write_colour_dataset
from tests.support.imaging.builders import zip_directory
from tests.support.running_site import start_site


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A target with a release that was trained on colour images, and six videos of two frames."""
    directory = tmp_path_factory.mktemp("colour")
    with start_site("target", directory) as target:
        with start_site("source", directory) as source:
            write_colour_dataset(source.root / "cohort", 10)
            source.run_job(ImportDirectory(folder="cohort"))
            release_id = source.run_job(TrainRequest(steps=20, network="light"))["release_id"]
            source.admin.publish_release(release_id, override=True)
            target.admin.connect_source(source.admin.invite_partner(NewPartner(name="Target")).invitation)
            target.run_job(Pull())
        target.dataset = write_colour_dataset(directory / "pool", 12, seed=1, frames_per_video=2)
        target.admin.upload_cases(zip_directory(target.dataset, directory / "pool.zip"))
        target.cases = list(target.admin.list_cases())
        yield target


def test_frames_are_upright_cases_of_their_video(target, tmp_path):
    assert {(case.size, case.has_spacing, case.left_out) for case in target.cases} == {
        ((WIDTH, HEIGHT, 1), False, None)
    }
    assert sorted(case.patient for case in target.cases) == sorted(2 * [f"video{n}" for n in range(6)])
    case = target.cases[0]
    with Image.open(target.dataset / "images" / f"{case.name}.jpg") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert np.array_equal(read_png(target.admin.download_image(case.id, tmp_path)), expected)


def test_selection_annotation_adaptation_and_export(target, tmp_path):
    target.run_job(Select(share=0.5))
    items = list(target.admin.list_queue_items())
    assert len({item.case_name.split("_")[0] for item in items}) == len(items) == 6
    draft = target.admin.download_draft(items[0].id, tmp_path)
    assert draft.suffix == ".png" and read_png(draft).shape == (HEIGHT, WIDTH)
    for item in items:
        mask_path = target.dataset / "labels" / f"{item.case_name}.png"
        annotation = target.admin.submit_contour(item.id, mask_path)
    exported = target.admin.download_annotation(annotation.id, tmp_path)
    assert np.array_equal(read_png(exported), 255 * read_png(mask_path))

    model_id = target.run_job(Adapt(steps=2))["id"]
    prediction_ids = target.run_job(Predict(model=model_id))["predictions"]
    for case in target.cases:
        path = target.admin.download_prediction(prediction_ids[case.id], tmp_path / "out", stem=case.name)
    assert evaluate_paths(tmp_path / "out", target.dataset).mean.dice > 0.5
    assert [prediction.volumes_ml for prediction in target.admin.list_predictions(model=model_id)] == [
        {}
    ] * 12
    with pytest.raises(InvalidInputError, match="model's output"):
        target.admin.add_annotation(case.id, path)
    for file_format in "rtstruct", "seg":
        with pytest.raises(InvalidInputError, match="this case is a 2D image"):
            target.admin.download_prediction(prediction_ids[case.id], tmp_path, file_format)
    with open_signed_in_client(target, "Ad Min", "admin") as admin:
        for url in f"/cases/{items[0].case_id}", "/effort", f"/models/{model_id}":
            page = admin.get(url).raise_for_status().text
            assert " mm<" not in page and " ml<" not in page
