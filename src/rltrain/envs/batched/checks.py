"""Tests a batched simulator for `rltrain check`, without building a second one."""

import copy
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rltrain.envs import checks
from rltrain.envs.batched.simulator import Simulator
from rltrain.envs.batched.values import map_values, to_tensor
from rltrain.envs.batched.vector import REPLAYED_STEPS, BatchedEnvs
from rltrain.envs.checks import MAX_SECONDS, MAX_STEPS, REPEATED_STEPS, RESUME_TRIALS, Finding, RandomRun
from rltrain.envs.factory import EnvFactory
from rltrain.envs.random_play import random_steps
from rltrain.envs.vector import Step
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import global_randomness

# This many episode endings are enough to tell a pattern from chance.
ENDINGS_TO_JUDGE = 5


class _OnHost:
    """Wraps batched envs so that they take and return NumPy arrays, whatever their device."""

    def __init__(self, envs: BatchedEnvs) -> None:
        self.envs = envs
        self.spaces = envs.spaces

    def reset(self, seed: int) -> Any:
        self.observation = _to_host(self.envs.reset(seed))
        return self.observation

    def step(self, actions: np.ndarray) -> Step:
        *arrays, _, _ = self.envs.step(actions)
        step = Step._make([*map(_to_host, arrays), list(self.envs.tally.take()), None])
        self.envs.simulator.faults.raise_any()
        self.observation = step.observation
        return step

    def play(self, seed: int, steps: int, seconds: float = np.inf) -> list[Step]:
        return list(random_steps(self, self.observation, seed, steps, seconds))


def play_randomly(factory: EnvFactory, simulator: Simulator, spaces: Spaces) -> Iterator[Arrays]:
    """Reset the simulator, and yield the observations of all its envs under random actions."""
    host = _OnHost(BatchedEnvs(replace(factory, replay_actions=False), spaces, simulator))
    for step in random_steps(host, host.reset(0), 0, sys.maxsize, np.inf):
        yield step.observation


def _to_host(values: Any) -> Any:
    return map_values(lambda value: to_tensor(value).numpy(force=True), values)


def check_simulator(envs: BatchedEnvs) -> tuple[list[Finding], RandomRun]:
    host = _OnHost(envs)
    run = RandomRun()
    endings = zeros_after_ending = 0
    ended = np.zeros((envs.num_envs, 1), bool)
    is_dense = False
    times = []
    for step in random_steps(host, host.reset(0), 0, MAX_STEPS, MAX_SECONDS):
        times.append(time.perf_counter())
        run.steps += 1
        run.episodes += step.episodes
        for name, values in (step.next_observation | {"the reward": step.reward}).items():
            if not np.isfinite(values).all():
                run.faults.setdefault("finite", f"{name} is not finite at step {run.steps}")
        endings += ended.sum()
        zeros_after_ending += (ended & (step.reward == 0)).sum()
        is_dense |= bool((step.reward != 0).mean() > 0.9)
        ended = step.terminated | step.truncated
    run.seconds = float(np.median(np.diff(times))) * run.steps / envs.num_envs
    fault = run.faults.get("finite")
    findings = [
        Finding("NaNs", "failed" if fault else "ok", fault or "none"),
        checks.judge_episodes(run, envs.spaces, "It must keep its own time limit."),
    ]
    seems_next_step = is_dense and zeros_after_ending == endings >= ENDINGS_TO_JUDGE
    return [*findings, *_judge_resets(envs, seems_next_step), _check_seeding(host), _check_resume(host)], run


def _judge_resets(envs: BatchedEnvs, seems_next_step: bool) -> Iterator[Finding]:
    """`seems_next_step` says that nearly every step has a reward, but never the first step after an ending."""
    if envs.simulator.mode is AutoresetMode.SAME_STEP and seems_next_step:
        remedy = "If that step only resets, give it metadata = {'autoreset_mode': 'NextStep'}."
        yield Finding("resets", "warning", f"the step after an ending never pays. {remedy}")
    if envs.lost_final_observation:
        yield Finding("final observation", "warning", "lost at a time limit. Put them in info['final_obs'].")
    else:
        yield Finding("final observation", "ok", "none was lost")


def _check_seeding(host: _OnHost) -> Finding:
    if not host.envs.simulator.can_reset:
        return Finding("seeding", "ok", "not tried, since it has no reset")
    runs = []
    for _ in range(2):
        with global_randomness(1):
            host.reset(1)
            runs.append(host.play(0, REPEATED_STEPS, MAX_SECONDS / 4))
    if checks.same_steps(*runs):
        return Finding("seeding", "ok", "repeatable")
    return Finding("seeding", "warning", "the same seed for reset and the same actions gave different steps")


def _check_resume(host: _OnHost) -> Finding:
    """Save, take more steps to change whatever `state_dict` omits, restore, and compare the steps that follow."""
    envs = host.envs
    if not envs.keeps_history:
        return Finding("resume", "warning", f"not exact: {envs.restore(envs.save()).difference}")
    for attempt in range(RESUME_TRIALS):
        host.play(attempt, REPLAYED_STEPS + 3)
        saved = copy.deepcopy(envs.save())
        observation = host.observation
        unbroken = host.play(9, 10)
        _, difference = envs.restore(saved)
        host.observation = observation
        if difference or not checks.same_steps(unbroken, host.play(9, 10)):
            return Finding("resume", "warning", f"not exact: {difference or 'state_dict leaves something out'}")
    return Finding("resume", "ok", f"exact at {RESUME_TRIALS} points; each resume checks again")
