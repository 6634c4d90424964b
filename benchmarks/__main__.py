"""Run the default or named benchmarks, and write bench.json. A ratio above 1 favours sfada."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.support.timing import print_row

DEFAULT_BENCHMARKS = ("network", "surface_metrics", "dicom_import", "contouring", "routing")

FULL_BENCHMARKS = (
    *DEFAULT_BENCHMARKS,
    "adapt_job",
    "label_memory",
    "click_latency",
    "without_bf16",
    "pool",
    "accuracy",
)

names = FULL_BENCHMARKS if sys.argv[1:] == ["--full"] else sys.argv[1:] or DEFAULT_BENCHMARKS
rows = []
for name in names:
    for row in importlib.import_module(f"benchmarks.{name}").run_benchmark():
        print_row(row)
        rows.append(row)
        Path("bench.json").write_text(json.dumps(rows, indent=2))
