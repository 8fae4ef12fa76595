"""Ordinary envs are read as they are meant, or refused with the cause."""

import resource
import subprocess

import numpy as np
import onnxruntime
import pytest
from cue_envs import Mixed
from harness import COMMAND, SMALL, Parts, train

import rltrain
from rltrain.errors import InputError

LEARNER = "algo=ppo env.backend=sync env.num_envs=8 algo.horizon=20 algo.batch_size=80 algo.epochs=4 algo.gamma=0"
LEARNER += " algo.lr=3e-3 total_steps=1600 eval.episodes=4"
TINY = f"{SMALL['a2c']} env.backend=sync total_steps=32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "banner"),
    [
        ("env=cue_envs:Codes", "observation is a grid"),
        (
            "env=cue_envs:Heights +wrappers.normalize_observation={} algo.lr=3e-4 total_steps=800",
            "observation is a grid",
        ),
        ("env=cue_envs:Flags network=impala_cnn algo.lr=1e-3 total_steps=960", "observation is a grid"),
        ("env=cue_envs:Crossed env.num_agents=1", "(Discrete(2), Discrete(2)) ->"),
        ("env=cue_envs:Mission env.ignore_keys=[mission]", "observation.cue is a vector"),
        ("env=cue_envs:Mission env.ignore_keys=[mission] env.observation_kind.cue=grid", "observation.cue is a grid"),
        ("env=cue_envs:MaskMethod total_steps=160", ""),
        ("env=cue_envs:ListMask total_steps=160", ""),
    ],
)
def test_an_env_with_unusual_spaces_is_learned(line, banner, capsys):
    assert train(f"{LEARNER} {line}")["eval_return"] == 10
    assert banner in capsys.readouterr().out


@pytest.mark.slow
def test_a_masked_mixed_action_is_learned_loaded_and_exported_with_a_recurrent_network(cli):
    memory = "network=gru network.memory.size=16 network.memory.sequence_length=2"
    assert (
        train(f"{LEARNER} {memory} env=cue_envs:Mixed algo.initial_log_std=-1 total_steps=2560 run_dir=r")["score"] > 9
    )
    assert cli("export r").code == 0
    session = onnxruntime.InferenceSession("r/policy.onnx")
    for cue in (0, 1):
        seen = np.array([cue], np.float32)
        action = rltrain.load("r").act(seen, Mixed.mask)
        assert action["tool"] == 1 + cue and abs(action["force"][0] - 10 - 20 * cue) < 5
        feeds = {"observation": seen[None], "action_mask.tool": Mixed.mask["action_mask"]["tool"][None]}
        feeds |= {"state.actor": np.zeros((1, 1, 16), "f"), "state.previous_action": np.zeros((1, 1, 4), "f")}
        force, tool = session.run(["action.force", "action.tool"], feeds)
        assert tool == action["tool"] and force == pytest.approx(action["force"][None], abs=1e-4)
    with pytest.raises(InputError, match=r"sac does not fit.*These do: a2c, bc, distill, gail, ppo, sil"):
        train("algo=sac env=cue_envs:Mixed")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "env=cue_envs:Misdeclared env.kwargs.fault=dtype",
            "is float64, but its space is uint8",
        ),
        ("env=cue_envs:Misdeclared env.kwargs.fault=shape", "has the shape (12, 5), but its space has (5, 12)"),
        ("env=cue_envs:Mission", "observation.mission is a Text, which is not supported. Drop it with 'env.ignore"),
        (
            "env=cue_envs:Mission env.ignore_keys=[mision]",
            "names mision, but the observation has only these keys",
        ),
        ("env=cue_envs:Cue env.observation_kind=image", "too few axes"),
        ("env=cue_envs:Picky", "in __init__\n    assert size > 0"),
        ("network=toy_networks:Small network.kwargs.width=x", "in __init__\n    self.layer = nn.Linear("),
        ("env=cue_envs:Respawns env.kwargs.strict=true", "agent a has ended, but the env still wants its action"),
        ("eval.episodes=1e9", "eval.episodes"),
        ("wrappers.frame_stack.frames=1e9", "wrappers.frame_stack.frames"),
    ],
)
def test_an_unsupported_space_or_setting_is_named(line, message, cli):
    result = cli(f"{TINY} {line}")
    assert result.code == 2 and message in result.err and "rltrain/" not in result.err


def test_an_agent_that_rejoins_at_once_acts_again():
    rollout = Parts(f"{TINY} env=cue_envs:Respawns env.num_envs=1").collect(6)
    assert rollout.reward[:, 0, 0].tolist() == [1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("env=toy_envs:Film +wrappers.normalize_observation={}", "normalize_observation has no effect on images"),
        ("env=cue_envs:Cue env.timeout_seconds=1", "env.timeout_seconds has no effect"),
    ],
)
def test_what_would_do_nothing_or_be_misread_is_pointed_out(line, warning, cli):
    assert warning in cli(f"{TINY} network=mlp eval.episodes=0 {line}").out


@pytest.mark.slow
def test_a_buffer_past_the_address_space_is_refused():
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))

    line = "algo=sac env=Pendulum threads=1 algo.buffer_size=2e8"
    result = subprocess.run([*COMMAND, *line.split()], preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.endswith("Lower algo.buffer_size.\n")
