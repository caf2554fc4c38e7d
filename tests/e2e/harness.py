"""Runs the built program as a user would."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("MILLRACE_PROGRAM", ROOT / "build/bin/millrace"))
GPU_DEVICES = ["vulkan0", "opencl0", "webgpu0", "kompute0"]
DEVICES = ["cpu", *GPU_DEVICES]
# A sanitizer's own time and memory hide the program's, so bounds on those hold only without one.
SANITIZED = "MILLRACE_SANITIZER" in os.environ
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason: str) -> NoReturn:
    """Skip the test, except in CI, which must install all that the tests need."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def on_every_device(*always: str) -> list[Any]:
    """Parameters for a slow test, which runs on the devices not named only with `-m exhaustive`."""
    return [pytest.param(name, marks=[] if name in always else [pytest.mark.exhaustive]) for name in DEVICES]


@dataclass(frozen=True)
class Millrace:
    path: Path

    def attempt(
        self, *arguments: object, stdin: str | bytes = b"", env: dict[str, str] | None = None, timeout: float = 600
    ) -> subprocess.CompletedProcess[str]:
        """Run with `env` added to the environment. The output is decoded strictly, with its line ends untouched."""
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            env=os.environ | (env or {}),
            capture_output=True,
            timeout=timeout,
        )
        return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())

    def __call__(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a command that must succeed."""
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done

    def json(self, *arguments: object, **options: Any) -> Any:
        return json.loads(self(*arguments, **options).stdout)

    def error(self, *arguments: object, status: int = 1, **options: Any) -> str:
        """Run a command that must end on exactly one error line, and return that line."""
        done = self.attempt(*arguments, **options)
        assert done.returncode == status, done.stderr
        lines = done.stderr.splitlines()
        assert [line for line in lines if line.startswith("millrace: error: ")] == lines[-1:] != []
        return lines[-1]
