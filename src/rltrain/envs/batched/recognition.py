"""Finds out whether a name means a batched simulator or a single env, with as few constructions as possible."""

from typing import Any

from rltrain.envs.building.construction import construct_env
from rltrain.envs.building.constructors import parameters
from rltrain.envs.factory import EnvFactory
from rltrain.envs.wrappers.layers import attribute, is_batched
from rltrain.errors import InputError
from rltrain.seeding import derive_env_seed
from rltrain.system.global_random import seed_cuda


def construct_batched(factory: EnvFactory) -> Any:
    """Construct a simulator with `num_envs`, and with `device`, `seed` and `render_mode` if it takes those."""
    has_vector_entry = _has_vector_entry(factory)
    constructor = factory.entry_point(has_vector_entry)
    names, takes_kwargs = parameters(constructor)
    if takes_kwargs or has_vector_entry:
        names.add("num_envs")
    if getattr(constructor, "__module__", "").startswith("envpool"):  # EnvPool takes a seed only here
        names.add("seed")
    offered = {"num_envs": factory.num_envs, "device": factory.device, "seed": derive_env_seed(factory.seed)}
    arguments = {name: value for name, value in offered.items() if name in names}
    if factory.device.startswith("cuda"):
        seed_cuda(factory.device, factory.seed)
    if factory.is_filmed and ("render_mode" in names or takes_kwargs):
        try:
            return construct_env(factory, arguments | {"render_mode": "rgb_array"} | factory.kwargs, has_vector_entry)
        except InputError as error:
            # Only this error shows that **kwargs lead to a simulator which renders without being asked to.
            if "unexpected keyword argument 'render_mode'" not in str(error):
                raise
    return construct_env(factory, arguments | factory.kwargs, has_vector_entry)


def construct_either(factory: EnvFactory) -> Any:
    """Construct a single env or a batched simulator, whichever the name turns out to mean."""
    spec = factory.spec()
    has_vector_entry = _has_vector_entry(factory)
    has_both = bool(spec and spec.entry_point and has_vector_entry)
    names, takes_kwargs = (set(), True) if has_both else parameters(factory.entry_point(has_vector_entry))
    # A ManiSkill id must get num_envs at once: after a copy on the CPU, SAPIEN cannot enable its GPU physics.
    is_like_maniskill = bool(spec and spec.vector_entry_point and not has_vector_entry and takes_kwargs)
    looks_batched = "num_envs" in names or is_like_maniskill or bool(spec and not spec.entry_point)
    env = construct_batched(factory) if looks_batched else construct_env(factory, factory.kwargs)
    if looks_batched and not is_batched(env):
        close(env)
        return construct_env(factory, factory.kwargs)
    if not looks_batched and takes_kwargs and is_batched(env):
        close(env)
        return construct_batched(factory)
    return env


def gets_device(factory: EnvFactory) -> bool:
    """Return whether the simulator's constructor is given the run's device."""
    return "device" in parameters(factory.entry_point(_has_vector_entry(factory)))[0] and "device" not in factory.kwargs


def _has_vector_entry(factory: EnvFactory) -> bool:
    """Return whether the id is for `gym.make_vec`, which refuses one that registers wrappers, as ManiSkill's do."""
    spec = factory.spec()
    return bool(spec and spec.vector_entry_point and not (spec.additional_wrappers and spec.entry_point))


def close(env: Any) -> None:
    if method := attribute(env, "close"):
        method()
