import json

import pytest

from shared.core.errors import SfadaError
from shared.imaging.ingest.dataset_json import read_dataset_json
from shared.imaging.model.labels import Label


def parse_labels(tmp_path, text, encoding="utf-8"):
    (tmp_path / "dataset.json").write_text(text if isinstance(text, str) else json.dumps(text), encoding)
    dataset_json = read_dataset_json(tmp_path / "dataset.json")
    dataset_json.get_modality_and_sequence()
    return dataset_json.get_labels_and_regions()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "labels", ['{"background": 0, "Ödem": 2}', '{"Ödem": "2"}', '{"2": "Ödem"}', '{"Ödem": 2.0}']
)
def test_label_syntax_and_encoding_variants_give_same_labels(tmp_path, labels, encoding):
    assert parse_labels(tmp_path, f'{{"labels": {labels}, "regions": null}}', encoding) == (
        [Label("Ödem", 2)],
        {},
    )


def test_nnunet_regions_are_parsed_as_labels_and_regions(tmp_path):
    labels, regions = parse_labels(
        tmp_path, {"labels": {"background": 0, "whole": [1, 2, 3], "enhancing": 3}}
    )
    assert labels == [Label("label 1", 1), Label("label 2", 2), Label("enhancing", 3)]
    assert regions == {"whole": [1, 2, 3], "enhancing": [3]}


def test_aliases_are_assigned_to_their_label(tmp_path):
    labels, _ = parse_labels(tmp_path, {"labels": {"GTVp": 1}, "aliases": {"GTVp": ["primary"]}})
    assert labels == [Label("GTVp", 1, ("primary",))]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"labels": {"a": 1,}}', "not valid JSON.*line 1"),
        ('{"labels": {"a": NaN}}', "whole number"),
        ("[]", "one JSON object"),
        ('{"labels": {"a": 1, "a": 2}}', "twice"),
        ({"labels": {"a": 1, "b": 1}}, "share a name or a value"),
        ({"labels": {"a": 1.5}}, "whole number"),
        ({"labels": {"a": -1}}, "from 1 to 65535"),
        ({"labels": {"a": 1, "ignore": 2}}, "ignore"),
        ({"labels": {"background": 1}}, "value 0"),
        ({"labels": {"a": 1}, "regions": {"r": [1, 2]}}, 'region "r"'),
        ({"train": "a"}, '"train"'),
        ({"channel_names": {"0": "T1c", "1": "t1ce"}}, "different name"),
        ({"channel_names": {"0": "T1", "2": "T2"}}, "from 0 to 1"),
    ],
)
def test_invalid_content_error_names_cause(tmp_path, text, expected_message):
    with pytest.raises(SfadaError, match=expected_message):
        parse_labels(tmp_path, text)


def test_duplicate_key_in_different_case_is_rejected(tmp_path):
    with pytest.raises(SfadaError, match='"labels" twice'):
        parse_labels(tmp_path, {"labels": {"GTVp": 1}, "Labels": {"GTVn": 1}})
