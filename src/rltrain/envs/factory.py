"""How to build one copy of an env, in this process or in a worker."""

import re
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs import catalog
from rltrain.envs.adapters import Adapter, GymnasiumAdapter, PettingZooAdapter, ReturnRecorder, find_agents
from rltrain.envs.wrappers import Stack, emulator_kwargs, wrap
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces, find_entry
from rltrain.spaces.observations import MASK_KEY
from rltrain.system.imports import import_extra, import_object, import_user_module, install_hint


@dataclass(frozen=True)
class EnvFactory:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Stack = field(default_factory=dict)
    max_episode_steps: int | None = None
    step_cap: int | None = None  # evaluation's own limit, on top of any other
    num_agents: int | None = None
    needs_state: bool = False
    extra_key: str | None = None
    info_keys: tuple[str, ...] = ()  # numbers that each step is to carry
    reseed_every: int = 2000
    replay_actions: bool = True

    @property
    def outer_limit(self) -> int | None:
        """The limit on the agent's steps, counted above the wrappers."""
        return min(filter(None, (self.max_episode_steps, self.step_cap)), default=None)

    def spec(self) -> gym.envs.registration.EnvSpec | None:
        """The Gymnasium registry's entry, if the env has one. `module:Id` names a module that registers it."""
        catalog.prepare_simulators()
        module, _, name = self.id.rpartition(":")
        if module and hasattr(import_user_module(module), name):
            return None
        if not module and name not in gym.registry:
            catalog.find(name)  # imports the package of an extra
        return catalog.find_spec(name)

    def build(self, render_mode: str | None = None) -> Adapter:
        env = self._construct(self.kwargs | ({"render_mode": render_mode} if render_mode else {}))
        if hasattr(env, "possible_agents"):
            return PettingZooAdapter(wrap(self._parallel(env), self.wrappers, lambda _: True), self.outer_limit)
        if not isinstance(env, gym.Env):
            raise InputError(
                f"{self.id} gave a {type(env).__name__}, which is neither a gymnasium.Env nor a PettingZoo env. "
                "An old Gym env needs porting to Gymnasium, or shimmy's GymV21CompatibilityV0."
            )
        if render_mode and not any("camera" in key for key in self.kwargs):
            _follow_the_body(env)
        spec = self.spec()
        recorder = ReturnRecorder(env)
        env = recorder
        if spec and spec.max_episode_steps and not self.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, spec.max_episode_steps)
        env = wrap(env, self.wrappers, lambda inner: find_agents(inner, self.num_agents).layout != "single")
        if self.outer_limit:
            env = gym.wrappers.TimeLimit(env, self.outer_limit)
        return GymnasiumAdapter(env, recorder, self.num_agents)

    def _construct(self, kwargs: dict[str, Any]) -> Any:
        if self.id.startswith("mpe2."):
            import_extra("mpe2", "multiagent")
        spec = self.spec()
        entry_point = str(spec.entry_point) if spec else ""
        if entry_point.startswith("ale_py"):
            kwargs = kwargs | emulator_kwargs(self.wrappers)
        constructor = import_object(self.id) if ":" in self.id and not spec else None
        if "mujoco" in entry_point or "mujoco" in sys.modules:
            catalog.quieten_mujoco()
        try:
            if spec:
                # The time limit goes above the scorekeeper, which must be first to see an old API.
                bare = replace(spec, order_enforce=False, max_episode_steps=None)
                return gym.make(bare, disable_env_checker=True, **kwargs)
            if constructor:
                return constructor(**kwargs)
            zoo = import_extra("pettingzoo", "multiagent")
            return zoo.make("parallel" if self.id in zoo.parallel_registry else "aec", self.id, **kwargs)
        except InputError:
            raise
        except Exception as error:
            if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in entry_point:
                raise InputError(f"{self.id} needs the box2d extra. {install_hint('box2d')}") from error
            cause = re.split(r" was raised from the environment creator", str(error))[0]
            remedy = " Check env.kwargs." if self.kwargs or isinstance(error, TypeError) else ""
            raise InputError(f"building {self.id} raised {type(error).__name__}: {cause}.{remedy}") from error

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

    def describe(self, adapter: Adapter) -> Spaces:
        """The spaces of a built env, with what only its first observation can tell."""
        spaces = adapter.spaces = replace(adapter.spaces, extra_key=self.extra_key)
        seen = [pair for pair in zip(*adapter.reset(0)) if pair[0] is not None]
        has_choices = not all(slot.continuous for slot in spaces.action_slots)
        masked = has_choices and any(find_entry(MASK_KEY, *pair) is not None for pair in seen)
        extras = [find_entry(self.extra_key, *pair) for pair in seen] if self.extra_key else []
        if any(extra is None for extra in extras):
            raise InputError(f"{self.id} has no {self.extra_key!r} in its observation, or in its info at reset.")
        try:
            state_size = adapter.state().size if self.needs_state else 0
        except (AttributeError, NotImplementedError, TypeError) as error:
            raise InputError(
                f"{self.id} has no state() for the critic to read. Use algo.critic=transformer."
            ) from error
        spaces = replace(
            spaces,
            masked=masked,
            state_size=state_size,
            extra_size=max((np.size(extra) for extra in extras), default=0),
            frame_stack=self.wrappers.get("frame_stack", {}).get("frames", 1),
            time_limit=self._time_limit(),
        )
        if not any(spaces.observations):
            raise InputError(f"{self.id} has an empty observation space.")
        return spaces

    def _time_limit(self) -> int | None:
        if self.max_episode_steps or not (spec := self.spec()):
            return self.max_episode_steps
        return spec.max_episode_steps or (spec.kwargs | self.kwargs).get("max_num_frames_per_episode")


def _follow_the_body(env: gym.Env) -> None:
    """Gymnasium's default MuJoCo camera stands still, so a runner leaves the picture. Take the model's own."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        names = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in names:
            renderer.camera_id = names.index("track")
