import subprocess
import sys
from typing import get_args

import numpy as np

from shared.learning.config.options import HealStep
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.heal.pipeline import HealPostprocessor, attach_heal_postprocessor
from shared.learning.inference.segmenter import Segmenter
from tests.support.learning_cases import SPACING, create_phantom

ALL_STEPS = get_args(HealStep)
CASE = create_phantom(60)


def predict_labels(model):
    return Segmenter(model, "cpu").predict_labels(CASE.load_image(), SPACING)


def test_heal_without_steps_leaves_prediction_unchanged(source, trained_generator):
    assert np.array_equal(
        predict_labels(attach_heal_postprocessor(source.model, (), trained_generator.generator, "cpu")),
        predict_labels(source.model),
    )


def test_heal_without_generator_only_removes_voxels(source):
    corrected, baseline = (
        predict_labels(attach_heal_postprocessor(source.model, ALL_STEPS, None, "cpu")),
        predict_labels(source.model),
    )
    assert np.array_equal(
        corrected, predict_labels(attach_heal_postprocessor(source.model, ("entropy", "nig"), None, "cpu"))
    )
    assert 0 < corrected.sum() < baseline.sum() and not corrected[baseline == 0].any()


def test_heal_with_generator_is_deterministic_and_differs_from_filters(source, trained_generator):
    model = attach_heal_postprocessor(source.model, ALL_STEPS, trained_generator.generator, "cpu")
    corrected = predict_labels(model)
    assert compute_dice(corrected > 0, CASE.load_labels() > 0) > 0.5 and np.array_equal(
        corrected, predict_labels(model)
    )
    assert not np.array_equal(
        corrected, predict_labels(attach_heal_postprocessor(source.model, ALL_STEPS, None, "cpu"))
    )


def test_heal_leaves_empty_prediction_empty(source, trained_generator):
    probabilities = np.zeros((3, 2, 32, 32), dtype=np.float32)
    probabilities[:, 0] = 1
    correction = attach_heal_postprocessor(
        source.model, ALL_STEPS, trained_generator.generator, "cpu"
    ).correction
    assert np.array_equal(
        correction(np.ones((3, 32, 32)), probabilities, probabilities, lambda _: probabilities, list),
        probabilities,
    )


def test_entropy_filter_uses_probabilities_before_postprocessing():
    def create_probabilities(*tumour):
        return np.array([1 - np.array(tumour), tumour], np.float32)[None, :, None]

    raw, smoothed = create_probabilities(0.99, 0.7, 0.01), create_probabilities(0.7, 0.99, 0.6)
    corrected = HealPostprocessor(frozenset({"entropy"}), None, ())(None, raw, smoothed, None, list)
    assert corrected[0, 1, 0].tolist() == [1, 0, 0]


def test_workers_and_study_import_without_heal_extra():
    block_imports = "import sys; sys.modules.update(diffusers=None, skimage=None)"
    import_modules = (
        "import sfada.study.runner; from sfada.server.launcher import SITE_CLASSES; "
        "from shared.service.worker import load_handlers; list(map(load_handlers, SITE_CLASSES.values()))"
    )
    subprocess.run([sys.executable, "-c", f"{block_imports}; {import_modules}"], check=True)
