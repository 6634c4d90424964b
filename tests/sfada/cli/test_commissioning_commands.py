"""The commissioning commands, run against a target site with a worker."""

import json

from sfada.server import launcher
from tests.support.box_lesions import write_box_case
from tests.support.dicom_routing import install_threshold_model
from tests.support.in_process_site import run_cli
from tests.support.running_site import start_site


def test_import_evaluate_and_change_commissioning_set(tmp_path):
    with start_site("target", tmp_path) as target:

        def run_command(*arguments):
            return run_cli("target", *arguments, SFADA_URL=target.site.url, SFADA_TOKEN=target.site.token)

        with launcher.open_site(launcher.load_settings("target", target.site.data)) as site:
            model_id = install_threshold_model(site)
        for patient, true_width in ("1", 6), ("2", 12), ("3", 3):
            write_box_case(target.root / "reference" / patient, patient, true_width=true_width)
        run_command("import", "reference", "--commissioning")

        result = run_command("evaluate", "--out", tmp_path / "reports")
        assert f"{model_id}, GTV: Dice 0.778 on 3 patients; 3 of 3 lesions detected" in result.stderr
        evaluation_id = result.stdout.strip()
        assert sorted(path.name for path in (tmp_path / "reports").iterdir()) == [
            f"{evaluation_id}-report.html",
            f"{evaluation_id}-scores.csv",
        ]
        assert evaluation_id in run_command("evaluations").stdout
        assert json.loads(run_command("evaluation", evaluation_id, "--json").stdout)["patient_count"] == 3

        case_name = json.loads(run_command("commissioning", "--json").stdout)[0]["name"]
        run_command("remove-commissioning", case_name)
        assert case_name not in run_command("commissioning").stdout
        run_command("add-commissioning", case_name)
        assert case_name in run_command("commissioning").stdout

        run_command("predict", case_name)
        assert "unusual-image" in run_command("predictions", "--flagged").stdout
