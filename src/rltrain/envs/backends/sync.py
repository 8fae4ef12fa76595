"""The `sync` backend: any env, stepped one copy after another in this process."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rltrain.envs.backends.sharing import ONE_COPY, copies_interfere
from rltrain.envs.building.construction import build_env
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.episode_info import InfoTally, agent_numbers, info_names
from rltrain.envs.factory import EnvFactory
from rltrain.envs.goals.recorder import GoalRecorder
from rltrain.envs.outside_state import OutsideState
from rltrain.envs.restore.calls import Call, CallLog, calls_at
from rltrain.envs.restore.fingerprint import fingerprint, first_difference
from rltrain.envs.restore.global_streams import GlobalStreams
from rltrain.envs.restore.history import ActionLog
from rltrain.envs.restore.lasting_state import read_state, write_state
from rltrain.envs.scripts.adapters import Scripted
from rltrain.envs.scripts.seats import ScriptedSeats, SeatScripts
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.envs.wrappers.layers import layers, methods
from rltrain.errors import InputError, RunError
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import global_randomness
from rltrain.system.programs import programs_end_at_exit
from rltrain.system.tracebacks import describe_error


class EnvCopy:
    """One copy of the env, with the log of its seeds, actions and calls that a resume replays."""

    def __init__(self, factory: EnvFactory, spaces: Spaces, index: int, render_mode: str | None) -> None:
        self.spaces = spaces
        self.index = index
        self.is_user_code = not factory.is_bundled
        self.streams = GlobalStreams(derive_seed(factory.seed, index))
        self.adapter = self.streams.call(partial(build_env, factory.for_copy(index)), render_mode)
        self.adapter.spaces = spaces
        if factory.script:
            self.adapter = self.streams.call(partial(Scripted, self.adapter, drives=factory.evaluating), factory.script)
        if factory.players:
            self.adapter = self.seats = ScriptedSeats(self.adapter, factory.players)
        self.factory = factory
        self.named_generators: set[str] = set()  # the global generators that its code names
        self.history = ActionLog(factory, 0, index)
        self.calls = CallLog(factory.replay_actions)
        self.reductions = factory.episode_info
        self.info_keys = factory.info_keys
        self.goals = GoalRecorder(self.adapter.env) if factory.records_goals else None
        self.progress_methods = methods(self.adapter.env, "set_progress")
        self.progress: tuple[int, int] | None = None
        self.latest_infos: list[Any] = []
        self.length = 0

    def set_progress(self, progress: tuple[int, int] | None) -> None:
        if progress is None or not self.progress_methods:
            return
        self.progress = progress
        self.history.record_progress(progress)
        self.streams.call(lambda arguments: [method(*arguments) for method in self.progress_methods], progress)

    def call(self, call: Call) -> Any:
        answer = self.make(call)
        self.calls.record(len(self.history.actions), call)
        return answer

    def make(self, call: Call) -> Any:
        return self.streams.call(call.make_on, self.adapter.env)

    def begin_episode(self, seed: int | None, out: Arrays, row: int) -> None:
        if seed is not None and self.factory.evaluating and self.history.reseeds:
            self.streams.reseed(seed)  # a new trial of the generators in each episode would be slow
        elif seed is not None:  # a resume replays from here
            self.calls.begin()
            self.state_at_seed = read_state(self.adapter.env)
            self.progress_at_seed = self.progress
            self.streams = GlobalStreams(seed, self.is_user_code, self.named_generators)
            self.outcomes = 0  # a checksum of the rewards and done flags since this reset
        self.length = 0
        self.tally = InfoTally(self.reductions)
        with programs_end_at_exit() if self.is_user_code else nullcontext():
            self.spaces.write(*self.streams.call(partial(self.adapter.reset, seed), self.history.options), out, row)
        if self.spaces.state_size:
            out["state"][row] = self.adapter.state()

    def advise(self) -> np.ndarray:
        assert isinstance(self.adapter, Scripted)
        return self.adapter.advise()

    def seat(self, scripts: SeatScripts) -> None:
        self.history.seatings[len(self.history.actions)] = list(scripts)
        self.seats.seat(scripts)

    def end_episode(self, infos: list[Any]) -> Episode:
        self.latest_infos = infos
        return Episode(self.index, *self.adapter.scores(), self.length, self.tally.result())

    def save(self) -> dict[str, Any]:
        return self.history.save() | {
            **self.calls.save(),
            "state_at_seed": self.state_at_seed,
            "progress_at_seed": self.progress_at_seed,
            "state": read_state(self.adapter.env),
            "outcomes": self.outcomes,
            "fingerprint": fingerprint(self.adapter.env),
        }

    def difference_from(self, saved: dict[str, Any]) -> str | None:
        if saved["fingerprint"] is None:  # nothing was recorded to compare with
            return None
        if name := first_difference(saved["fingerprint"], fingerprint(self.adapter.env)):
            return f"{name} is not as it was saved (state_dict and load_state_dict would keep it)"
        if self.outcomes != saved["outcomes"]:
            return "replaying the env's actions gave other rewards or endings"
        return None


class SyncEnvs(VectorEnv):
    def __init__(
        self, factory: EnvFactory, spaces: Spaces, indices: Sequence[int], render_mode: str | None = None
    ) -> None:
        self.factory = factory
        self.spaces = spaces = spaces.by_seat
        self.num_envs = len(indices)
        self.pack_outcome = struct.Struct(f"{3 * spaces.num_agents}d").pack
        self.copies: list[EnvCopy] = []
        try:
            for index in indices:
                self.copies.append(EnvCopy(factory, spaces, index, render_mode))
            self.outside = outside_state(factory, self.copies[0].adapter.env)
            for copy in self.copies:
                copy.named_generators = self.outside.generators
        except BaseException:
            self.close()  # the copies that were built may hold a lock or a port
            raise

    def reset(self, seed: int) -> Arrays:
        observation = self.spaces.blank(self.num_envs)
        for row, copy in enumerate(self.copies):
            copy.history = ActionLog(self.factory, seed, copy.index)
            _guarded(copy, copy.begin_episode, copy.history.seed, observation, row)
        return observation

    def step(self, actions: np.ndarray) -> Step:
        return self._step(self.copies, actions)

    def _step(self, copies: list[EnvCopy], actions: np.ndarray) -> Step:
        step = self._advance(copies, actions)
        has_ending = step.episodes or ("alive" in step.observation and (step.terminated | step.truncated).any())
        return self._begin_next(copies, step) if has_ending else step

    def _advance(self, copies: list[EnvCopy], actions: np.ndarray) -> Step:
        """Step each copy, and reset none. An observation is copied at once, since the env may reuse its array."""
        spaces = self.spaces
        shape = (len(copies), spaces.num_agents)
        seen = spaces.blank(len(copies))
        info = {key: np.empty(shape, np.float32) for key in self.factory.info_keys} if self.factory.info_keys else {}
        outcomes = []
        episodes = []
        for row, action in enumerate(spaces.decode(actions)):
            copy = copies[row]
            copy.history.record(actions[row])
            try:
                observations, rewards, ended, timed_out, infos, over = copy.streams.call(copy.adapter.step, action)
                copy.length += 1
                spaces.write(observations, infos, seen, row)
                if spaces.state_size:
                    seen["state"][row] = copy.adapter.state()
                outcomes.append(outcome := self.pack_outcome(*rewards, *ended, *timed_out))
                copy.outcomes = zlib.crc32(outcome, copy.outcomes)
                for key in self.factory.info_keys:
                    info[key][row] = agent_numbers(infos, key)
                    copy.latest_infos = infos
                if copy.goals:
                    copy.goals.write(info, shape, row)
                copy.tally.add(infos)
                if over:
                    episodes.append(copy.end_episode(infos))
            except (Exception, SystemExit) as error:
                raise _with_index(copy, error) from error
        table = np.ndarray((shape[0], 3, shape[1]), np.float64, b"".join(outcomes))
        reward = table[:, 0].astype(np.float32)
        return Step(seen, seen, reward, table[:, 1].astype(bool), table[:, 2].astype(bool), info, episodes)

    def _begin_next(self, copies: list[EnvCopy], step: Step) -> Step:
        """Give the step its own `observation`, after any resets and without the agents that have left."""
        next_observation = step.next_observation
        observation = {name: field.copy() for name, field in next_observation.items()}
        if "alive" in next_observation:
            # A truncated agent keeps its next observation for bootstrapping, but does not act again.
            joined = next_observation["alive"] & self._joined(copies, step)
            next_observation["alive"] &= ~step.terminated | joined
            observation["alive"] &= ~(step.terminated | step.truncated) | joined
        for episode in step.episodes:
            row = episode.env - copies[0].index
            fresh = self.spaces.blank(1)
            _guarded(copies[row], copies[row].begin_episode, copies[row].history.seed_for_reset(), fresh, 0)
            for name, field in fresh.items():
                observation[name][row] = field[0]
        return step._replace(observation=observation)

    def _joined(self, copies: list[EnvCopy], step: Step) -> np.ndarray:
        """Return which agents were absent for this step, and so count as terminated, but will act in the next."""
        staying = [[copy.adapter.acts_next(agent) for agent in self.spaces.agents] for copy in copies]
        return step.terminated & np.array(staying)

    def save(self) -> list[dict[str, Any]]:
        return [_guarded(copy, copy.save) for copy in self.copies]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        rows = []
        for copy, state in zip(self.copies, saved):
            copy.calls.repeat_earlier(state, copy.make)
            _guarded(copy, copy.set_progress, state["progress_at_seed"])
            _guarded(copy, write_state, copy.adapter.env, state["state_at_seed"])
            copy.history = ActionLog.at_last_seed(self.factory, state)
            observation = self.spaces.blank(1)
            _guarded(copy, copy.begin_episode, copy.history.seed, observation, 0)
            progress = state["progress"]
            for number, action in enumerate([*state["actions"], None]):
                for call in calls_at(state, number):
                    _guarded(copy, copy.call, call)
                if scripts := state.get("seatings", {}).get(number):
                    _guarded(copy, copy.seat, scripts)
                if action is not None:
                    _guarded(copy, copy.set_progress, progress.get(number))
                    if self.factory.script:  # a teacher's own state comes from seeing the same steps again
                        _guarded(copy, copy.advise)
                    observation = self._step([copy], action[None]).observation
            # Load the latest state too, since something other than the replayed steps may have changed it.
            _guarded(copy, write_state, copy.adapter.env, state.get("state", {}))
            rows.append(observation)
        differences = (copy.difference_from(state) for copy, state in zip(self.copies, saved))
        return Restored(concatenate(rows), next(filter(None, differences), None))

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:
        for copy, state in zip(self.copies, saved):
            copy.calls.repeat_all(state, copy.make)
            _guarded(copy, write_state, copy.adapter.env, state.get("state", {}))

    def info_names(self) -> list[str]:
        return sorted({name for copy in self.copies for info in copy.latest_infos for name in info_names(info)})

    def set_progress(self, step: int, total_steps: int) -> bool:
        wanted = bool(self.copies[0].progress_methods)
        for copy in self.copies if wanted else ():
            _guarded(copy, copy.set_progress, (step, total_steps))
        return wanted

    def ask_about_goals(self, method: str, *arguments: Any) -> Any:
        return _guarded(self.copies[0], getattr(self.copies[0].goals, method), *arguments)

    def scripted_action(self) -> np.ndarray:
        return np.array([_guarded(copy, copy.advise) for copy in self.copies])

    def seat_scripts(self, by_env: Mapping[int, SeatScripts]) -> None:
        for copy in self.copies:
            if copy.index in by_env:
                _guarded(copy, copy.seat, by_env[copy.index])

    def call_all(self, call: Call) -> list[Any]:
        return [_detached(_guarded(copy, copy.call, call)) for copy in self.copies]

    def fingerprints(self) -> list[dict[str, int]]:
        return [fingerprint(copy.adapter.env) for copy in self.copies]

    def close(self) -> None:
        with ExitStack() as stack:  # a copy that fails to close must not leave the others open
            for copy in reversed(self.copies):
                stack.callback(copy.adapter.env.close)


class SyncSource(EnvSource):
    backend = "sync"

    def describe(self) -> Spaces:
        factory = self.factory
        spaces = probe_spaces(factory)
        if factory.needs_sharing_trial and interfere_in_process(factory, spaces):
            raise InputError(
                f"the copies of {factory.id} share one world: they are one object, or keep their state in a module or "
                f"a library. Use env.backend={'async' if factory.evaluating else 'auto'}, which gives each a process "
                f"of its own. {ONE_COPY}"
            )
        return spaces

    def build(self, num_envs: int) -> VectorEnv:
        return SyncEnvs(self.factory, self.spaces, range(num_envs))


def outside_state(factory: EnvFactory, env: Any) -> OutsideState:
    """Return what the user's code in this copy, and the function that built it, reach outside the env."""
    if factory.is_bundled:
        return OutsideState([])
    return OutsideState([env, factory.given.source if factory.given else factory.entry_point()])


def interfere_in_process(factory: EnvFactory, spaces: Spaces) -> bool:
    """Return whether two copies in this process share one world. Real hardware is not stepped to find out."""
    factory = replace(factory, script=None, scenarios=())
    try:
        with (
            global_randomness(0),
            closing(SyncEnvs(factory, spaces, [0])) as first,
            closing(SyncEnvs(factory, spaces, [1])) as second,
        ):
            one, other = (list(layers(envs.copies[0].adapter.env))[-1] for envs in (first, second))
            return one is other or (not factory.is_hardware and copies_interfere(first, second))
    except Exception:  # training will hit the same error, and report it with the env's index
        return False


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _detached(answer: Any) -> Any:
    """Copy an env's answer where that is possible, as sending it from a worker does."""
    with suppress(Exception):
        return deepcopy(answer)
    return answer


def _guarded(copy: EnvCopy, method: Any, *arguments: Any) -> Any:
    """Call `method`, and add the copy's index to any error that it raises."""
    try:
        return method(*arguments)
    except (Exception, SystemExit) as error:
        raise _with_index(copy, error) from error


def _with_index(copy: EnvCopy, error: BaseException) -> Exception:
    options = copy.history.options
    name = f"env {copy.index}" + (f", in the scenario {options!r:.200}," if options else "")
    if isinstance(error, InputError):
        return InputError(f"{name.removesuffix(',')}: {error}")
    return RunError(f"{name} raised{describe_error(error)}")
