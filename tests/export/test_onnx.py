"""Exported files give the checkpoint's actions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from harness import SMALL, slow, train
from toy_envs import SPACES, Leavers

import rltrain
from rltrain.envs.batched.fields import BatchCodec

STRICT = "env=toy_envs:Strict env.kwargs.action="


# Every kind of space, spread over the algorithms.
EXPORTS = {
    "a2c": f"{STRICT}multi env.kwargs.observation=nested",
    "ppo": f"{STRICT}box env.kwargs.observation=box wrappers=mujoco algo.squash=true algo.gsde=true",
    "sil": f"{STRICT}binary env.kwargs.observation=multi",
    "gail": f"{STRICT}matrix algo.demonstrations=shown",
    "c51": "env=toy_envs:Masked",
    "rainbow": f"{STRICT}offset env.kwargs.observation=chw",
    "td3": f"{STRICT}box env.kwargs.observation=hwc algo.noise=ou",
    "sac": f"{STRICT}box env.kwargs.observation=matrix",
    "ddpg": f"{STRICT}box network=lstm algo.noise=ou algo.batch_size=16",
    "qmix": "env=toy_envs:Leavers network=gru algo.batch_size=16",
    "seac": "env=toy_envs:Leavers network=lstm env.kwargs.continuous=true",
    "mappo": "env=toy_envs:Leavers network=gru algo.critic=state",
}


def as_feeds(name, value, types):
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: each for part, inner in parts for key, each in as_feeds(f"{name}.{part}", inner, types).items()}
    name = name.removeprefix("observation.") if name.endswith("action_mask") else name
    return {name: np.asarray(value, types[name])[None]}


@pytest.mark.parametrize(
    "algo",
    [slow(name) if name in ("sil", "gail", "td3", "sac", "seac", "ddpg", "a2c", "qmix") else name for name in EXPORTS],
)
def test_the_exported_file_gives_the_checkpoints_actions(algo, cli):
    if algo == "gail":
        train(f"{SMALL['a2c']} {STRICT}matrix total_steps=16 run_dir=teacher")
        cli("eval teacher record=shown")
    train(f"{SMALL[algo]} {EXPORTS[algo]} env.backend=sync total_steps=48 algo.lr=0.01 run_dir=r")
    result = cli("export r out=p.onnx")
    assert (result.code, result.err) == (0, "") and "No env wrappers are needed" in result.out

    session, policy = onnxruntime.InferenceSession("p.onnx"), rltrain.load("r")
    spaces, outputs = policy._spaces, [each.name for each in session.get_outputs()]
    types = {each.name: {"float": "float32"}.get(each.type[7:-1], each.type[7:-1]) for each in session.get_inputs()}
    state = {
        each.name: np.zeros((1, *each.shape[1:]), "f")
        for each in session.get_inputs()
        if each.name.startswith("state.")
    }
    prefixes = [""] if spaces.layout == "single" else ["a.", "b."]
    for space in spaces.observation_spaces:
        space.seed(0)
    for step in range(100):
        seen = [space.sample() for space in spaces.observation_spaces]
        if step % 10 == 0 and algo == "ppo":
            seen = [1e9 * seen[0]]
        feeds = {
            name: each
            for pair in zip(prefixes, seen)
            for name, each in as_feeds(f"{pair[0]}observation", pair[1], types).items()
        }
        found = dict(zip(outputs, session.run(None, feeds | state)))
        state = {name: found[f"next_{name}"] for name in state}
        expected = spaces.split(policy.act(seen[0] if len(seen) == 1 else dict(zip(Leavers.possible_agents, seen))))
        for prefix, space, action in zip(prefixes, spaces.action_spaces, expected):
            np.testing.assert_allclose(found[f"{prefix}action"][0], action, atol=1e-5)
            assert space.contains(found[f"{prefix}action"][0])


def test_an_export_runs_without_rltrain_and_names_the_wrappers_left_to_apply(cli):
    train(
        f"{SMALL['dqn']} {STRICT}offset env.kwargs.observation=box wrappers.frame_stack.frames=2 "
        "total_steps=16 run_dir=r"
    )
    assert "frame_stack(frames=2)" in cli("export r").out
    code = (
        "import sys; sys.modules['rltrain'] = sys.modules['torch'] = None; import numpy, onnxruntime; "
        "print(*onnxruntime.InferenceSession('r/policy.onnx').run(None, {'observation': numpy.ones((3, 2, 2))})[0])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [str(rltrain.load("r").act(np.ones((2, 2))))] * 3


def test_an_operation_may_have_the_name_of_an_output(cli):
    train(f"{SMALL['a2c']} {STRICT}box network=toy_networks:Centred total_steps=16 run_dir=r")
    assert "it matches the checkpoint" in cli("export r trust=true").out
    assert [each.name for each in onnxruntime.InferenceSession("r/policy.onnx").get_outputs()] == [
        "action",
        "mean",
        "std",
    ]


def test_an_export_that_disagrees_is_not_written(cli, monkeypatch):
    train(f"{SMALL['a2c']} {STRICT}box total_steps=16 run_dir=r")
    decode = BatchCodec.decode
    monkeypatch.setattr(BatchCodec, "decode", lambda *inputs: decode(*inputs) + 0.01)
    result = cli("export r")
    assert result.code == 1 and "disagrees" in result.err and not Path("r/policy.onnx").exists()


def test_other_peoples_runs_import_nothing_that_they_name(cli):
    Path("their_code.py").write_text("from toy_envs import Strict, Doubled\nfrom toy_networks import Small\n")
    line = f"{SMALL['a2c']} env=their_code:Strict wrappers.theirs._target_=their_code:Doubled total_steps=16"
    train(f"{line} run_dir=runs/plain")
    train(f"{line} network=their_code:Small run_dir=runs/custom")
    del sys.modules["their_code"]
    assert SPACES["offset"]().contains(rltrain.load("runs/plain").act(0))
    assert cli("export runs/plain").code == cli("report runs").code == 0
    assert "trust=true" in cli("export runs/custom").err and "their_code" not in sys.modules
    assert cli("export runs/custom trust=true").code == 0
