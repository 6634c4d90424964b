from dataclasses import replace

import numpy as np
import pytest

from shared.learning.adaptation import contrast
from shared.learning.adaptation.contrast import Calibration, calibrate_contrast, set_input_exponent
from shared.learning.config.plan import Model, PostprocessingRule
from shared.learning.data.preprocess import prepare_image
from shared.learning.inference.segmenter import Segmenter
from tests.support.learning_cases import PLAN, create_phantom

SINGLE_LESION_PLAN = replace(PLAN, postprocessing=(PostprocessingRule(smoothing_mm=2.5),))
CONFIDENCE_RATIOS = {1.0: 0.4, 0.75: 0.5, 0.55: 0.6, 0.4: 0.5}


def test_input_exponent_equals_exponentiating_the_image(source):
    case = create_phantom(20)
    slices = prepare_image(case.load_image(), case.spacing, source.model.plan).astype(np.float32)
    actual = Segmenter(set_input_exponent(source.model, 0.5)).compute_raw_probabilities(slices, case.spacing)
    expected, unadjusted = (
        Segmenter(source.model).compute_raw_probabilities(image, case.spacing)
        for image in (slices**0.5, slices)
    )
    assert np.abs(actual - expected).mean() < np.abs(actual - unadjusted).mean() / 5


@pytest.mark.parametrize(
    ("plan", "ratios", "lesion_counts", "expected_exponent"),
    [
        (PLAN, {}, {}, 0.55),
        (PLAN, {0.75: 0.3}, {}, 1.0),
        (PLAN, {0.75: 0.41, 0.55: 0.3}, {}, 1.0),
        (PLAN, {}, {0.55: 9}, 0.75),
        (SINGLE_LESION_PLAN, {}, {0.55: 9}, 0.55),
        (replace(PLAN, intensity="z-score"), {}, {}, 1.0),
    ],
    ids=["peak", "no-gain", "small-gain", "lost-lesion", "single-lesion", "z-score"],
)
def test_search_selects_exponent(monkeypatch, context, plan, ratios, lesion_counts, expected_exponent):
    def measure_exponent(model, exponent, *_):
        return Calibration(
            model, exponent, (CONFIDENCE_RATIOS | ratios)[exponent], lesion_counts.get(exponent, 10), 5
        )

    monkeypatch.setattr(contrast, "_measure_exponent", measure_exponent)
    assert calibrate_contrast(Model(plan, {}), [], context).exponent == expected_exponent


def test_search_rejects_exponent_that_erases_a_whole_tumour(monkeypatch, context):
    def measure_exponent(model, exponent, *_):
        case_count = 4 if exponent < 0.7 else 5
        return Calibration(model, exponent, CONFIDENCE_RATIOS[exponent], case_count, case_count)

    monkeypatch.setattr(contrast, "_measure_exponent", measure_exponent)
    assert calibrate_contrast(Model(SINGLE_LESION_PLAN, {}), [], context).exponent == 0.75
