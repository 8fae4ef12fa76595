"""What every algorithm in conf/algo owes its users. A new one gets these tests by being there."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, Parts, assert_resumes_exactly, slow, train, weights_after_two_legs
from recipes import ALGORITHMS, FAMILIES, LEARNING, SMALL, demonstrate, first_fit, keys
from simulated_device import simulate
from toy_envs import Recall

import rltrain
from rltrain.collection.offline_collector import NoEnvs, OfflineCollector
from rltrain.export.raw_policy import RawPolicy
from rltrain.policies.policy import Policy
from rltrain.policies.trained import Trained

# One that is only another's YAML runs the same code, so it is left to the slow tests.
NAMES = [name if name == algo.kind else slow(name) for name, algo in ALGORITHMS.items()]
MEMORY = "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"
RECURRENT = [f"{name} {MEMORY}" for name in ("dqn", "qmix", "sac", "td3")]
TUNED = "algo.optimizer=adamw algo.lr_warmup_steps=24"
WITH_KEYS = {
    "ppo-frozen": f"ppo {TUNED} network.critic_hidden=[6] network.freeze=[actor_torso]",
    "crossq-frozen": f"crossq {TUNED} network.freeze=[critic]",
    "td3-sgd": "td3 algo.optimizer=torch.optim:SGD algo.optimizer_kwargs.momentum=0.9 algo.weight_decay=0.1",
    "rainbow-branches": "rainbow env=branch_envs:Dials",
}
WITH_MEMORY = [*NAMES, *(pytest.param(line, id=f"{line.split()[0]}-gru") for line in RECURRENT)]
WITH_MEMORY += [pytest.param(line, id=name) for name, line in WITH_KEYS.items()]


def small(case):
    name, _, options = case.partition(" ")
    if name == "td3bc":
        demonstrate(name, gym.make("Pendulum-v1", max_episode_steps=5), lambda seed, _: [seed % 2], episodes=10)
    else:
        demonstrate(name, gym.make("CartPole-v1", max_episode_steps=5), lambda seed, _: seed % 2, episodes=10)
    env = first_fit(name, "env=CartPole", "env=Pendulum", "env=toy_envs:Leavers")
    env = "" if "env=" in options else env
    line = f"{keys(name, SMALL)} {env} env.max_episode_steps=7 wrappers=mujoco eval.episodes=1"
    return f"{line} {options} network.hidden=[8]"


def test_every_algorithm_is_in_the_manual():
    manual = (ROOT / "docs" / "reference" / "algorithms.md").read_text()
    assert [name for name in ALGORITHMS if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_to_answer_a_cue(name):
    """The demonstrator is wrong one time in five."""
    answers = [[-1.0], [1.0]] if name == "td3bc" else [0, 1]
    shown = Recall(length=1, continuous=name == "td3bc")
    demonstrate(name, shown, lambda seed, cue: answers[int((cue[0] > 0) == (seed % 5 > 0))], episodes=50)
    cue = "env=toy_envs:Recall env.kwargs.length=1"
    env = first_fit(name, cue, f"{cue} env.kwargs.continuous=true", "env=toy_envs:Matches")
    steps = 200 if ALGORITHMS[name].is_offline else 800
    line = f"{keys(name, LEARNING)} {env} network.hidden=[32] total_steps={steps} eval.episodes=20"
    line += " algo.alpha=2.5" if name == "td3bc" else ""  # the shared value is for SAC's key of that name
    assert train(line)["eval_return"] > 0.8


@pytest.mark.parametrize("case", WITH_MEMORY)
def test_it_resumes_exactly_after_a_kill(case, capsys):
    assert_resumes_exactly(small(case), capsys, total=112, saved=64, killed=80)


@pytest.mark.parametrize("name", NAMES)
def test_its_policy_acts_on_a_batch_and_has_a_value_or_says_why_not(name):
    parts = Parts(f"{small(name)} env.num_envs=1")
    policy = Policy(Trained(parts.algorithm, parts.plan.settings, 0))
    observations, _ = parts.envs.copies[0].adapter.reset(0)
    observation = parts.algorithm.spaces.join(observations)
    assert str(policy.act_batch([observation])[0]) == str(policy.act(observation))
    if name == "bc" or parts.algorithm.spaces.state_size:
        with pytest.raises(ValueError, match=r"bc has no critic|reads the env's global state"):
            policy.value(observation)
    else:
        assert all(np.isfinite(each) for each in parts.algorithm.spaces.split(policy.value(observation)) if each)


def changes(line, compiled, guarded=False):
    parts = Parts(
        f"{line} env.num_envs=1 total_steps=100 algo.lr_schedule=linear algo.optimizer_eps=1e-4 compile={compiled}"
    )
    algorithm = parts.algorithm
    if guarded:
        algorithm.context.compiler.guard()
    if algorithm.settings.is_offline:
        parts.collector = OfflineCollector(algorithm, NoEnvs(algorithm.spaces), 0)
    before = torch.cat([tensor.flatten() for tensor in algorithm.state_dict().values()])
    metrics = parts.iterate(10)
    algorithm.context.compiler.check_guards()
    assert algorithm.context.compiler.failure is None and bool(algorithm.context.compiler.builder.count) == compiled
    after = torch.cat([tensor.flatten() for tensor in algorithm.state_dict().values()])
    return after - before, metrics


@pytest.mark.parametrize("generates_code", [False, slow(True)], ids=["traced", "compiled"])
@pytest.mark.parametrize("case", WITH_MEMORY)
def test_its_graphs_do_what_eager_code_does(case, generates_code, generate_code):
    if not generates_code:
        generate_code(lambda graph, _: lambda tensors: graph(*tensors))
    line = small(case)
    (eager, eager_metrics), (found, metrics) = changes(line, False), changes(line, True)
    torch.testing.assert_close(found, eager, atol=2e-5, rtol=1e-3)
    assert metrics == pytest.approx(eager_metrics, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    "case", [each if each in ("ppo", "sac") else slow(each) for each in [*ALGORITHMS, *RECURRENT, *WITH_KEYS.values()]]
)
def test_it_stays_compiled_under_the_guards_that_a_users_subclass_gets(case, only_tracing):
    if case == "gail" and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot follow requires_grad_, so the discriminator's loss is eager")
    line = small(case)
    (eager, eager_metrics), (found, metrics) = changes(line, False), changes(line, True, guarded=True)
    torch.testing.assert_close(found, eager, atol=2e-5, rtol=1e-3)
    assert metrics == pytest.approx(eager_metrics, rel=1e-3, abs=1e-4)


# Those that test_second_device.py has too are left to the slow tests.
ON_A_DEVICE = [slow(each) if isinstance(each, str) and each in FAMILIES else each for each in NAMES]
KEYS_ON_A_DEVICE = [*WITH_KEYS.values(), "dqn network=toy_networks:Backbone network.freeze=[backbone]"]


@pytest.mark.parametrize(
    "case", [*ON_A_DEVICE, *map(slow, RECURRENT[:-1]), RECURRENT[-1], *map(slow, KEYS_ON_A_DEVICE)]
)
def test_a_second_device_gives_the_cpus_weights(case):
    line = f"{small(case)} total_steps=48"
    assert simulate(weights_after_two_legs, f"{line} run_dir=device") == train(line)["weights_sha256"]


@pytest.mark.parametrize("writes_onnx", [False, slow(True)], ids=["module", "onnx"])
@pytest.mark.parametrize("case", WITH_MEMORY)
def test_it_loads_and_exports(case, writes_onnx, cli):
    train(f"{small(case)} total_steps=48 run_dir=r")
    policy = rltrain.load("r")
    exported = RawPolicy(policy._algorithm)
    spaces = policy._spaces
    inputs = exported.examples(1)
    seen = [inputs[f"{prefix}observation"].fill_(0.5)[0].numpy() for prefix in exported.prefixes]
    actions = spaces.split(policy.act(spaces.join(seen)))
    np.testing.assert_allclose([each[0] for each in exported(*inputs.values())[: len(seen)]], actions, atol=1e-6)
    assert all(map(lambda space, action: space.contains(action), spaces.action_spaces, actions))
    if writes_onnx:
        assert "it matches the checkpoint" in cli("export r").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo=tqc env=CartPole", "it takes bounded Box actions. These do: a2c, bc, c51"),
        ("algo=crossq env=CartPole", "it takes bounded Box actions"),
        ("algo=td7 env=toy_envs:Leavers", "it takes one agent"),
        ("algo=pqn env=Pendulum", "it takes Discrete, MultiDiscrete or MultiBinary"),
        ("algo=qrdqn env=Pendulum", "it takes Discrete, MultiDiscrete or MultiBinary"),
        ("algo=vdn env=CartPole", "it takes several agents"),
        (
            "algo=qmix env=toy_envs:Leavers env.kwargs.continuous=true",
            "it takes Discrete, MultiDiscrete or MultiBinary",
        ),
        ("algo=iql env=toy_envs:Strict env.kwargs.action=multi", "it takes bounded Box or Discrete actions"),
        ("algo=bc env=CartPole", "bc needs algo.demonstrations"),
        ("algo=td7 env=Pendulum network=gru", "td7 learns from single steps"),
        ("algo=crossq env=Pendulum network=gru", "crossq learns from single steps"),
        ("algo=pqn env=CartPole network=gru", "pqn learns from single steps"),
        ("algo=sac env=research_envs:Trail algo.her=true network=gru", "algo.her relabels single steps"),
        ("algo=dqn env=CartPole network=gru algo.buffer_size=100", "two sequences of each env, 232 steps"),
        ("algo=qrdqn env=CartPole algo.categorical=true", "For atoms, use c51"),
        ("algo=c51 env=CartPole algo.value_rescaling=true", "Use qrdqn"),
        ("algo=vdn env=toy_envs:Leavers algo.categorical=true", "algo.categorical is for one agent"),
        ("algo=tqc env=Pendulum algo.dropped_quantiles=25", "must be below algo.quantiles"),
        ("algo=crossq env=Pendulum algo.critic_hidden=[60000,60000]", "algo.critic_hidden=[60000, 60000] has more"),
    ],
)
def test_spaces_that_an_algorithm_does_not_support_are_refused(line, message, cli):
    result = cli(f"{line} env.backend=sync total_steps=1")
    assert result.code == 2 and message in " ".join(result.err.split())
