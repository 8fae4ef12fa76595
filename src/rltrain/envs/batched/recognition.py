"""Tells a batched simulator from a single env, and constructs it as few times as can be."""

from typing import Any

from rltrain.envs.building.construction import construct_env
from rltrain.envs.building.constructors import parameters
from rltrain.envs.factory import EnvFactory
from rltrain.envs.wrappers.layers import attribute, is_batched
from rltrain.seeding import derive_env_seed
from rltrain.system.global_random import seed_cuda


def construct_batched(factory: EnvFactory) -> Any:
    """It is given `num_envs`, and `device` and `seed` if it names those."""
    constructor = factory.entry_point(vectorized=True)
    names, takes_any = parameters(constructor)
    spec = factory.spec()
    has_vector_entry = bool(spec and spec.vector_entry_point)
    if takes_any or has_vector_entry:
        names.add("num_envs")
    if getattr(constructor, "__module__", "").startswith("envpool"):  # which takes no seed later
        names.add("seed")
    offered = {"num_envs": factory.num_envs, "device": factory.device, "seed": derive_env_seed(factory.seed)}
    arguments = {name: value for name, value in offered.items() if name in names}
    if factory.device.startswith("cuda"):
        seed_cuda(factory.device, factory.seed)
    return construct_env(factory, arguments | factory.kwargs, vectorized=has_vector_entry)


def construct_either(factory: EnvFactory) -> Any:
    """A single env or a batched one, whichever the name turns out to mean."""
    spec = factory.spec()
    has_both = bool(spec and spec.entry_point and spec.vector_entry_point)
    names, takes_any = (set(), True) if has_both else parameters(factory.entry_point(vectorized=True))
    is_announced = "num_envs" in names or bool(spec and not spec.entry_point)
    env = construct_batched(factory) if is_announced else construct_env(factory, factory.kwargs)
    if is_announced and not is_batched(env):
        close(env)
        return construct_env(factory, factory.kwargs)
    if not is_announced and takes_any and is_batched(env):
        close(env)
        return construct_batched(factory)
    return env


def close(env: Any) -> None:
    """Not every simulator can be."""
    if method := attribute(env, "close"):
        method()
