"""The brief run. `python -m tests.machine` is the long one, and replays what fails here.

TENSORREPLAY_WITHOUT takes the same features as its `--without`.
"""

import os
import random
import re
import shlex

import pytest
import torch

import tensorreplay as tr
from tensorreplay.schema.flatten import as_tensordict
from tests.machine import __main__ as long_run
from tests.machine import placing
from tests.machine.building import WORDS
from tests.machine.configurations import BRIEF, ON_AN_ACCELERATOR
from tests.machine.manners import MANNERS
from tests.machine.operations import OPERATIONS
from tests.machine.programs import steps_for
from tests.machine.selection import Selection
from tests.machine.world import Step, World, play

SELECTION = Selection(os.environ.get("TENSORREPLAY_WITHOUT", "").split())
DEFAULTS = {"small", "uniform", "default_writer"}
BACKBONE = ["fill", "extend", "sample", "remove_rows", "save", "extend", "load_into_live"]
BACKBONE += ["extend", "sample"]
"""Every program wraps around, removes rows, saves, loads, and writes on."""
LARGE = "atari|many|huge|giant"


def program(configuration, selection=SELECTION, others=15, seed=None):
    """Return the backbone, with other operations after its first sample."""
    dice = random.Random(seed or configuration)
    names = dice.sample(list(OPERATIONS), 4 if re.search(LARGE, configuration) else others)
    return steps_for([*BACKBONE[:3], *names, *BACKBONE[3:]], dice, configuration, selection)


@pytest.mark.parametrize("configuration", [each for each in BRIEF if SELECTION.allows(each)])
def test_a_buffer_agrees_with_its_twin(configuration):
    play(configuration, program(configuration))


@pytest.mark.parametrize(
    ("configuration", "float64"),
    [
        pytest.param(each, float64, id=each + ", no float64" * (not float64))
        for each in filter(SELECTION.allows, ON_AN_ACCELERATOR)
        for float64 in (True, False)
        if float64 or re.search("prioritized|softmax", each)
    ],
)
def test_a_buffer_agrees_with_its_twin_on_an_accelerator(accelerator, configuration, float64):
    steps = program(configuration, others=6, seed=f"{configuration} {float64}")
    if not (float64 and configuration.startswith("on_device ndim2")):  # Ctrl-C is slow to play.
        steps = [step._replace(manner=step.manner.replace("ctrl_c", "plain")) for step in steps]
    with placing.using(accelerator, float64=float64):
        play(configuration, steps)


RARE = {
    "counted global_seed prioritized split": "extend:991 extend:942:ctrl_c",
    "pair tiny(lazy_stack reservoir, listed reservoir same)": "fill:522 load_resized:976",
    "pair(ndim2 prioritized, same)": "fill:101 sample:858 resize:333 update_from_sample:320",
    "replacing_diversity": "add:198 extend:21 extend:825 add:955 extend:56 fill:785 extend:305",
    "diversity predicate fifo": "fill:1 remove_rows:2 set_key:1 set_key:5 extend:3 sample:4",
    "exact routed(plain, mix_in)": "fill:387 evaluate:906",
    "parts(tiny, episode_hindsight slice_epochs)": "fill:1 sample:3 sample:4",
    "transform windows": "fill:568 sample_keys:497 sample_keys:352",
    "generations interleaved predicate subgoals ragged": "extend:190 sample:229 remove_sample:397",
    "prefetch tiny": "fill:83 sample:189 remove_episode:389 fill:639 sample:345",
}
"""Programs that reach what the others seldom do."""


@pytest.mark.parametrize("configuration", [each for each in RARE if SELECTION.allows(each)])
def test_a_buffer_agrees_with_its_twin_in_rare_programs(configuration):
    play(configuration, list(map(Step.parse, RARE[configuration].split())))


def test_the_configurations_use_every_word():
    assert set(re.findall(r"\w+", " ".join(BRIEF + ON_AN_ACCELERATOR))) >= WORDS - DEFAULTS


def test_the_configurations_use_every_public_part():
    used = set()
    for configuration in BRIEF:
        world = World(configuration)
        for node, real in world.twin.beside(world.root):
            parts = [real]
            if not node.children:
                parts += [real.storage, real.sampler, real.writer]
                parts += [view.build(node.store) for view in (node.unit, *node.views)]
            used.update(kind for part in parts for kind in type(part).__mro__)
        world.close()
    public = [each for name in tr.__all__ if isinstance(each := getattr(tr, name), type)]
    parts = {
        each for each in public if issubclass(each, (tr.Storage, tr.Sampler, tr.Writer, tr.View))
    }
    composites = {
        tr.ReplayBufferEnsemble,
        tr.OfflineToOnlineReplayBuffer,
        tr.MultiAgentReplayBuffer,
    }
    within_ensembles = {tr.StorageEnsemble, tr.SamplerEnsemble, tr.WriterEnsemble}
    assert not (parts | composites) - within_ensembles - used


def test_the_programs_use_every_operation_and_manner():
    everything = Selection()
    steps = [step for configuration in BRIEF for step in program(configuration, everything)]
    assert {step.operation for step in steps} == OPERATIONS.keys()
    assert {step.manner for step in steps} == MANNERS.keys()


def test_a_lost_row_is_found_and_its_command_replays_it(monkeypatch):
    extend = tr.TensorDictReplayBuffer.extend
    steps = [Step("fill"), Step("sample", 1), Step("extend_oversized", 2), Step("sample", 3)]
    play("plain", steps)

    def losing_the_last(rb, data):
        data = as_tensordict(data, 1).contiguous()
        return extend(rb, torch.cat([data[:-1], data[:1]]) if len(rb) else data)

    monkeypatch.setattr(tr.TensorDictReplayBuffer, "extend", losing_the_last)
    with pytest.raises(AssertionError) as caught:
        play("plain", steps)
    command = caught.value.__notes__[-1].partition("python -m tests.machine")[2]
    with pytest.raises(AssertionError, match="The row should be"):
        long_run.main(shlex.split(command))
