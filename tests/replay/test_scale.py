import json

import pytest
from paths import TESTS
from programs import PlainRmm

from allotrace.analysis import Analysis
from allotrace.errors import UserError
from allotrace.replay import parse_spec, replay
from allotrace.replay.scale.growth import Growth
from allotrace.replay.scale.prediction import Scaler
from allotrace.trace.stacks import Frame
from allotrace.units import KIB, MIB

RUNS = TESTS / "data" / "scale"


def training(batch, steps=3, layers=20, workspaces=(), first_line=0, attention=0):
    """Weights, then steps that keep an activation in each layer. Some layers' kernels need a workspace."""
    story = PlainRmm()

    def take(size, line):
        return story.allocate(size, frames=[Frame("/app/train.py", first_line + line, "main")])

    for _ in range(layers):
        take(MIB, 1)
    for _ in range(steps):
        kept = []
        for layer in range(layers):
            if layer in workspaces:
                story.deallocate(take(3 * KIB, 2))
            kept.append(take(batch * (64 * KIB >> layer % 2) + 512, 2))
            kept += [take(attention * batch**2 + KIB * batch, 3)] if attention else []
        for block in reversed(kept):
            story.deallocate(block)
    for _ in range(15):
        story.deallocate(take(batch * KIB, 4))
    return Analysis(story.trace())


def predict(runs, at=None, mr=None, card=None):
    return Scaler(Growth(runs), mr and parse_spec(mr), card).predict(at)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({}, {}),
        ({"workspaces": (3, 7)}, {"workspaces": (4, 12)}),
        ({"steps": 24}, {"steps": 12}),
        ({"steps": 2}, {"steps": 14}),
    ],
    ids=["alike", "other kernels", "fewer steps", "more steps"],
)
def test_the_peak_at_another_size_is_exact(small, large):
    found = predict({8: training(8, **small), 16: training(16, **large)}, at=64)
    assert found.at.peak_live_bytes == training(64, steps=1).accounts.live().peak
    assert found.terms == (20 * (MIB + 512), 10 * 96 * KIB, 0)


def test_a_third_run_shows_quadratic_growth():
    runs = {size: training(size, steps=1, attention=256) for size in (8, 16, 24, 200)}
    truth = runs.pop(200).accounts.live().peak
    found = predict(runs, at=200)
    assert (found.at.peak_live_bytes, found.terms[2]) == (truth, 20 * 256)


def test_the_largest_size_fits_and_smaller_ones_that_do_not_are_named():
    found = predict({size: training(size, steps=1) for size in (8, 16)}, mr="torch", card=130 * MIB)

    def fits(size):
        return replay(training(size, steps=1), "torch", "model", device_memory=130 * MIB).ok

    assert fits(found.largest.size) and not fits(found.largest.size + 3)  # it keeps a margin
    assert all(not fits(size) for size in found.not_fitting[-3:])


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        (lambda: {8: training(8), 16: training(16, first_line=50)}, "different programs"),
        (lambda: {8: training(16), 16: training(8)}, "swapped"),
        (lambda: {8: training(8), 16: training(8)}, "same size"),
        (lambda: {8: training(8), 16: training(160)}, "do not grow with the sizes"),
    ],
)
def test_runs_that_do_not_go_together_are_refused(runs, cause):
    with pytest.raises(UserError, match=cause):
        Growth(runs())


# On an H100: `summary` of a recording at 64, and the largest batch that ran under a limit of 5 GiB.
@pytest.mark.parametrize(("model", "live", "largest"), [("gpt2", 5_155_710_544, 64), ("resnet50", 5_964_831_896, 57)])
def test_real_models_against_real_runs(allotrace, model, live, largest):
    runs = [f"{size}={RUNS}/{model}-{size}.arrow" for size in (8, 16)]
    found = json.loads(allotrace("scale", *runs, "--mr", "torch,max=5GiB", "--at", "64", "--json").stdout)
    assert (found["at"]["size"], found["at"]["peak_live_bytes"]) == (64, live)
    assert 0.96 * largest <= found["largest"] <= largest


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["8=gpt2-8", "16=gpt2-16", "--device-memory=1GiB"], 1, "No size fits"),
        (["8=gpt2-8", "16=resnet50-16"], 2, "different programs"),
        (["8=gpt2-8"], 2, "Give two"),
        (["8=gpt2-8", "8=gpt2-16"], 2, "size of its own"),
        (["a.arrow", "b.arrow"], 2, "N=TRACE"),
        (["8=gpt2-8", "16=../room/cupy_limit"], 2, "ran out of memory"),
    ],
)
def test_the_command_says_what_is_wrong(allotrace, arguments, status, words):
    arguments = [each.replace("=", f"={RUNS}/") + ".arrow" if each[0].isdigit() else each for each in arguments]
    done = allotrace("scale", *arguments)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True)
