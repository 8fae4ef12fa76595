"""How to build one copy of an env, in this process or in a worker."""

import logging
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from rltrain.envs import catalog
from rltrain.envs.adapters import old_gym
from rltrain.envs.adapters.base import Adapter, GymnasiumAdapter, PettingZooAdapter, ReturnRecorder, find_agents
from rltrain.envs.building.constructors import INDEX, call_with_index, hides_index
from rltrain.envs.building.preview import Play, play_randomly, preview
from rltrain.envs.episode_info import Reductions
from rltrain.envs.given import GivenEnv
from rltrain.envs.wrappers.layers import is_batched, layers
from rltrain.envs.wrappers.normalizers import normalizer_faults
from rltrain.envs.wrappers.stack import Stack, check_emulator_kwargs, emulator_kwargs, wrap
from rltrain.errors import InputError, RunError
from rltrain.spaces.actions import with_bound
from rltrain.spaces.agents import Spaces, find_entry
from rltrain.spaces.kinds import KindSetting, check_keys, choose_kinds, without_keys
from rltrain.spaces.observations import MASK_KEY
from rltrain.system.imports import import_extra, import_object, import_user_module, install_hint
from rltrain.system.programs import programs_end_at_exit
from rltrain.system.tracebacks import describe_error

log = logging.getLogger("rltrain")

DEFAULT_FRAME_RATE = 30


@dataclass(frozen=True)
class EnvFactory:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Stack = field(default_factory=dict)
    max_episode_steps: int | None = None
    step_cap: int | None = None  # evaluation's own limit, on top of any other
    num_agents: int | None = None
    ignore_keys: tuple[str, ...] = ()
    observation_kind: KindSetting = "auto"
    action_bound: float | None = None
    convolves: bool = False  # whether a CNN was asked for, which makes a grid of a small map
    # Those of a stored run, whose envs are read as they were when it began, whatever today's rules would choose.
    stored_spaces: Spaces | None = None
    seed: int = 0  # of the global generators while a copy is constructed
    env_index: int = 0  # the number of its first copy among all the copies of the run
    num_ranks: int = 1  # the ranks take turns in that numbering
    needs_state: bool = False
    wants_state: bool = False  # as `needs_state`, but an env without one will do
    extra_key: str | None = None
    info_keys: tuple[str, ...] = ()  # numbers that each step is to carry
    episode_info: Reductions = field(default_factory=dict)  # and those that each episode is to sum up
    records_goals: bool = False  # whether each step also carries the columns of a `GoalRecorder`
    evaluating: bool = False
    has_evaluation: bool = False  # whether further copies, which evaluate, live beside these
    is_hardware: bool = False  # if so, it takes no trial steps
    takes_calls: bool = False  # whether a callback may call its methods
    given: GivenEnv | None = None  # what builds it, if `id` does not say
    # What a batched simulator is asked for.
    num_envs: int = 1
    device: str = "cpu"
    reseed_every: int = 2000
    replay_actions: bool = True

    @property
    def outer_limit(self) -> int | None:
        """The limit on the agent's steps, counted above the wrappers."""
        return min(filter(None, (self.max_episode_steps, self.step_cap)), default=None)

    @property
    def is_bundled(self) -> bool:
        """Whether the env and its wrappers all come with rltrain, and so are known to keep nothing across resets."""
        spec = self.spec()
        origin = str(spec.entry_point) if spec else self.id
        has_own_wrapper = any("_target_" in options for options in self.wrappers.values())
        return origin.startswith(catalog.BUNDLED_PACKAGES) and not has_own_wrapper

    @property
    def needs_sharing_trial(self) -> bool:
        """Whether several copies will live at once, and might share a world. A continued run has had its trial."""
        is_continued = self.stored_spaces is not None and not self.evaluating
        are_several = self.num_envs > 1 or (self.has_evaluation and not self.evaluating)
        return are_several and not is_continued and not self.is_bundled

    def for_copy(self, number: int) -> "EnvFactory":
        """The factory whose first copy is this one's copy `number`."""
        return replace(self, env_index=self.env_index + number * self.num_ranks)

    def spec(self) -> gym.envs.registration.EnvSpec | None:
        """The Gymnasium registry's entry, if the env has one. `module:Id` names a module that registers it."""
        if self.given:
            return None
        catalog.prepare_simulators()
        module, _, name = self.id.rpartition(":")
        if module and hasattr(import_user_module(module), name):
            return None
        if not module and name not in gym.registry:
            catalog.find(name)  # imports the package of an extra
        return catalog.find_spec(name)

    def import_modules(self) -> None:
        """Those of the env and of its wrappers."""
        if (spec := self.spec()) and isinstance(spec.entry_point, str) and not self.is_bundled:
            import_user_module(spec.entry_point.partition(":")[0])
        for options in self.wrappers.values():
            if "_target_" in options:
                import_object(options["_target_"])

    def constructor(self) -> Any:
        """None for an id of Gymnasium's or PettingZoo's registry."""
        if self.given or ":" not in self.id or self.spec():
            return self.given
        return old_gym.registered_constructor(self.id.rpartition(":")[2]) or import_object(self.id)

    def entry_point(self, vectorized: bool = False) -> Any:
        """What is called in the end, even for an id of Gymnasium's registry. None for one of PettingZoo's."""
        if not (spec := self.spec()):
            return self.constructor()
        self.import_modules()
        entry_point = (vectorized and spec.vector_entry_point) or spec.entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    def build(self, render_mode: str | None = None) -> Adapter:
        modes = getattr(self.constructor(), "metadata", {}).get("render_modes", ()) if render_mode == "human" else ()
        if "rgb_array" in modes and "human" not in modes:
            return self.adapt(_in_a_window(self.construct(self.kwargs | {"render_mode": "rgb_array"})), render_mode)
        return self.adapt(
            self.construct(self.kwargs | ({"render_mode": render_mode} if render_mode else {})), render_mode
        )

    @programs_end_at_exit()
    def adapt(self, env: Any, render_mode: str | None = None) -> Adapter:
        """Wrap a single env that has just been constructed. It is closed if that fails."""
        try:
            return self._adapt(env, render_mode)
        except BaseException:
            with suppress(Exception):
                env.close()
            raise

    def _adapt(self, env: Any, render_mode: str | None) -> Adapter:
        if is_batched(env):
            raise InputError(f"{self.id} is a batched simulator, which only env.backend=auto or batched can run.")
        if hasattr(env, "possible_agents"):
            env = wrap(self._parallel(env), self.wrappers, lambda _: True, self.env_index)
            return PettingZooAdapter(env, self.outer_limit)
        if old_gym.is_gym_env(env):
            env = old_gym.as_gymnasium(env)
        if not isinstance(env, gym.Env):
            raise InputError(
                f"{self.id} gave a {type(env).__name__}, which is neither a gymnasium.Env nor a PettingZoo env. "
                "Subclass one of those."
            )
        if render_mode and not any("camera" in key for key in self.kwargs):
            _follow_the_body(env)
        spec = self.spec()
        recorder = ReturnRecorder(env)
        env = recorder
        if spec and spec.max_episode_steps and not self.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, spec.max_episode_steps)
        stored = self.stored_spaces
        num_agents = stored.num_agents if stored and stored.layout == "tuple" else self.num_agents
        env = wrap(env, self.wrappers, lambda inner: find_agents(inner, num_agents).layout != "single", self.env_index)
        if any("_target_" in options for options in self.wrappers.values()):
            recorder.watch_wrappers(env)
        if self.outer_limit:
            env = gym.wrappers.TimeLimit(env, self.outer_limit)
        return GymnasiumAdapter(env, recorder, num_agents, calls_action_masks=not stored or stored.masked)

    @programs_end_at_exit()
    def construct(self, kwargs: dict[str, Any], vectorized: bool = False) -> Any:
        """With no wrappers. `vectorized` asks for a registered id's `vector_entry_point`."""
        self.import_modules()
        if self.id.startswith("mpe2."):
            import_extra("mpe2", "multiagent")
        spec = self.spec()
        entry_point = str(spec.entry_point) if spec else ""
        if spec and entry_point.startswith("ale_py"):
            if not self.stored_spaces:
                check_emulator_kwargs(self.wrappers, kwargs, spec.kwargs)
            kwargs = kwargs | emulator_kwargs(self.wrappers)
        constructor = self.constructor()
        make: Any
        if "mujoco" in entry_point or "mujoco" in sys.modules:
            catalog.quieten_mujoco()
        try:
            if spec and vectorized:
                make = partial(gym.make_vec, spec, vectorization_mode="vector_entry_point")
            elif spec:
                # The time limit goes above the ReturnRecorder, which must be first to see an old API.
                bare = replace(spec, order_enforce=False, max_episode_steps=None)
                make = partial(gym.make, bare, disable_env_checker=True)
            elif constructor:
                make = constructor
            else:
                zoo = import_extra("pettingzoo", "multiagent")
                make = partial(zoo.make, "parallel" if self.id in zoo.parallel_registry else "aec", self.id)
            return call_with_index(make, kwargs, self.env_index, self.entry_point(vectorized))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in entry_point:
                raise InputError(f"{self.id} needs the box2d extra. {install_hint('box2d')}") from error
            # Gymnasium raises a constructor's TypeError anew, without its frames.
            cause = error.__context__ if "from the environment creator" in str(error) and error.__context__ else error
            text = describe_error(cause)
            remedy = ("\n" if "\n" in text else ". ") + "Check env.kwargs."
            is_about_arguments = bool(self.kwargs) or isinstance(error, TypeError)
            raise InputError(f"building {self.id} raised{text}{remedy * is_about_arguments}") from error

    def _parallel(self, env: Any) -> Any:
        if not hasattr(env, "agent_iter"):
            return env
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise InputError(
                f"{self.id} is turn-based: each agent's move changes what the next one sees, so it cannot be made "
                "parallel. rltrain needs PettingZoo's Parallel API, in which all agents act at once."
            )
        return import_extra("pettingzoo.utils", "multiagent").aec_to_parallel(env)

    def spaces(self) -> Spaces:
        """Of a copy built for the purpose."""
        with closing((probe := self.build()).env):
            return self.describe(probe)

    @programs_end_at_exit()
    def describe(self, adapter: Adapter) -> Spaces:
        """The spaces of a built env, with what only its first observation can tell."""
        self.check_normalizers(adapter.env)
        self._warn_of_hidden_index(adapter.env)
        spaces = adapter.spaces = replace(adapter.spaces, extra_key=self.extra_key)
        try:
            observations, infos = adapter.reset(0)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"resetting {self.id} raised{describe_error(error)}") from error
        try:
            state_size = adapter.state().size if self.needs_state or self.wants_state else 0
        except (AttributeError, NotImplementedError, TypeError) as error:
            if self.needs_state:
                message = f"{self.id} has no state() for the critic to read. Use algo.critic=transformer."
                raise InputError(message) from error
            state_size = 0
        return self.complete(
            replace(spaces, state_size=state_size), observations, infos, partial(play_randomly, adapter)
        )

    def _warn_of_hidden_index(self, env: Any) -> None:
        *_, inner = layers(env)
        if INDEX not in self.kwargs and not self.evaluating and hides_index(self.entry_point(), type(inner)):
            log.warning(
                "%s takes env_index, but gets none, because %s does not name that argument. Add it there.",
                type(inner).__name__,
                self.id,
            )

    def check_normalizers(self, env: Any) -> None:
        """A stored run is only warned, since it must still open."""
        if faults := normalizer_faults(env):
            if not self.stored_spaces:
                raise InputError(faults)
            log.warning("%s", faults)

    def complete(self, spaces: Spaces, observations: list[Any], infos: list[Any], play: Play | None) -> Spaces:
        """Apply the settings to an env's own spaces, given each agent's first observation and info."""
        seen = [pair for pair in zip(observations, infos) if pair[0] is not None]
        has_choices = not all(slot.continuous for slot in spaces.action_slots)
        masked = has_choices and any(find_entry(MASK_KEY, *pair) is not None for pair in seen)
        extras = [find_entry(self.extra_key, *pair) for pair in seen] if self.extra_key else []
        if any(extra is None for extra in extras):
            raise InputError(f"{self.id} has no {self.extra_key!r} in its observation, or in its info at reset.")
        check_keys("env.ignore_keys", self.ignore_keys, spaces.observation_spaces)
        observation_spaces = tuple(without_keys(space, self.ignore_keys) for space in spaces.observation_spaces)
        spaces = replace(
            spaces,
            observation_spaces=observation_spaces,
            scales_one_sided=(self.stored_spaces or spaces).scales_one_sided,
            masked=masked,
            action_spaces=self._action_spaces(spaces),
            extra_key=self.extra_key,
            extra_size=max((np.size(extra) for extra in extras), default=0),
            frame_stack=self.wrappers.get("frame_stack", {}).get("frames", 1),
            time_limit=self.time_limit(),
        )
        if not any(spaces.observations):
            raise InputError(f"{self.id} has an empty observation space.")
        return replace(spaces, kinds=self._kinds(spaces, observations, infos, play))

    def _action_spaces(self, spaces: Spaces) -> tuple[gym.Space, ...]:
        if self.action_bound is None:
            return spaces.action_spaces
        bounded = tuple(with_bound(space, self.action_bound) for space in spaces.action_spaces)
        if bounded == spaces.action_spaces:
            raise InputError(f"every action of {self.id} has its bounds already. Leave out env.action_bound.")
        return bounded

    def _kinds(self, spaces: Spaces, first: list[Any], infos: list[Any], play: Play | None) -> tuple[Any, ...]:
        if self.stored_spaces and self.stored_spaces.num_agents == spaces.num_agents:
            return self.stored_spaces.kinds
        if not isinstance(self.observation_kind, str):
            check_keys("env.observation_kind", self.observation_kind, spaces.observation_spaces)
        batches = preview(spaces, first, infos, None if self.is_hardware else play)
        return choose_kinds(spaces, batches, self.observation_kind, self.convolves)

    def time_limit(self) -> int | None:
        if self.max_episode_steps or not (spec := self.spec()):
            return self.max_episode_steps
        return spec.max_episode_steps or (spec.kwargs | self.kwargs).get("max_num_frames_per_episode")


def _in_a_window(env: Any) -> gym.Env:
    """For one that only draws pictures."""
    if not isinstance(env, gym.Env):
        raise InputError("this env has no render_mode='human'. Use video=true.")
    env.render_mode = "rgb_array"
    env.metadata = {"render_fps": DEFAULT_FRAME_RATE} | env.metadata
    return gym.wrappers.HumanRendering(env)


def _follow_the_body(env: gym.Env) -> None:
    """Gymnasium's default MuJoCo camera stands still, so a runner leaves the picture. Take the model's own."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        names = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in names:
            renderer.camera_id = names.index("track")
