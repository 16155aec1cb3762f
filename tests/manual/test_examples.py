"""The examples run, and print what they claim."""

import json
import re

import numpy as np
import pytest

import torch_compat as tc
from tests.support.programs import ROOT, run, torchrun
from tests.torch_compat.samplers.each_sampler import interleave

pytestmark = pytest.mark.long


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern + r" ?(\d[\d.e+-]*)", text)]


def test_demo():
    printed = run("examples/demo.py")
    assert "16 batches" in printed
    assert numbers("over all words:", printed)[0] < 0.03


def test_particle_filter():
    printed = run("examples/particle_filter.py")
    (ratio,), (error,) = numbers("exact likelihood:", printed), numbers(r"\+-", printed)
    assert abs(ratio - 1) < 5 * error < 0.1


def test_balanced_training():
    shuffled, balanced = numbers("accuracy", run("examples/balanced_training.py"))
    assert balanced > shuffled + 0.1


def test_bernoulli_toy(tmp_path):
    rows = json.loads((ROOT / "tests/data/bernoulli_toy.json").read_text())
    columns = "unordered_baseline", "rloo"
    expected = [row[column] for column in columns for row in rows if row["k"] == 3]
    found = numbers(":", run("examples/bernoulli_toy.py", tmp_path / "plot.png", 3))
    np.testing.assert_allclose(found, expected, rtol=0.05)


def test_categorical_vae(tmp_path):
    printed = run("examples/categorical_vae.py", tmp_path / "plot.png", 4)
    assert max(numbers("loss", printed)) < 26  # from 44, untrained
    distinct, independent = numbers("variance", printed)
    assert distinct < independent


def test_a_killed_ddp_job_resumes_on_another_number_of_ranks(tmp_path):
    def trained_on(world, steps):
        logs = [(tmp_path / f"rank-{rank}-of-{world}.log").read_text() for rank in range(world)]
        rows = [[list(map(int, line.split())) for line in log.splitlines()] for log in logs]
        return interleave(
            [[x for step, *items in own if step in steps for x in items] for own in rows]
        )

    with pytest.raises(AssertionError, match="SIGKILL"):
        torchrun(2, "examples/ddp_resume.py", tmp_path, "--crash-at", 23)
    torchrun(3, "examples/ddp_resume.py", tmp_path)
    unbroken = tc.WeightedRandomSampler(np.arange(240) + 1, 240, seed=0)
    found = trained_on(2, range(21)) + trained_on(3, range(21, 99))
    # 160 items are left at the checkpoint, which three ranks pad to 162.
    first, second = list(unbroken), list(unbroken)
    assert found == first + second + second[:2]


def test_gillespie():
    printed = run("examples/gillespie.py")
    (exact, simulated), (error,) = numbers("mean:", printed), numbers(r"\+-", printed)
    assert abs(simulated - exact) < 5 * error < 0.2
    assert 30 < numbers("Died out:", printed)[0] < 70


def test_prioritized_replay():
    printed = run("examples/prioritized_replay.py")
    assert "unbroken one: True" in printed
    assert numbers("error:", printed)[0] < 0.03


def test_blackjax_filter():
    exact, filtered = numbers("likelihood:", run("examples/blackjax_filter.py"))
    assert abs(filtered - exact) < 0.5
