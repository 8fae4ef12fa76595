"""Builds an algorithm, with its networks and normalisers, from a run's settings."""

import torch

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.lookup import construct
from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.compile.compiler import Compiler
from rltrain.config.settings import RunSettings
from rltrain.data.hindsight.goal_steps import GoalTask
from rltrain.data.replay.storage import Placement
from rltrain.envs.vector import VectorEnv
from rltrain.envs.wrappers.stack import stack_for
from rltrain.errors import InputError, RunError
from rltrain.maths.normalizers import RewardNormalizer
from rltrain.networks.factory import Networks
from rltrain.networks.frozen import freeze_weights, hold_statistics
from rltrain.networks.inputs import ObservationNormalizer
from rltrain.networks.precision import layers_for_bfloat16
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.system.tracebacks import describe_error


def build_algorithm(
    settings: RunSettings,
    spaces: Spaces,
    device: torch.device,
    ranks: Ranks,
    training: bool = True,
    placement: Placement | None = None,
    envs: VectorEnv | None = None,
) -> Algorithm:
    algo = settings.algorithm()
    num_envs = envs.num_envs if envs else settings.env.num_envs or 1
    goals = GoalTask(envs) if envs and algo.needs_goals() else None
    built_in = {name: options for name, options in settings.wrappers.items() if "_target_" not in options}
    observation_options = built_in.get("normalize_observation", {})
    reward_options = built_in.get("normalize_reward", {})
    reward_limit = stack_for("train", built_in).get("clip_reward", {}).get("limit")
    compiles = training and settings.compile is True
    threads = torch.get_num_threads()
    # Orthogonal weights depend on the thread count. Every rank starts from the same ones.
    torch.set_num_threads(1)
    try:
        gpus = [device.index or 0] if device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus), device:
            # torch.manual_seed would also reseed every other GPU of the caller's.
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(derive_seed(settings.seed, "weights"))
            context = Context(
                spaces,
                Networks(spaces, settings.network, ObservationNormalizer(spaces, **observation_options)),
                RewardNormalizer(num_envs, spaces.num_agents, algo.gamma, **reward_options),
                num_envs,
                device,
                Random(derive_seed(settings.seed, "sampling", ranks.rank), device),
                Compiler(compiles, captures=compiles and settings.cuda_graphs is not False and device.type == "cuda"),
                ranks,
                training,
                placement,
                goals,
                reward_limit=reward_limit,
            )
            algorithm = _construct(algo, context).eval()
            if training and settings.network.freeze:
                context.frozen.extend(freeze_weights(algorithm, settings.network.freeze))
                hold_statistics(algorithm, context.networks, is_warm_start=bool(settings.init_from))
    finally:
        torch.set_num_threads(threads)
    for layer in layers_for_bfloat16(algorithm) if training and settings.precision == "bfloat16" else ():
        layer.in_bfloat16 = True
    if training and gpus:  # dropout draws from this generator, and each rank needs a stream of its own
        torch.cuda.default_generators[gpus[0]].manual_seed(derive_seed(settings.seed, "gpu", ranks.rank))
    if settings.has_own_algorithm or settings.network.is_custom:
        context.compiler.guard()
    return algorithm


def _construct(algo: AlgorithmSettings, context: Context) -> Algorithm:
    try:
        return construct(algo, context)
    except Exception as error:
        if ":" not in algo.kind or isinstance(error, InputError | RunError):
            raise
        raise InputError(f"building {algo.kind} raised{describe_error(error)}") from error
