"""A quick run of each example."""

import subprocess
import sys
from pathlib import Path

import pytest

from examples import denoise, digits, photos, stereo


@pytest.fixture
def run(tmp_path):
    def run(example, steps):
        picture = tmp_path / "picture.png"
        figures = example.main([f"--steps={steps}", f"--picture={picture}"])
        assert picture.read_bytes().startswith(b"\x89PNG")
        return figures

    return run


def test_denoise(run, monkeypatch):
    monkeypatch.setattr(denoise, "CPU_CROP", ((200, 340), (240, 400)))
    errors = run(denoise, 20)
    assert errors["model"] < 0.9 * errors["noisy"]


def test_stereo(run):
    errors = run(stereo, 10)
    assert errors["refined"] < 0.9 * errors["coarse"]


def test_photos(run):
    decibels = run(photos, 60)
    assert decibels["model"] > decibels["noisy"] + 1


def test_digits(run):
    assert run(digits, 80)["model"] > 0.4


def test_two_processes_reach_the_loss_of_one():
    def errors(processes):
        command = [
            "-m",
            "examples.weather",
            f"--processes={processes}",
            "--steps=25",
            "--timeout=200",
        ]
        done = subprocess.run(
            [sys.executable, *command],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert f"from {processes} processes" in done.stdout
        lines = [line.split() for line in done.stdout.splitlines() if line.startswith("  ")]
        return [float(line[-1]) for line in lines]

    unchanged, model = errors(2)
    assert model < unchanged
    assert [unchanged, model] == pytest.approx(errors(1), rel=1e-4)
