"""nnU-Net's 2D configuration, trained for a given wall time.

Planning, preprocessing, augmentation, the loss and inference are nnU-Net's own. Its learning rate schedule
runs over the time limit instead of 1,000 epochs, and there are no validation passes.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from shared.learning.config.cases import Case, Floats, Labels, Spacing
from shared.learning.config.channels import match_channels
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Plan

DATASET_NAME = "Dataset001_Study"
CONFIGURATION = "2d"


@dataclass(frozen=True)
class TrainingOptions:
    seconds: float  # includes planning and preprocessing
    learning_rate: float = 0.01
    batch_size: int | None = None  # None uses the planner's


def train_nnunet(
    cases: Sequence[Case],
    plan: Plan,
    options: TrainingOptions,
    context: RunContext,
    initial_checkpoint: dict | None = None,
) -> nnUNetTrainer:
    """Train on the reviewed slices of `cases`, whose channels and class count are those of sfada's `plan`.

    Fine-tuning keeps the plans and all weights of `initial_checkpoint`, including the output layers. The
    last step starts before `options.seconds` have elapsed, but there is always at least one step.
    """
    deadline = time.monotonic() + options.seconds
    np.random.seed(context.seed)  # nnU-Net samples from the global generator
    torch.manual_seed(context.seed)
    with _create_workspace(context.cache_directory) as directory:
        raw_directory, preprocessed_directory = (
            directory / name / DATASET_NAME for name in ("nnUNet_raw", "nnUNet_preprocessed")
        )
        dataset_json = _write_raw_dataset(raw_directory, cases, plan)
        plans = initial_checkpoint["plans"] if initial_checkpoint else _create_plans()
        if options.batch_size:
            plans["configurations"][CONFIGURATION]["batch_size"] = options.batch_size
        _preprocess_cases(raw_directory, preprocessed_directory, PlansManager(plans), dataset_json)
        trainer = nnUNetTrainer(
            plans | {"continue_training": False},
            CONFIGURATION,
            "all",
            dataset_json,
            select_device(context.device),
        )
        trainer.initial_lr = options.learning_rate
        trainer.initialize()
        if initial_checkpoint:
            trainer.network.load_state_dict(initial_checkpoint["weights"])
        step_count = _train_until(trainer, deadline)
    print(f"nnU-Net ran {step_count} steps with a batch size of {trainer.batch_size}.", flush=True)
    return trainer


def create_checkpoint(trainer: nnUNetTrainer) -> dict:
    """Return the plans and weights of `trainer`, as `train_nnunet` takes them."""
    plans = json.loads(json.dumps(trainer.plans_manager.plans))  # only built-in types, for `torch.load`
    return {"plans": plans, "weights": trainer.network.state_dict()}


def create_predictor(trainer: nnUNetTrainer) -> nnUNetPredictor:
    """Return a predictor with nnU-Net's default sliding window and mirroring."""
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(device=trainer.device, allow_tqdm=False)
    predictor.manual_initialization(
        trainer.network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [trainer.network.state_dict()],
        trainer.dataset_json,
        type(trainer).__name__,
        trainer.inference_allowed_mirroring_axes,
    )
    return predictor


def predict_case(predictor: nnUNetPredictor, plan: Plan, case: Case) -> Labels:
    labels = predictor.predict_single_npy_array(_load_channels(case, plan), {"spacing": list(case.spacing)})
    return labels.astype(np.uint8)


@contextmanager
def _create_workspace(parent_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and set nnU-Net's path variables to its subdirectories."""
    os.environ.setdefault("nnUNet_n_proc_DA", "0")  # augment in this process
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        for name in "nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results":
            Path(directory, name).mkdir()
            os.environ[name] = str(Path(directory, name))
        yield Path(directory)


def _load_channels(case: Case, plan: Plan) -> Floats:
    """Return (channels, slices, rows, columns) in the order of `plan`, with zeros for a missing channel."""
    image = case.load_image().reshape(-1, *case.shape).astype(np.float32)
    indices = match_channels(case.channel_names, plan)
    return np.stack([np.zeros_like(image[0]) if index is None else image[index] for index in indices])


def _write_raw_dataset(directory: Path, cases: Sequence[Case], plan: Plan) -> dict:
    """Write `cases` in nnU-Net's layout, with its ignore label wherever the truth is unknown."""
    labels = {"background": 0} | {f"label{value}": value for value in range(1, plan.classes)}
    for case in cases:
        label_map = case.get_reviewed_labels()
        is_ignored = case.get_unknown_mask() | ~case.reviewed.all(axis=1)[:, None, None]
        if is_ignored.any():
            label_map[is_ignored] = labels["ignore"] = plan.classes
        _write_stack(directory / "labelsTr" / f"{case.key}.mha", label_map, case.spacing)
        for index, stack in enumerate(_load_channels(case, plan)):
            _write_stack(directory / "imagesTr" / f"{case.key}_{index:04}.mha", stack, case.spacing)
    dataset_json = {
        "channel_names": {str(index): "zscore" for index in range(plan.image_channel_count)},
        "labels": labels,
        "numTraining": len(cases),
        "file_ending": ".mha",
    }
    (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return dataset_json


def _write_stack(path: Path, stack: Floats | Labels, spacing: Spacing) -> None:
    image = sitk.GetImageFromArray(stack)
    image.SetSpacing(spacing[::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def _create_plans() -> dict:
    """Run nnU-Net's planner without transposition, so that its 2D slices are the annotated slices."""
    DatasetFingerprintExtractor(DATASET_NAME, num_processes=1).run()
    # The planner passes this variable to `torch.set_num_threads`, which rejects 0.
    with patch.dict(os.environ, nnUNet_n_proc_DA=str(torch.get_num_threads())):
        return ExperimentPlanner(DATASET_NAME, suppress_transpose=True).plan_experiment()


def _preprocess_cases(
    raw_directory: Path, preprocessed_directory: Path, plans: PlansManager, dataset_json: dict
) -> None:
    """Preprocess in this process, so that starting worker processes does not consume the time limit."""
    configuration = plans.get_configuration(CONFIGURATION)
    output_directory = preprocessed_directory / configuration.data_identifier
    output_directory.mkdir(parents=True)
    for label_path in (raw_directory / "labelsTr").iterdir():
        image_paths = sorted(map(str, (raw_directory / "imagesTr").glob(f"{label_path.stem}_*")))
        DefaultPreprocessor(verbose=False).run_case_save(
            str(output_directory / label_path.stem),
            image_paths,
            str(label_path),
            plans,
            configuration,
            dataset_json,
        )


def _train_until(trainer: nnUNetTrainer, deadline: float) -> int:
    """Train until `time.monotonic()` reaches `deadline`, and return the step count."""
    batches, _ = trainer.get_dataloaders()
    start_time, step_count, elapsed_fraction = time.monotonic(), 0, 0.0
    while True:
        trainer.lr_scheduler.step(elapsed_fraction * trainer.num_epochs)
        trainer.train_step(next(batches))
        step_count += 1
        if (current_time := time.monotonic()) >= deadline:
            return step_count
        elapsed_fraction = (current_time - start_time) / (deadline - start_time)
