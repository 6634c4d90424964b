"""A peer's process, which exchanges one JSON value per line with the benchmark."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# MONAI does not import with sfada's version of PyTorch, so `make bench` installs both here.
PEER_DIRECTORY = Path(sys.prefix) / "peers"
REPOSITORY_ROOT = Path(__file__).parents[2]


@contextmanager
def start_peer(module: str, *arguments: object) -> Iterator[Callable[..., object]]:
    """Run `benchmarks.peers.MODULE`, and yield a function that sends a request and returns the response."""
    command = [sys.executable, "-m", f"benchmarks.peers.{module}", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": f"{PEER_DIRECTORY}{os.pathsep}{REPOSITORY_ROOT}"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as process:

        def send_request(*request: object) -> object:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (response := process.stdout.readline()):
                raise RuntimeError(f"The peer {module} exited. `make bench` installs its packages.")
            return json.loads(response)

        yield send_request


def serve_requests(handler: Callable[..., object]) -> None:
    """Answer each request from standard input with the result of `handler`, until the input ends."""
    for line in sys.stdin:
        print(json.dumps(handler(*json.loads(line))), flush=True)
