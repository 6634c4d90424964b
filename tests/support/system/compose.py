"""Compose files resolved by `docker compose config`, which needs no container engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

REPOSITORY_ROOT = Path(__file__).parents[3]
GPU_COMPOSE_FILE = "docker/compose.gpu.yml"


def find_compose_command():
    for command in ["docker-compose"], ["docker", "compose"]:
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            return command
    pytest.skip("Docker Compose is not installed")


def run_compose_config(profile, *override_files, **dotenv):
    """Run `compose config` in a temporary project directory whose .env file contains only `dotenv`."""
    files = [f"--file={REPOSITORY_ROOT / name}" for name in ("docker-compose.yml", *override_files)]
    with TemporaryDirectory() as directory:
        Path(directory, ".env").write_text("".join(f"{name}={value}\n" for name, value in dotenv.items()))
        options = [
            *files,
            f"--project-directory={directory}",
            *(f"--profile={name}" for name in profile.split()),
        ]
        return subprocess.run(
            [*find_compose_command(), *options, "config", "--format=json"],
            env={name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
            capture_output=True,
            text=True,
        )


def load_compose_config(profile, *override_files, **dotenv):
    result = run_compose_config(
        profile, *override_files, **{"SFADA_DATABASE_PASSWORD": "test-password", **dotenv}
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
