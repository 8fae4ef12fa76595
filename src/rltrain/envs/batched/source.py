"""The source for a batched simulator. It describes and trains on the same instance, since many allow only one."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from rltrain.envs.batched.filming import render_first_env
from rltrain.envs.batched.recognition import close, construct_batched, gets_device
from rltrain.envs.building.description import apply_settings, check_normalizers
from rltrain.envs.factory import EnvFactory
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import VectorEnv
from rltrain.envs.wrappers.layers import is_batched, layers
from rltrain.envs.wrappers.stack import env_side, wrap
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import leaves
from rltrain.spaces.sets import VARIABLE

if TYPE_CHECKING:
    from rltrain.envs.batched.simulator import Simulator

_MODES = {"NextStep": "on the next step", "SameStep": "in the same step", "Disabled": "when asked to"}
# The innermost layer of each simulator that is training, so that evaluation is never given the same one.
_in_training: WeakKeyDictionary[EnvSource, Any] = WeakKeyDictionary()


class BatchedSource(EnvSource):
    """`env` is the simulator, if it is already constructed. This module imports torch only once a simulator exists."""

    backend = "batched"

    def __init__(
        self, factory: EnvFactory, threads: int, timeout: float, spaces: Spaces | None = None, env: Any = None
    ) -> None:
        self.factory = factory
        self.unused: Simulator | None = None
        self._open(env)
        super().__init__(factory, threads, timeout, spaces or self.described)

    def _open(self, env: Any = None) -> None:
        from rltrain.envs.batched.frame_stack import StackingSimulator
        from rltrain.envs.batched.simulator import Simulator

        factory = self.factory
        env = construct_batched(factory) if env is None else env
        *_, innermost = env, *layers(env)
        if not factory.evaluating:
            _in_training[self] = innermost
        elif any(innermost is other for other in _in_training.values()):
            raise InputError(
                f"{factory.id} gave evaluation the simulator that is training. Make a new one at each call, "
                "or add eval.episodes=0."
            )
        try:
            self._check_settings(env)
            own = {name: options for name, options in factory.wrappers.items() if "_target_" in options}
            wrapped = wrap(env, own, lambda _: False, factory.env_index)
            stacking = None if "frame_stack" in own else factory.wrappers.get("frame_stack")
            simulator = StackingSimulator(wrapped, stacking["frames"]) if stacking else Simulator(wrapped)
            check_normalizers(factory, simulator.env)
            self.described = self._describe(simulator)
            if factory.is_filmed:
                self._check_renderer(simulator.env)
        except BaseException:
            close(env)
            raise
        self.unused = simulator
        self.num_envs = simulator.num_envs
        self.is_on_device = simulator.device.type != "cpu" or (simulator.tensor_device is None and gets_device(factory))

    def _check_settings(self, env: Any) -> None:
        factory = self.factory
        if not is_batched(env):
            raise InputError(f"{factory.id} is a single env, which env.backend=batched cannot run. Leave that out.")
        wrappers = env_side(factory.wrappers)
        for name, options in wrappers.items():
            if "_target_" in options:
                continue
            if name != "frame_stack":
                raise InputError(
                    f"wrappers.{name} cannot wrap a batched simulator. Only the normalisers and frame_stack can, and a "
                    "wrapper that you name with _target_, such as one of gymnasium.wrappers.vector."
                )
            if name != list(wrappers)[-1]:
                raise InputError("a batched simulator's frames are stacked last. Put frame_stack after your wrappers.")
            if factory.records_goals:
                raise InputError("algo.her cannot relabel a batched simulator's stacked goals. Leave one of them out.")
        if factory.max_episode_steps:
            raise InputError("a batched simulator keeps its own time limit: leave out env.max_episode_steps.")
        if (factory.num_agents or 1) > 1 or factory.needs_state:
            raise InputError("a batched simulator has one agent in each env, and no state(). Use network.critic_keys.")

    def _check_renderer(self, env: Any) -> None:
        try:
            render_first_env(env)
        except InputError as error:
            raise InputError(
                f"cannot film {self.factory.id} ({str(error).splitlines()[-1]}). Its render() must return an RGB "
                "image, or one for each env. It is given render_mode='rgb_array' if it takes that argument."
            ) from None

    def _describe(self, simulator: "Simulator") -> Spaces:
        from rltrain.envs.batched.checks import play_randomly
        from rltrain.envs.batched.values import row_of
        from rltrain.envs.batched.vector import guarded, has_state, with_mask

        with guarded():
            observation, info = simulator.reset(0)
            observation_space, action_space = simulator.spaces(observation)
            spaces = Spaces("single", ("agent_0",), (observation_space,), (action_space,))
            if any(isinstance(leaf, VARIABLE) for _, leaf in leaves(observation_space)):
                spaces.refuse_variable_sets("a batched simulator's arrays")
            info = with_mask(info, simulator.methods("action_masks"))
            entries = {key: info[key] for key in ("action_mask", self.factory.extra_key) if key and key in info}
            first = [row_of(observation, 0)], [row_of(entries, 0)]
        spaces = replace(spaces, has_idle_steps=simulator.mode.value == "NextStep")
        arrays = "NumPy" if simulator.tensor_device is None else f"torch on {simulator.tensor_device}"
        saving = "is saved by its state_dict" if has_state(simulator) else "has no state_dict, so no resume is exact"
        self.note = f"{arrays}, resets {_MODES[simulator.mode.value]}, {saving}"
        # A simulator without `reset` is not previewed, since that would leave it partway through its episodes.
        play = partial(play_randomly, self.factory, simulator) if simulator.can_reset else None
        return replace(apply_settings(self.factory, spaces, *first, play), time_limit=None)

    def size(self, asked: int) -> int:
        return self.num_envs

    def build(self, num_envs: int) -> VectorEnv:
        from rltrain.envs.batched.vector import BatchedEnvs

        if self.unused is None:
            self._open()
        simulator, self.unused = self.unused, None
        assert simulator is not None
        return BatchedEnvs(self.factory, self.spaces, simulator)

    def close(self) -> None:
        _in_training.pop(self, None)
        if self.unused is not None:
            close(self.unused.env)
            self.unused = None
