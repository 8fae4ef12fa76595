"""Tests a single env for faults that spoil training without raising an error, for `rltrain check`."""

import contextlib
import copy
import io
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.utils.env_checker import check_env

from rltrain.envs.adapters.base import Adapter, AdapterStep, AdapterWrapper, Options
from rltrain.envs.backends.sync import SyncEnvs, interfere_in_process
from rltrain.envs.building.construction import build_env
from rltrain.envs.factory import EnvFactory
from rltrain.envs.random_play import random_steps
from rltrain.envs.vector import Episode, Step
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import pick
from rltrain.spaces.sets import PaddedPart
from rltrain.system.imports import import_extra

MAX_STEPS = 12_000
MAX_SECONDS = 3.0
REPEATED_STEPS = 100
RESUME_TRIALS = 4
# Warnings of Gymnasium's and PettingZoo's checkers that do not matter to rltrain.
_HARMLESS = (
    "infinity|symmetric|render|from the unwrapped|not having a spec|actual type: <class '(list|numpy.nd)|"
    "not a NumPy array|probably should be|all zeros|We recommend|more than 3 dimensions|a single number"
)


class Finding(NamedTuple):
    topic: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str


@dataclass
class RandomRun:
    """The results of playing the env with random actions."""

    steps: int = 0
    seconds: float = 0.0
    episodes: list[Episode] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # the first message for each kind of fault


class _Inspector(AdapterWrapper):
    def __init__(self, inner: Adapter, run: RandomRun) -> None:
        super().__init__(inner)
        self.run = run
        self.previous: dict[tuple[int, str], np.ndarray] = {}

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        observations, infos = self.inner.reset(seed, options)
        self._inspect(observations)
        return observations, infos

    def step(self, actions: list[Any]) -> AdapterStep:
        start = time.perf_counter()
        step = self.inner.step(actions)
        self.run.seconds += time.perf_counter() - start
        self.run.steps += 1
        self._inspect(step.observations)
        if not np.isfinite(step.rewards).all():
            self._record_fault("finite", f"the reward is {step.rewards[0] if len(step.rewards) == 1 else step.rewards}")
        return step

    def _record_fault(self, kind: str, text: str) -> None:
        self.run.faults.setdefault(kind, f"{text} at step {self.run.steps}")

    def _inspect(self, observations: list[Any]) -> None:
        for agent, observation in enumerate(observations):
            for part in self.spaces.observations[agent] if observation is not None else []:
                if isinstance(part, PaddedPart):
                    if not all(np.isfinite(array).all() for array in part.arrays(observation)):
                        self._record_fault("finite", f"{part.name} holds a NaN or an infinity")
                    continue
                raw = pick(observation, part.path)
                space = part.space
                value = np.asarray(raw)
                if isinstance(raw, np.ndarray):
                    earlier = self.previous.get((agent, part.name))
                    if earlier is not None and np.shares_memory(earlier, raw):
                        self._record_fault("reuse", f"{part.name} is the same array as before")
                    self.previous[agent, part.name] = raw
                if not isinstance(space, gym_spaces.Box) or value.shape != space.shape:
                    continue
                if value.dtype != space.dtype:
                    self._record_fault("dtype", f"{part.name} is {value.dtype}, not {space.dtype},")
                if not np.isfinite(value).all():
                    self._record_fault("finite", f"{part.name} holds {value[~np.isfinite(value)].flat[0]}")
                elif (outside := (value < space.low) | (value > space.high)).any():
                    self._record_fault("bounds", f"{part.name} holds {value[outside].flat[0]:.4g}, outside its bounds,")


def same_steps(first: list[Step], second: list[Step]) -> bool:
    arrays = [
        [[*step.observation.values(), step.reward, step.terminated, step.truncated] for step in steps]
        for steps in (first, second)
    ]
    return all(np.array_equal(a, b, equal_nan=True) for pair in zip(*arrays) for a, b in zip(*pair))


def check_copy(factory: EnvFactory, spaces: Spaces) -> tuple[list[Finding], RandomRun]:
    run = run_randomly(factory, spaces)
    findings = [check_api(factory), *judge_run(run, spaces)]
    if factory.needs_sharing_trial:
        findings.append(check_sharing(factory, spaces))
    return [*findings, check_seeding(factory, spaces), check_resume(factory, spaces)], run


def check_sharing(factory: EnvFactory, spaces: Spaces) -> Finding:
    if interfere_in_process(factory, spaces):
        return Finding("copies", "warning", "they share one world, so training gives each a process of its own")
    return Finding("copies", "ok", "separate objects" if factory.is_hardware else "none disturbs another")


def check_api(factory: EnvFactory) -> Finding:
    with closing((adapter := build_env(factory)).env), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        test = "api_test" if adapter.spaces.takes_turns else "parallel_api_test"
        name = f"PettingZoo's {test}" if adapter.spaces.layout == "named" else "Gymnasium's check_env"
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                if adapter.spaces.layout == "named":
                    getattr(import_extra("pettingzoo.test", "multiagent"), test)(adapter.env, num_cycles=100)
                else:
                    check_env(adapter.env.unwrapped, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            # Gymnasium's checker rejects several agents and reused arrays, which rltrain supports, so this only warns.
            return Finding("API", "warning", f"{name}: {_one_line(error) or type(error).__name__}")
    remarks = [text for warning in caught if not re.search(_HARMLESS, text := _one_line(warning.message))]
    return Finding("API", "warning", f"{name}: {remarks[0]}") if remarks else Finding("API", "ok", f"passes {name}")


def _one_line(message: object) -> str:
    return " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", str(message)).split())[:200]


def run_randomly(factory: EnvFactory, spaces: Spaces) -> RandomRun:
    run = RandomRun()
    with closing(SyncEnvs(factory, spaces, [0])) as envs:
        envs.copies[0].adapter = _Inspector(envs.copies[0].adapter, run)
        for step in random_steps(envs, envs.reset(0), 0, MAX_STEPS, MAX_SECONDS):
            run.episodes += step.episodes
    return run


def judge_run(run: RandomRun, spaces: Spaces) -> Iterator[Finding]:
    for kind, topic, if_ok, remedy in (
        ("dtype", "dtypes", "as declared", "Cast it, or change the space."),
        ("bounds", "bounds", "observations stay within them", "Widen the space."),
        ("reuse", "arrays", "fresh at each step", "rltrain copies it, but wrappers may not: return a copy."),
        ("finite", "NaNs", "none", "Training stops at such a value."),
    ):
        verdict: Any = "ok" if kind not in run.faults else "failed" if kind == "finite" else "warning"
        yield Finding(topic, verdict, f"{run.faults[kind]}. {remedy}" if kind in run.faults else if_ok)
    yield judge_episodes(run, spaces, "Set env.max_episode_steps.")


def judge_episodes(run: RandomRun, spaces: Spaces, remedy: str) -> Finding:
    if run.episodes:
        length = np.mean([episode.length for episode in run.episodes])
        return Finding("episodes", "ok", f"{len(run.episodes)} ended, after {length:,.0f} steps on average")
    if spaces.time_limit:
        return Finding("episodes", "ok", f"none ended in {run.steps:,} steps, but there is a time limit")
    return Finding("episodes", "warning", f"none ended in {run.steps:,} steps. {remedy}")


def check_seeding(factory: EnvFactory, spaces: Spaces) -> Finding:
    runs = []
    for seed in (1, 1, 2):
        with closing(SyncEnvs(factory, spaces, [0])) as envs:
            runs.append(list(random_steps(envs, envs.reset(seed), 0, REPEATED_STEPS, MAX_SECONDS / 4)))
    if not same_steps(runs[0], runs[1]):
        remedy = "Call super().reset(seed=seed), and draw only from self.np_random."
        return Finding("seeding", "failed", f"the same seed and actions gave different steps. {remedy}")
    return Finding("seeding", "ok", "repeatable" + ("; the seed makes no difference" if same_steps(*runs[1:]) else ""))


def check_resume(factory: EnvFactory, spaces: Spaces) -> Finding:
    """Save and restore the env as a resume does, partway into a later episode, and compare the steps that follow."""
    if not factory.replay_actions:
        return Finding("resume", "warning", "not exact, since env.replay_actions is false")
    factory = replace(factory, reseed_every=1, step_cap=REPEATED_STEPS // 2)
    total = 0
    with contextlib.ExitStack() as open_envs:  # only one copy exists at a time, since two might share state
        envs = open_envs.enter_context(closing(SyncEnvs(factory, spaces, [0])))
        observation = envs.reset(3)
        for attempt in range(RESUME_TRIALS):
            steps = list(random_steps(envs, observation, attempt, REPEATED_STEPS + 3, MAX_SECONDS / 4))
            observation = steps[-1].observation
            saved = copy.deepcopy(envs.save())
            unbroken = list(random_steps(envs, observation, 9, 10, np.inf))
            open_envs.close()
            envs = open_envs.enter_context(closing(SyncEnvs(factory, spaces, [0])))
            restored, difference = envs.restore(saved)
            resumed = list(random_steps(envs, observation, 9, 10, np.inf))
            is_same = restored is not None and all(
                np.array_equal(restored[name], observation[name], True) for name in restored
            )
            if not (difference or (is_same and same_steps(unbroken, resumed))):
                difference = "something outlives reset(seed=...), or is not drawn from that seed"
            if difference:
                return Finding("resume", "warning", f"not exact: {difference}")
            observation = resumed[-1].observation
            total += len(steps) + len(resumed)
    return Finding("resume", "ok", f"exact at {RESUME_TRIALS} points within {total:,} steps; each resume checks again")
