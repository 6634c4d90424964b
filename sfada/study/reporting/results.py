"""The stored result of one run, and the CSV files that aggregate runs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sfada.evaluation.scores import CaseScore
from sfada.study.trial import Outcome
from shared.core.csv_output import format_csv
from shared.core.errors import InvalidInputError
from shared.core.filesystem import write_atomically

COST_COLUMNS = ("annotated_slices", "tumour_slices", "cases_opened", "seconds")
SCORE_COLUMNS = (
    *("method", "budget", "seed", "case", "label", "dice", "hd95_mm", "asd_mm", *COST_COLUMNS),
    *("lesion_count", "detected_lesion_count", "false_positive_count", "truth_ml", "predicted_ml"),
    *("surface_dice", "added_path_mm"),
)
RUN_COLUMNS = (
    "method",
    "budget",
    "seed",
    "fold",
    "pool_slices",
    *COST_COLUMNS,
    "outcome",
    "check_patients",
    "code",
    "correction_mm",
)


class Result(BaseModel, frozen=True):
    """The scores and annotation costs of one method at one budget, seed and fold."""

    method: str
    budget: float
    seed: int
    fold: int
    pool_slices: int
    annotated_slices: int
    tumour_slices: int
    cases_opened: int
    seconds: float
    outcome: Outcome
    check_patients: int
    code: str  # METHOD_CODE_DIGEST at the time of the run.
    scores: list[CaseScore]
    patients: dict[str, str]  # The patient ID for each scored case's name.
    correction_mm: float | None = None  # None in the result files of earlier versions.


def load_result(path: Path) -> Result:
    try:
        return Result.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InvalidInputError(f"{path} is not a valid result file. Delete it to repeat that run.") from None


def write_results(output_directory: Path, results: Sequence[Result]) -> None:
    """Write `runs.csv`, with one row per run, and `results.csv`, with one per run, case and label."""
    runs = [result.model_dump() for result in results]
    write_csv(output_directory / "runs.csv", RUN_COLUMNS, runs)
    scores = (run | score for run in runs for score in sorted(run["scores"], key=lambda row: row["case"]))
    write_csv(output_directory / "results.csv", SCORE_COLUMNS, scores)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    write_atomically(path, format_csv(columns, rows).encode())
