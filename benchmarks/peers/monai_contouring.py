"""MONAI's file-to-file segmentation. The argument is the output directory."""

import sys
from pathlib import Path

import torch
from monai import transforms
from monai.data import MetaTensor

from benchmarks.network import count_gflop
from benchmarks.peers.monai_training import create_monai_network, enable_mixed_precision
from benchmarks.peers.process import serve_requests
from benchmarks.support.timing import measure_seconds


class MonaiPipeline:
    def __init__(self, directory: Path) -> None:
        self.network = create_monai_network().eval()
        self.preprocessing = transforms.Compose(
            [
                transforms.LoadImaged("image", ensure_channel_first=True),
                transforms.Orientationd("image", "RAS", labels=None),
                transforms.Spacingd("image", (1.0, 1.0, -1), dtype=torch.float32),
                transforms.NormalizeIntensityd("image"),
                transforms.DivisiblePadd("image", (16, 16, 1)),
            ]
        )
        self.postprocessing = transforms.Compose(
            [
                transforms.AsDiscreted("contour", argmax=True),
                transforms.Invertd("contour", self.preprocessing, "image", nearest_interp=True),
                transforms.SaveImaged(
                    "contour",
                    output_dir=directory / "monai",
                    output_dtype="uint8",
                    resample=False,
                    print_log=False,
                ),
            ]
        )

    def segment_file(self, file: Path) -> None:
        data = self.preprocessing({"image": file})
        slices = data["image"].as_tensor().permute(3, 0, 1, 2)
        with torch.no_grad(), enable_mixed_precision():
            batches = (chunk.contiguous(memory_format=torch.channels_last) for chunk in slices.split(8))
            logits = torch.cat([self.network(batch) for batch in batches]).float()
        self.postprocessing(
            data | {"contour": MetaTensor(logits.permute(1, 2, 3, 0)).copy_meta_from(data["image"])}
        )


if __name__ == "__main__":
    pipeline, measures = MonaiPipeline(Path(sys.argv[1])), {"seconds": measure_seconds, "gflop": count_gflop}
    serve_requests(lambda unit, file: measures[unit](lambda: pipeline.segment_file(Path(file))))
