"""A quick run of each example."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import crystals, denoise, digits, gpt2, language, photos, stereo, weather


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


def test_weather(run):
    errors = run(weather, 20)
    assert errors["model"] < errors["persistence"] < errors["climatology"]


def test_the_forecast_learns_nothing_from_its_target():
    data = weather.ocean()
    for target in 20, data.known + 3:
        kelvin = data.kelvin.copy()
        kelvin[target] = kelvin[max(target, data.known) :] = np.nan
        assert np.isfinite(dataclasses.replace(data, kelvin=kelvin).inputs(target)).all()


def test_crystals(run):
    errors = run(crystals, 500)
    assert errors["model"] < errors["Lennard-Jones"]
    assert errors["drift"] < 1


def test_language_on_a_small_random_model(tmp_path, capsys):
    model = gpt2.Model.random(2, 128, 50, 256)
    arrays = {f"h.{i}.{k}": x for i, own in enumerate(model.layers) for k, x in own.items()}
    safetensors.numpy.save_file(jax.device_get(model.outer | arrays), tmp_path / language.FILES[0])
    letters = {chr(97 + i): i for i in range(26)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(tmp_path / language.FILES[1]))
    found = language.main([f"--folder={tmp_path}", "--tokens=256", f"--picture={tmp_path}/a.png"])
    assert found["whole window", 256] == pytest.approx(found["dense", 256], rel=1e-4)
    assert found["top-k", 8] != found["dense", 256]
    assert "With a cache" in capsys.readouterr().out


def test_generating_with_a_cache_follows_the_whole_sequence():
    model, prompt = gpt2.Model.random(2, 64, 50, 32), np.arange(9)
    with jax.default_matmul_precision("highest"):
        written = language.generate(model, prompt, 12, 8, choices=1)
        whole, _ = language.logits(model, np.append(prompt, written), language.window, 8, False)
    np.testing.assert_array_equal(written, whole[8:-1].argmax(-1))


def test_language_says_what_it_could_not_fetch(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "examples.language"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Could not fetch model.safetensors of distilbert/distilgpt2" in done.stderr


def test_two_processes_reach_the_loss_of_one():
    def errors(processes):
        command = [
            "-m",
            "examples.split_grid",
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
