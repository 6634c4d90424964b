"""`sfada evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from sfada.console import output
from sfada.evaluation.scoring_options import DEFAULT_SCORING, ScoringOptions

MinLesionMl = Annotated[float, typer.Option(help="The smallest component that counts as a lesion.")]
ToleranceMm = Annotated[float, typer.Option(help="The tolerance of surface Dice and added path.")]


def evaluate_predictions(
    prediction: Annotated[Path, typer.Argument(help="A contour file, or a directory with one per case.")],
    truth: Annotated[Path, typer.Argument(help="A contour file, a directory of them, or a data set.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    min_lesion_ml: MinLesionMl = DEFAULT_SCORING.min_lesion_ml,
    tolerance_mm: ToleranceMm = DEFAULT_SCORING.tolerance_mm,
) -> None:
    """Score predicted contours against the truth: overlap, surface distances, lesions and volumes."""
    from sfada.evaluation.label_summary import summarise_labels
    from sfada.evaluation.scores import CaseScore, compute_mean_score, evaluate_paths, get_length_unit

    options = ScoringOptions(min_lesion_ml, tolerance_mm)
    evaluation = evaluate_paths(prediction, truth, options=options)
    unit = get_length_unit(evaluation.cases)
    for note in [*evaluation.notes, options.describe_thresholds(unit)]:
        output.print_status(note)
    if as_json:
        output.print_json(evaluation)
        return
    columns = [name for name in CaseScore.model_fields if unit == "mm" or not name.endswith("_ml")]
    output.print_table(evaluation.cases, " ".join(columns), as_json=False)
    labels = dict.fromkeys(score.label for score in evaluation.cases)
    means = [
        (
            f"Mean for {label}",
            compute_mean_score([score for score in evaluation.cases if score.label == label]),
        )
        for label in labels
        if len(labels) > 1
    ]
    print()
    for summary in summarise_labels(evaluation.cases):
        print(output.sanitise_text(f"{summary.label}: {summary.describe_detection()}"))
    for title, mean in [*means, ("Mean", evaluation.mean)]:
        line = f"{title} over {mean.cases} case{'s' * (mean.cases != 1)}: Dice {mean.dice:.3f}"
        if mean.hd95_mm is not None:
            line += f", HD95 {mean.hd95_mm:.2f} {unit}, ASD {mean.asd_mm:.2f} {unit}"
        if mean.undefined_distances:
            line += f" (distances undefined in {mean.undefined_distances} of {mean.scores} scores)"
        print(output.sanitise_text(line))
