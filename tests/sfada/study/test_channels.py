import shutil
from dataclasses import replace

import pytest

from sfada.demo.inputs import prepare_inputs
from sfada.study.cohorts import read_cohorts
from sfada.study.runner import run_study
from tests.support.imaging.studies import convert_to_channels


@pytest.fixture
def channel_study(study, tmp_path):
    source, target = (
        convert_to_channels(shutil.copytree(directory, tmp_path / directory.name), ["T1", "T1c", "T2"])
        for directory in (study.source, study.target)
    )
    return replace(study, source=source, target=target)


def test_single_channel_is_used_at_both_sites(channel_study):
    cohorts = read_cohorts(channel_study.source, channel_study.target, 1, channel_study.context, ["T2"])
    for case in cohorts.source[0].labelled, cohorts.folds[0].test[0].labelled:
        assert (case.channel_names, case.load_image().shape) == (("T2",), (1, *case.shape))


def test_target_channels_give_separate_result(channel_study):
    for target_channels in (), ("T1", "T2"):
        run_study(replace(channel_study, target_channels=target_channels), lambda _: None)
    assert len(list((channel_study.output_directory / "runs" / "source").glob("*.json"))) == 2


def test_demo_imports_requested_channels(channel_study, tmp_path):
    inputs = prepare_inputs(
        channel_study.source, channel_study.target, 0.2, 0, 2, tmp_path / "demo", ["T2", "T1c"], ["T1c"]
    )
    assert (inputs.source.channel_names, inputs.target.channel_names) == (("T2", "T1c"), ("T1c",))
