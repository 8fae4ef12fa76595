"""What the actor and the critic each read."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from harness import SMALL, Parts, assert_resumes_exactly, rows, settings, slow, train
from research_envs import Coin

import rltrain
from rltrain.config.keys import assign
from rltrain.errors import InputError
from rltrain.networks.factory import choose_keys
from rltrain.runs.folder import RunFolder
from rltrain.spaces.agents import Spaces

COIN = "env=research_envs:Coin env.backend=sync"
CUE = np.ones(1, np.float32)


@pytest.mark.parametrize(("keys", "explained"), [("", 1), ("network.critic_keys=[policy]", 0)])
def test_a_critic_predicts_a_privileged_coin_only_if_it_reads_that_key(keys, explained):
    line = "algo=ppo algo.horizon=16 algo.epochs=4 algo.lr=1e-2 network.hidden=[16] total_steps=1536 preset=plain"
    train(f"{line} {COIN} {keys} run_dir=r")
    assert rows("r")[-1]["train/explained_variance"] == pytest.approx(explained, abs=0.08)


@pytest.mark.parametrize(
    ("algo", "line"),
    [
        ("ppo", "network=lstm env.kwargs.continuous=true wrappers=mujoco"),
        ("a2c", "env.kwargs={continuous:true,picture:true}"),
        ("sac", "env.kwargs={continuous:true,picture:true} wrappers=mujoco"),
        ("td3", "env.kwargs.continuous=true"),
        ("dqn", ""),
    ],
)
def test_a_privileged_key_changes_no_action_and_a_loaded_policy_does_not_need_it(algo, line):
    train(f"{SMALL[algo]} {COIN} {line} total_steps=48 run_dir=r")
    env = Coin(picture="picture" in line)
    actions = [rltrain.load("r").act(seen) for seen in (env.see(1, 1), env.see(1, -1), {"policy": CUE})]
    assert actions[0] == actions[1] == actions[2]
    assert algo == "dqn" or rltrain.load("r").act({"policy": -CUE}) != actions[0]
    assert algo != "dqn" or rltrain.load("r")._algorithm.q.encoder.size == 1


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_an_actors_own_encoder_is_trained_and_its_critics_see_everything(algo):
    line = "network=toy_networks:Small env.kwargs.continuous=true"
    parts = Parts(f"{SMALL[algo]} {COIN} {line}")
    algorithm = parts.algorithm
    before = {name: tensor.clone() for name, tensor in algorithm.state_dict().items() if "actor_encoder" in name}
    parts.iterate(30)
    assert before and not any(algorithm.state_dict()[name].equal(tensor) for name, tensor in before.items())
    assert (algorithm.actor_encoder.inputs.shapes, algorithm.critics.encoder.inputs.shapes) == (
        {"vector": (1,)},
        {"vector": (2,)},
    )


def test_td3s_target_action_comes_from_the_target_of_the_actors_encoder():
    parts = Parts(f"{SMALL['td3']} {COIN} network=toy_networks:Small env.kwargs.continuous=true")
    parts.iterate(8)
    td3 = parts.algorithm
    batch = td3.gather(*td3.replay.sample(8, td3.random))._replace(discount=torch.ones(8))

    def loss_after_changing(encoder):
        for weight in encoder.parameters() if encoder else ():
            weight.data += 1
        return td3.critic_loss(batch, torch.zeros(8, 1))[0].item()

    assert (
        loss_after_changing(None)
        == loss_after_changing(td3.actor_encoder)
        != loss_after_changing(td3.target_actor_encoder)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", [f"{SMALL['ppo']} network=gru wrappers=mujoco", slow(SMALL["sac"])], ids=["ppo", "sac"]
)
def test_an_export_needs_only_the_actors_keys(line, cli):
    train(f"{line} {COIN} env.kwargs={{continuous:true,picture:true}} total_steps=32 run_dir=r")
    assert cli("export r").code == 0
    names = [each.name for each in onnxruntime.InferenceSession("r/policy.onnx").get_inputs()]
    assert [name for name in names if not name.startswith("state.")] == ["observation.policy"]


def test_it_resumes_exactly(capsys):
    assert_resumes_exactly(f"{SMALL['td3']} {COIN} network=toy_networks:Small env.kwargs.continuous=true", capsys)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("env.kwargs.actor=actor", ["actor"]),
        ("env.kwargs.actor=camera", ["camera"]),
        ("network.actor_keys=all", "all"),
        ("network.actor_keys=critic", ["critic"]),
    ],
)
def test_which_keys_the_actor_gets(line, keys):
    assert Parts(f"{SMALL['a2c']} {COIN} {line}").plan.settings.network.actor_keys == keys


def test_a_run_from_before_there_were_keys_goes_on_reading_all(cli):
    line = f"{SMALL['a2c']} {COIN} total_steps=32 run_dir=r"
    train(f"{line} network.actor_keys=all stop_at_step=1")
    config = RunFolder("r").config_file
    config.write_text("".join(text for text in config.read_text().splitlines(True) if "r_keys" not in text))
    assert train(line)["inexact_resumes"] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("network.actor_keys=[polcy]", "keys: critic, policy"),
        ("env=CartPole network.critic_keys=[x]", "names x, but the observation has no keys"),
        ("algo.share_torso=true", "can share no layer"),
    ],
)
def test_keys_that_cannot_work_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        train(f"{SMALL['a2c']} {COIN} {line}")


@pytest.mark.parametrize(("env", "size"), [("Codes", 3 * 3 * 32), ("Flags", 6 * 6 * 32)])
def test_a_small_grid_gets_the_small_convolutions(env, size):
    parts = Parts(f"env=cue_envs:{env} env.num_envs=1")
    network = parts.plan.settings.network
    assert (network.encoder, network.hidden) == ("small_cnn", [128])
    assert parts.algorithm.network.actor_torso.encoder.size == size


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["env.ignore_keys=[mission]", "wrappers.image._target_=minigrid.wrappers:ImgObsWrapper"]
)
def test_minigrid_is_read_as_a_grid_and_resumes_exactly(line, capsys):
    assert_resumes_exactly(f"{SMALL['ppo']} env=MiniGrid-DoorKey-5x5 eval.max_steps=5 env.backend=sync {line}", capsys)
    config = RunFolder("whole").read_config()
    assert (config["preset"], config["network"]["encoder"]) == ("ppo/minigrid", "small_cnn")


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["policy", "critic", "images"], ["images", "policy"]),
        (["state", "privileged_state"], ["state"]),
        (["actor_obs", "Critic_obs"], ["actor_obs"]),
        (["body.joints", "body.privileged", "lidar.near", "lidar.far"], ["body.joints", "lidar"]),
        (["critical_load", "speed"], "all"),
    ],
)
def test_the_actor_never_reads_a_privileged_key_unasked(names, keys):
    nested = {}
    for name in names:
        assign(nested, name, gym.spaces.Box(0, 1, (1,)))
    space = gym.spaces.Dict(
        {key: gym.spaces.Dict(each) if isinstance(each, dict) else each for key, each in nested.items()}
    )
    spaces = Spaces("single", ("agent_0",), (space,), (gym.spaces.Discrete(2),))
    assert choose_keys(settings("").network, spaces)["network.actor_keys"] == keys
