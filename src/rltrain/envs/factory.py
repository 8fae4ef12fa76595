"""Says which env a run uses, and with which settings. It can be sent to a worker, and `building/` makes the env."""

from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from rltrain.envs import catalog
from rltrain.envs.adapters import old_gym
from rltrain.envs.episode_info import Reductions
from rltrain.envs.given import GivenEnv
from rltrain.envs.scripts.script import Script
from rltrain.envs.wrappers.stack import Stack
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import KindSetting
from rltrain.system.imports import import_object, import_user_module


@dataclass(frozen=True)
class EnvFactory:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Stack = field(default_factory=dict)
    max_episode_steps: int | None = None
    step_cap: int | None = None  # evaluation's limit on an episode's length, in addition to any other
    num_agents: int | None = None
    ignore_keys: tuple[str, ...] = ()
    observation_kind: KindSetting = "auto"
    action_bound: float | None = None
    convolves: bool = False  # whether the user chose a CNN, in which case even a small map is read as a grid
    encoder: str = "mlp"  # this and `picks` are the keys of `network`, which decide whether a table is a set
    picks: str = "none"
    max_entities: int | None = None
    max_edges: int | None = None
    # A stored run keeps the spaces that it began with, even if this release would describe its env differently.
    stored_spaces: Spaces | None = None
    seed: int = 0  # seeds the global random generators while a copy is constructed
    env_index: int = 0  # the number of this factory's first copy, among all the copies of the run
    num_ranks: int = 1  # copies are numbered round-robin over the ranks
    needs_state: bool = False  # whether the algorithm requires the env's global `state()`
    wants_state: bool = False  # whether the algorithm uses `state()` if the env has one
    extra_key: str | None = None
    info_keys: tuple[str, ...] = ()  # the info entries that each step passes to the algorithm
    episode_info: Reductions = field(default_factory=dict)  # the info entries that are logged for each episode
    cost_keys: tuple[str, ...] = ()  # the info entries that add up over skipped frames, as rewards do
    records_goals: bool = False  # whether each step also carries the columns of a `GoalRecorder`
    evaluating: bool = False
    scenarios: tuple[dict[str, Any], ...] = ()  # the options of `reset`, for each episode of an evaluation
    script: Script | None = None  # a scripted policy that acts in these envs
    has_opponents: bool = False  # whether the agents of a parallel env compete, which makes it a game
    players: tuple[Script, ...] = ()  # the scripted policies that may take a seat in a game
    has_evaluation: bool = False  # whether evaluation's copies exist at the same time as these
    is_hardware: bool = False  # real hardware must not be stepped just to test it
    takes_calls: bool = False  # whether a callback may call the env's methods
    given: GivenEnv | None = None  # the env or function that was passed to `rltrain.train`
    # A batched simulator's constructor is given these two, and render_mode if it is to be filmed.
    num_envs: int = 1
    device: str = "cpu"
    is_filmed: bool = False
    reseed_every: int = 2000  # see `ActionLog`
    replay_actions: bool = True

    @property
    def outer_limit(self) -> int | None:
        """The limit on an episode's length in agent steps, which is applied outside the wrappers."""
        return min(filter(None, (self.max_episode_steps, self.step_cap)), default=None)

    @property
    def is_bundled(self) -> bool:
        """Whether the env and its wrappers all ship with rltrain, and so are known to keep no state across resets."""
        spec = self.spec()
        origin = str(spec.entry_point) if spec else self.id
        has_own_wrapper = any("_target_" in options for options in self.wrappers.values())
        return origin.startswith(catalog.BUNDLED_PACKAGES) and not has_own_wrapper

    @property
    def needs_sharing_trial(self) -> bool:
        """Whether to test that the copies are independent. A resumed run was tested when it began."""
        is_continued = self.stored_spaces is not None and not self.evaluating
        are_several = self.num_envs > 1 or (self.has_evaluation and not self.evaluating)
        return are_several and not is_continued and not self.is_bundled

    def scenario(self, episode: int) -> dict[str, Any] | None:
        """Return the options for the evaluation episode with this number. An env may run on past the last one."""
        return self.scenarios[episode] if episode < len(self.scenarios) else None

    def for_copy(self, number: int) -> "EnvFactory":
        """Return the factory for this rank's copy `number`."""
        return replace(self, env_index=self.env_index + number * self.num_ranks)

    def spec(self) -> gym.envs.registration.EnvSpec | None:
        """Return the env's entry in Gymnasium's registry, if any. In `module:Id`, the module registers the env."""
        if self.given:
            return None
        catalog.prepare_simulators()
        module, _, name = self.id.rpartition(":")
        if module and hasattr(import_user_module(module), name):
            return None
        if not module and name not in gym.registry:
            catalog.find(name)  # this imports the optional package that registers the env
        return catalog.find_spec(name)

    def import_modules(self) -> None:
        if (spec := self.spec()) and isinstance(spec.entry_point, str) and not self.is_bundled:
            import_user_module(spec.entry_point.partition(":")[0])
        for options in self.wrappers.values():
            if "_target_" in options:
                import_object(options["_target_"])

    def names_in_script(self) -> list[str]:
        """Return the names of the env and the wrappers that the user's script defines, which a worker cannot import."""
        names = [self.id, *(options.get("_target_", "") for options in self.wrappers.values())]
        return [name for name in names if name.startswith(("__main__:", "__main__."))]

    def constructor(self) -> Any:
        """Return the user's class or function, or None for an id in Gymnasium's or PettingZoo's registry."""
        if self.given or ":" not in self.id or self.spec():
            return self.given
        return old_gym.registered_constructor(self.id.rpartition(":")[2]) or import_object(self.id)

    def entry_point(self, vectorized: bool = False) -> Any:
        """Return the class or function that creates the env, or None for an id in PettingZoo's registry."""
        if not (spec := self.spec()):
            return self.constructor()
        self.import_modules()
        entry_point = (vectorized and spec.vector_entry_point) or spec.entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    def time_limit(self) -> int | None:
        if self.max_episode_steps or not (spec := self.spec()):
            return self.max_episode_steps
        return spec.max_episode_steps or (spec.kwargs | self.kwargs).get("max_num_frames_per_episode")
