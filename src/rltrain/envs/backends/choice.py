"""Chooses and builds an env backend."""

import time

import numpy as np

from rltrain.envs.adapters import Adapter
from rltrain.envs.backends.spread import SpreadEnvs
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.backends.workers import AsyncEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.envs.vector import VectorEnv
from rltrain.envs.wrappers import BUILT_IN, env_side
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

# Below this many seconds for a step of all envs, talking to workers costs more than it saves.
WORKERS_PAY_OFF = 0.001

_RUNNERS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
_SPREAD = "mpe2.simple_spread_v4:parallel_env"
_SPREAD_KWARGS = {"N", "local_ratio", "max_cycles"}
_RUNNER_KWARGS = {
    "frame_skip",
    "forward_reward_weight",
    "ctrl_cost_weight",
    "reset_noise_scale",
    "exclude_current_positions_from_observation",
    "healthy_reward",
    "terminate_when_unhealthy",
    "healthy_state_range",
    "healthy_z_range",
    "healthy_angle_range",
}
_ATARI_KWARGS = {"repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def _is_atari(factory: EnvFactory) -> bool:
    spec = factory.spec()
    return spec is not None and str(spec.entry_point).startswith("ale_py")


def native_incompatibility(factory: EnvFactory) -> str | None:
    """Why the native backend would not be right for this env, or None if it would."""
    stack = env_side(factory.wrappers)
    if factory.id in (*_RUNNERS, _SPREAD):
        known_kwargs = _SPREAD_KWARGS if factory.id == _SPREAD else _RUNNER_KWARGS
        if stack:
            return f"it cannot apply wrappers.{next(iter(stack))}"
    elif _is_atari(factory):
        known_kwargs = _ATARI_KWARGS
        standard = [name for name in BUILT_IN if name in stack and "_target_" not in stack[name]]
        if list(stack) != standard or not {"frame_skip", "grey_resize"} <= set(stack):
            return "it runs only the standard Atari wrappers, in their order, with frame_skip and grey_resize"
        if factory.outer_limit:
            return "it cannot apply env.max_episode_steps"
    else:
        return "it runs only HalfCheetah-v5, Hopper-v5, Walker2d-v5, simple_spread and Atari games"
    if unknown := sorted(set(factory.kwargs) - known_kwargs):
        return f"it does not know env.kwargs.{unknown[0]}"
    return "it gives no info entries" if factory.extra_key else None


def seconds_per_step(adapter: Adapter, spaces: Spaces, budget: float = 0.05) -> float:
    """Time a freshly reset env under allowed actions; the median ignores one-off costs."""
    observations, infos = adapter.reset(0)
    times: list[float] = []
    while len(times) < 20 and sum(times) < budget:
        encoded = spaces.blank(1)
        spaces.write(observations, infos, encoded, 0)
        action = np.zeros((spaces.num_agents, spaces.action_size), np.float32 if spaces.continuous else np.int64)
        if not spaces.continuous and "mask" in encoded:
            action = encoded["mask"][0].argmax(-1)
        start = time.perf_counter()
        outcome = adapter.step([codec.decode(row) for codec, row in zip(spaces.actions, action)])
        times.append(time.perf_counter() - start)
        observations, infos = adapter.reset(None) if outcome.over else (outcome.observations, outcome.infos)
    return float(np.median(times))


def choose_backend(asked: str, factory: EnvFactory, probe: Adapter, spaces: Spaces, num_envs: int, threads: int) -> str:
    """Resolve `auto`. `sync` and `async` give the same results, so a timing may choose between them."""
    reason = native_incompatibility(factory)
    if asked == "native" and reason:
        raise InputError(f"env.backend=native cannot run this env: {reason}. Use env.backend=auto.")
    if asked != "auto" or reason is None:
        return "native" if asked == "auto" else asked
    if not factory.replay_actions:  # real hardware takes no trial steps
        return "sync"
    try:
        is_slow = seconds_per_step(probe, spaces) * num_envs > WORKERS_PAY_OFF
    except InputError:
        raise
    except Exception:  # training will meet the same fault, and report it with the env's index
        return "sync"
    return "async" if is_slow and min(num_envs, threads) > 1 and not factory.id.startswith("__main__:") else "sync"


def build_envs(
    backend: str, factory: EnvFactory, spaces: Spaces, num_envs: int, threads: int, timeout: float
) -> VectorEnv:
    if backend == "sync":
        return SyncEnvs(factory, spaces, range(num_envs))
    if backend == "async":
        return AsyncEnvs(factory, spaces, num_envs, threads, timeout)
    if factory.id == _SPREAD:
        return SpreadEnvs(factory, spaces, num_envs)
    if _is_atari(factory):
        from rltrain.envs.backends.atari import AtariEnvs

        return AtariEnvs(factory, spaces, num_envs, threads)
    from rltrain.envs.backends.mujoco import MujocoEnvs

    return MujocoEnvs(factory, spaces, num_envs, threads)
