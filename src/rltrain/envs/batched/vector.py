"""Gives the runner the same transitions, whenever and however a simulator resets its envs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rltrain.envs.batched.episodes import EpisodeTally, LogTally
from rltrain.envs.batched.fields import BatchCodec, Fields, choose_rows
from rltrain.envs.batched.filming import Film
from rltrain.envs.batched.goal_recorder import BatchedGoalRecorder
from rltrain.envs.batched.recognition import close
from rltrain.envs.batched.scripted import BatchScript
from rltrain.envs.batched.simulator import Simulator, SimulatorStep
from rltrain.envs.batched.values import info_column, to_tensor
from rltrain.envs.episode_info import info_names
from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.calls import Call, CallLog, calls_at
from rltrain.envs.restore.fingerprint import fingerprint, first_difference
from rltrain.envs.restore.lasting_state import read_state, write_state
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.envs.wrappers.layers import methods
from rltrain.errors import InputError, RunError
from rltrain.seeding import derive_env_seed
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import MASK_KEY
from rltrain.system.global_random import get_states, seed_generators, set_states
from rltrain.system.tracebacks import describe_error

log = logging.getLogger("rltrain")

# A resume loads a state from up to this many steps before its checkpoint, and replays those steps. If the result
# differs from the checkpoint, state_dict has left something out.
REPLAYED_STEPS = 32
NO_STATE = "the simulator has no state_dict and load_state_dict"


@contextmanager
def guarded() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"the simulator raised{describe_error(error)}") from error


def has_state(simulator: Simulator) -> bool:
    return bool(methods(simulator.env, "state_dict") and methods(simulator.env, "load_state_dict"))


def with_mask(info: Mapping[str, Any], mask_methods: list[Any]) -> Mapping[str, Any]:
    return {MASK_KEY: mask_methods[0](), **info} if mask_methods else info


class BatchedEnvs(VectorEnv):
    """Adapts a simulator. In next-step autoreset mode, an env's reset step is idle: invalid, and marked terminated."""

    def __init__(self, factory: EnvFactory, spaces: Spaces, simulator: Simulator) -> None:
        """Wrap a simulator that has already been reset once."""
        self.factory = factory
        self.spaces = spaces
        self.simulator = simulator
        self.num_envs = simulator.num_envs
        self.tensor_device = simulator.tensor_device
        self.codec = BatchCodec(spaces, self.num_envs, simulator.tensor_device, simulator.faults)
        self.tally = EpisodeTally(
            self.num_envs, factory.episode_info, factory.step_cap, simulator.device, simulator.can_reset
        )
        self.log = LogTally()
        self.script = BatchScript(factory.script, self.codec) if factory.script else None
        self.goals = BatchedGoalRecorder(simulator, spaces) if factory.records_goals else None
        self.mask_methods = simulator.methods("action_masks") if spaces.masked else []
        self.progress_methods = simulator.methods("set_progress")
        self.progress: tuple[int, int] | None = None
        self.latest_info: Mapping[str, Any] = {}
        self.lost_final_observation = torch.zeros((), dtype=torch.bool, device=simulator.device)
        self.has_warned = factory.evaluating
        self.film: Film | None = None
        self.keeps_history = has_state(simulator) and factory.replay_actions
        self.actions: list[Tensor] = []
        self.progress_calls: dict[int, tuple[int, int]] = {}  # keyed by the number of actions before the call
        self.calls = CallLog(factory.replay_actions)
        self.initial_state = read_state(simulator.env) if factory.evaluating and has_state(simulator) else None

    def reset(self, seed: int) -> Any:
        with guarded():
            self._begin_afresh(derive_env_seed(seed))
            self._begin_history()
        return self._observation()

    def begin_round(self, seed: int, number: int) -> Any:
        """Reset all envs for the evaluation round with this number, and return their observation."""
        seed = derive_env_seed(seed, number)
        with guarded():
            if self.initial_state and not number:  # so that no evaluation depends on an earlier one
                write_state(self.simulator.env, self.initial_state)
                self._apply_progress(self.progress)
            seed_generators(seed)
            self._begin_afresh(seed, self.factory.scenario(number))
        return self._observation()

    def _begin_afresh(self, seed: int, options: dict[str, Any] | None = None) -> None:
        self._begin_episodes(seed, options)
        self.tally.steps.clear()

    def _begin_episodes(self, seed: int, options: dict[str, Any] | None = None) -> None:
        self.seed = seed
        self.fields = self._read(*self.simulator.reset(seed, options))
        self.is_idle = torch.zeros(self.num_envs, dtype=torch.bool, device=self.simulator.device)
        self.tally.begin(were_reset=self.simulator.can_reset or bool(self.initial_state))
        if self.script:
            self.script.restart(seed)

    def _read(self, observation: Any, info: Mapping[str, Any]) -> Fields:
        self.latest = observation, with_mask(info, self.mask_methods)
        return self.codec.read(*self.latest)

    def scripted_action(self) -> Tensor:
        assert self.script is not None
        return self.script.act(*self.latest, self.fields)[:, None]

    def _observation(self) -> Any:
        return self._to_step_arrays(self.fields)

    def _to_step_arrays(self, fields: Fields) -> Any:
        return {name: field.numpy() for name, field in fields.items()} if self.is_on_host else fields

    def step(self, actions: Any) -> Step:
        with guarded():
            if self.keeps_history and len(self.actions) >= REPLAYED_STEPS:
                self._begin_history()
            is_valid = ~self.is_idle if self.spaces.has_idle_steps else None
            outcome, next_fields, info = self._advance(to_tensor(actions, self.simulator.device)[:, 0], is_valid)
            if self.factory.evaluating and not self.is_on_host:  # in training, the collector checks whole rollouts
                self.codec.check_finite(self.fields | {"reward": outcome.reward})
            if self.tally.needs_reset():
                self._begin_episodes(derive_env_seed(self.seed))
                outcome = outcome._replace(truncated=~outcome.terminated)
        columns = {"reward": outcome.reward.float(), "terminated": outcome.terminated, "truncated": outcome.truncated}
        if is_valid is not None:
            columns |= {"valid": is_valid, "terminated": outcome.terminated | ~is_valid}
        return Step(
            observation=self._observation(),
            next_observation=self._to_step_arrays(next_fields),
            info=self._to_step_arrays({key: column[:, None] for key, column in info.items()}),
            episodes=[],
            **self._to_step_arrays({name: column[:, None] for name, column in columns.items()}),
        )

    def _advance(self, actions: Tensor, is_valid: Tensor | None) -> tuple[SimulatorStep, Fields, Fields]:
        """Step the simulator. Return its result, the observations before any reset, and the requested info columns."""
        simulator = self.simulator
        if self.keeps_history:
            self.actions.append(actions)
        film = self._film_of_step(is_valid)
        if film:
            film.before_step(self.tally.is_first_env_at_start())
        outcome = simulator.step(self.codec.action(actions))
        if is_valid is not None:
            outcome = self._without_idle_rows(outcome, is_valid)
        done = outcome.terminated | outcome.truncated
        fields = next_fields = self._read(outcome.observation, outcome.info)

        # Read the info before any reset, which may overwrite it.
        self.latest_info = outcome.info
        self.tally.add(outcome.reward, done, is_valid, outcome.info)
        self.log.add(outcome.info)
        if film:
            was_reset = simulator.mode is AutoresetMode.SAME_STEP and bool(done[0])
            film.after_step(self.tally.has_first_env_ended(), was_reset)
        columns = {key: info_column(outcome.info, key, done) for key in self.factory.info_keys}
        info = {key: self.tally.no_success if column is None else column for key, column in columns.items()}
        if self.goals:
            info |= self.goals.columns(outcome.info, done)

        if self.script:
            self.script.begin_episodes(self.is_idle if simulator.mode is AutoresetMode.NEXT_STEP else done)
        if simulator.mode is AutoresetMode.NEXT_STEP:
            self.is_idle = done
        elif simulator.mode is AutoresetMode.SAME_STEP:
            if not self.is_on_host or done.any():
                next_fields = choose_rows(done, self._final_fields(outcome, done, fields), fields)
        elif done.any():
            observation, reset_info = simulator.reset_rows(done)
            self.log.add(reset_info)
            fields = choose_rows(done, self._read(observation, reset_info), fields)
        self.fields = fields
        return outcome, next_fields, info

    def start_film(self, most_steps: int | None = None) -> Film:
        """Film the first env from the next step on."""
        self.film = Film(self.simulator.env, most_steps)
        return self.film

    def _film_of_step(self, is_valid: Tensor | None) -> Film | None:
        is_running = self.film is not None and not self.film.is_finished
        return self.film if is_running and (is_valid is None or is_valid[0]) else None

    def _without_idle_rows(self, outcome: SimulatorStep, is_valid: Tensor) -> SimulatorStep:
        if self.simulator.declared_mode is None:
            acted = (outcome.reward != 0) | outcome.terminated | outcome.truncated
            if "final_obs" in outcome.info or (acted & ~is_valid).any():
                raise InputError(
                    "the simulator declares no autoreset mode, and does not reset on the next step, which is "
                    "Gymnasium's default. Give it metadata = {'autoreset_mode': 'SameStep'}, or 'Disabled'."
                )
        return outcome._replace(
            reward=outcome.reward.masked_fill(~is_valid, 0),
            terminated=outcome.terminated & is_valid,
            truncated=outcome.truncated & is_valid,
        )

    def _final_fields(self, outcome: SimulatorStep, done: Tensor, fields: Fields) -> Fields:
        """Return the final observations. If the simulator drops them, use those before the step, as rsl_rl does."""
        final = outcome.info.get("final_obs", outcome.info.get("final_observation"))
        if final is not None:
            return self.codec.read_final(final, outcome.info, done, fields)
        self.lost_final_observation = self.lost_final_observation | (outcome.truncated & ~outcome.terminated).any()
        return self.fields

    def take_episodes(self) -> Sequence[Episode]:
        self.simulator.faults.raise_any()
        if not self.has_warned and self.lost_final_observation:
            self.has_warned = True
            log.warning(
                "the simulator keeps no final observation, so an episode that runs out of time bootstraps from the "
                "one before. To give the true one, put a batch of them in info['final_obs']."
            )
        return self.tally.take()

    def take_log(self) -> dict[str, tuple[float, int]]:
        return self.log.take()

    def info_names(self) -> list[str]:
        return sorted({name.removeprefix("final_info.") for name in info_names(self.latest_info)})

    def set_progress(self, step: int, total_steps: int) -> bool:
        if self.progress_methods:
            self.progress_calls[len(self.actions)] = step, total_steps
            with guarded():
                self._apply_progress((step, total_steps))
        return bool(self.progress_methods)

    def _apply_progress(self, progress: tuple[int, int] | None) -> None:
        self.progress = progress
        for method in self.progress_methods if progress else ():
            method(*progress or ())

    def ask_about_goals(self, method: str, *arguments: Any) -> Any:
        with guarded():
            return getattr(self.goals, method)(*arguments)

    def call_all(self, call: Call) -> list[Any]:
        with guarded():
            answers = self.simulator.make(call)
        self.calls.record(len(self.actions), call)
        if not self.keeps_history and self.calls.has_begun:
            self.calls.begin()
        return answers

    def _begin_history(self) -> None:
        self.calls.begin()
        self.actions = []
        self.progress_calls = {}
        if self.keeps_history:
            self.start = {
                "state": read_state(self.simulator.env),
                "global_streams": get_states(),
                "progress": self.progress,
                "fields": self.fields,
                "is_idle": self.is_idle,
                "simulator": self.simulator.save(),
                "tally": self.tally.save() | {"running": self.tally.running.clone()},
            }

    def save(self) -> list[dict[str, Any]]:
        with guarded():
            saved = {"state": read_state(self.simulator.env), **self.calls.save()}
            if not self.keeps_history:
                return [saved]
            saved |= {"script": self.script.save()} if self.script else {}
            history = {"start": self.start, "actions": self.actions, "progress_calls": self.progress_calls}
            checks = {"returns": self.tally.running[0], "fingerprint": fingerprint(self.simulator.env)}
        return [saved | history | checks]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        (entry,) = saved
        if "start" not in entry or not self.keeps_history:
            return Restored(None, NO_STATE if self.factory.replay_actions else "env.replay_actions is false")
        if self.script and not (entry["actions"] and "script" in entry):
            return Restored(None, "the teacher has not seen the latest observation")
        device = self.simulator.device
        start = entry["start"]
        with guarded():
            script, self.script = self.script, None  # it is restored whole, and so takes no part in the replay
            self.calls.repeat_earlier(entry, self.simulator.make)
            self._apply_progress(start["progress"])
            write_state(self.simulator.env, start["state"])
            set_states(start["global_streams"])
            self.fields = {name: field.to(device) for name, field in start["fields"].items()}
            self.is_idle = start["is_idle"].to(device)
            self.simulator.load(start.get("simulator", {}))
            self.tally.load(start["tally"])
            self._begin_history()
            for number, actions in enumerate([*entry["actions"], None]):
                for call in calls_at(entry, number):
                    self.call_all(call)
                if actions is not None:
                    if number in entry["progress_calls"]:
                        self.set_progress(*entry["progress_calls"][number])
                    self.step(actions[:, None])
            self.tally.take()
            self.log.take()
            write_state(self.simulator.env, entry["state"])
            self.script = script
            lost = script.restore(entry["script"]) if script else None
            return Restored(self._observation(), self._difference_from(entry) or lost)

    def _difference_from(self, saved: dict[str, Any]) -> str | None:
        if name := first_difference(saved["fingerprint"], fingerprint(self.simulator.env)):
            return f"{name} is not as it was saved (state_dict leaves it out)"
        is_same = torch.equal(self.tally.running[0].cpu().float(), saved["returns"].cpu().float())
        return None if is_same else "replaying the simulator's last steps gave other rewards or endings"

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:
        with guarded():
            for entry in saved:
                self.calls.repeat_all(entry, self.simulator.make)
                write_state(self.simulator.env, entry["state"])

    def close(self) -> None:
        close(self.simulator.env)
