"""Every public Python name. An entry may be added, and a signature may gain optional arguments. Nothing may go."""

import inspect
import re
from functools import cache

import pytest
from harness import ROOT, SMALL, Parts

import rltrain
from rltrain import algorithms
from rltrain.callbacks.run import Run
from rltrain.policies.policy import Policy

ALGORITHMS = (
    "A2C BC CrossQ Distill DQN FlashSAC GAIL IQL PPO PQN QMIX QRDQN SAC SEAC SIL TD3 TD3BC TD7 TQC VDN "
    "OnPolicy OffPolicy"
)
# By owner. A name without brackets is an attribute.
MEMBERS = {
    "rltrain": [
        "train(*overrides, env=None, config=None, callback=None, callbacks=(), allow_changes=False, trust=False)",
        "load(run, at=None, *, device='cpu', trust=False)",
        "Callback",
    ],
    "rltrain.algorithms": [name + suffix for name in ALGORITHMS.split() for suffix in ("", "Settings")],
    "policy": [
        "act(observation, info=None, *, deterministic=None)",
        "act_batch(observations, info=None, *, deterministic=None)",
        "distribution(observation, info=None)",
        "value(observation, info=None)",
        "reset(done=None)",
    ],
    "callback": [
        *["on_start(run)", "on_rollout(run, rollout)", "on_evaluation(run, row)", "on_log(run, row)"],
        *["on_checkpoint(run, path)", "on_end(run)", "state_dict()", "load_state_dict(state)", "calls_envs"],
    ],
    "run": ["envs", "steps", "total_steps", "folder", "rank", "algorithm", "log(tag, value)", "stop()"],
    "run.envs": ["call(name, /, *arguments, **keywords)"],
    "algorithm": [
        *["__init__(settings, context)", "settings", "steps", "lr", "build_encoder()", "update(rollout)"],
        *["optimize(parameters, lr=None, **options)", "gradient_step(loss, optimizer, name='')"],
        *["schedule(name, span=1.0)", "noise(random, steps, num_envs)", "act(observation, state, noise)"],
        *["random", "spaces"],
    ],
    "algorithm.spaces": ["action_shape"],
    "algorithm.random": [
        "normal(*shape)",
        "uniform(*shape, device=None)",
        "integers(low, high, *shape, device=None)",
        "minibatches(count, size)",
    ],
    "on_policy": [
        *["build_networks()", "feature_size", "optimizer", "entropy_coef", "learning_reward(rollout)"],
        *["compute_advantages(rollout, reward)", "sequences(samples)", "minibatches(sequences)"],
        *["loss(sequences, indices)", "evaluate_minibatch(sequences, indices)", "mean(values, batch)"],
    ],
    "off_policy": [
        *["learn(batch, number)", "target_of(network, buffers='copy')", "update_targets()", "warming_up"],
        *["critic_loss(batch, noise)", "actor_loss(observation, noise)"],
    ],
    "off_policy.settings": ["takes_box", "takes_discrete"],
    "rollout": ["observation", "action", "reward", "terminated", "truncated", "done", "next_observation"],
    "samples": ["observation", "action", "log_prob", "value", "advantage", "target", "_replace"],
    "prediction": ["policy", "value", "features"],
    "prediction.policy": ["log_prob(action)", "entropy()"],
    "transitions": ["observation", "action", "reward", "discount", "next_observation", "weight"],
}
PUBLIC = {f"{owner}.{entry.partition('(')[0]}": entry for owner, entries in MEMBERS.items() for entry in entries}


@cache
def owners():
    ppo = Parts(f"{SMALL['ppo']} env=toy_envs:Counter")
    sac = Parts(f"{SMALL['sac']} env=toy_envs:Counter")
    sac.iterate(3)
    rollout = ppo.collect()
    samples = ppo.compute_advantages(rollout)
    prediction = ppo.algorithm.predict(samples)
    run = Run(ppo.algorithm, ppo.envs, ROOT, 1)
    return {
        "rltrain": rltrain,
        "rltrain.algorithms": algorithms,
        "policy": object.__new__(Policy),
        "callback": rltrain.Callback(),
        "run": run,
        "run.envs": run.envs,
        "algorithm": ppo.algorithm,
        "algorithm.spaces": ppo.algorithm.spaces,
        "algorithm.random": ppo.algorithm.random,
        "on_policy": ppo.algorithm,
        "off_policy": sac.algorithm,
        "off_policy.settings": sac.algorithm.settings,
        "rollout": rollout,
        "samples": samples,
        "prediction": prediction,
        "prediction.policy": prediction.policy,
        "transitions": sac.algorithm.gather(*sac.algorithm.replay.sample(2, sac.algorithm.random, 1.0)),
    }


def without_types(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("owner", MEMBERS)
def test_each_is_there_with_its_signature_and_its_reference_entry(owner):
    page = (ROOT / "docs" / "reference" / "python.md").read_text()
    for entry in MEMBERS[owner]:
        name, bracket, _ = entry.partition("(")
        member = getattr(owners()[owner], name)
        assert not bracket or name + without_types(member) == entry
        assert re.search(rf"[`.]{re.escape(name)}[`(.]", page) or name.removesuffix("Settings") in ALGORITHMS.split()
        assert owner != "rltrain.algorithms" or f"`{name.removesuffix('Settings')}`" in page


def test_nothing_else_is_offered():
    assert sorted(rltrain.__all__) == ["Callback", "load", "train"]
    assert sorted(algorithms.__all__) == sorted(MEMBERS["rltrain.algorithms"])
    assert sorted(name for name in vars(Policy) if name[0] != "_") == [
        "act",
        "act_batch",
        "distribution",
        "reset",
        "value",
    ]
