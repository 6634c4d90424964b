"""Download many predictions, continuing after a file that fails."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sfada.console import output
from shared.core.errors import InvalidInputError, SfadaError

if TYPE_CHECKING:
    from sfada.client.target import TargetClient


def download_predictions(
    client: TargetClient,
    prediction_ids_by_case: Mapping[str, str],
    output_directory: Path,
    file_format: str,
    file_stems_by_case: Mapping[str, str],
    split_nodes: bool = False,
) -> None:
    """Save each prediction, printing its path or error. Afterwards, raise if any download failed."""
    failure_count = 0
    for case_id, prediction_id in prediction_ids_by_case.items():
        file_stem = file_stems_by_case.get(case_id)
        try:
            path = client.download_prediction(
                prediction_id, output_directory, file_format, file_stem, split_nodes
            )
        except (SfadaError, OSError) as error:
            output.print_status(f"Not saved: {file_stem or case_id}: {error}")
            failure_count += 1
        else:
            print(path)
    if failure_count:
        raise InvalidInputError(
            f"{failure_count} of {len(prediction_ids_by_case)} predictions were not saved."
        )
