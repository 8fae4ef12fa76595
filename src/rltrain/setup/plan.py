"""Settles every choice that a config leaves open, and refuses what cannot work, before anything is written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.compile.compiler import missing_compiler
from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.compose import shipped_algorithms
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import Usage, choose_source
from rltrain.envs.source import EnvSource
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError
from rltrain.networks.factory import choose_encoder, choose_keys
from rltrain.runtime.devices import choose_device
from rltrain.runtime.ranks import Ranks
from rltrain.setup.env_setup import env_factory, evaluation_factory
from rltrain.setup.sizes import check_sizes
from rltrain.spaces.agents import Spaces
from rltrain.system.machine import allowed_cores
from rltrain.trackers.tracker import check_installed

log = logging.getLogger("rltrain")

MAX_AUTO_THREADS = 16
AFTER_SMALL_CNN = [128]
# Rough seconds that compiling saves on a gradient step and on a step of acting, and that it costs with an empty cache.
SAVED_PER_GRADIENT_STEP = 2e-3
SAVED_PER_ACT = 1e-4
COMPILE_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    settings: RunSettings  # with nothing left open but the device
    algo: AlgorithmSettings
    source: EnvSource
    device: torch.device
    num_envs: int
    threads: int
    video_recorder: VideoRecorder | None

    @property
    def spaces(self) -> Spaces:
        return self.source.spaces


def fitting_algorithms(spaces: Spaces) -> list[str]:
    """The multi-agent names are left out for one agent, where they add nothing."""
    for_teams = ("iac", "snac", "ippo", "mappo") if spaces.num_agents == 1 else ()
    return [
        algo.name for algo in shipped_algorithms() if algo.name not in for_teams and not algo.incompatibility(spaces)
    ]


def check_fit(settings: RunSettings, spaces: Spaces) -> None:
    algo = settings.algorithm()
    if reason := algo.incompatibility(spaces):
        raise InputError(
            f"{algo.name} does not fit {settings.env.name} ({spaces.describe()}): {reason}. "
            f"These do: {', '.join(fitting_algorithms(spaces))}."
        )


def make_plan(
    settings: RunSettings,
    ranks: Ranks,
    cores: int | None = None,
    stored_spaces: Spaces | None = None,
    takes_calls: bool = False,
    callbacks: Sequence[object] | None = None,
) -> Plan:
    """`takes_calls` says that a callback may call the envs' methods. `callbacks` are as in `Usage`."""
    check_installed(settings.log.trackers)
    algo = settings.algorithm()
    if ranks.count > 1 and not algo.data_parallel:
        raise InputError(
            f"{algo.name} cannot run on several ranks: only A2C, PPO and their recurrent and multi-agent forms can. "
            "Run it without torchrun."
        )
    device = choose_device(settings.device, ranks.local_rank, ranks.local_count)
    threads = settings.threads
    if threads == "auto":
        threads = min(max(1, (cores or allowed_cores()) // ranks.local_count), MAX_AUTO_THREADS)
    num_envs = settings.env.num_envs or algo.default_num_envs

    factory = replace(env_factory(settings, stored_spaces, ranks.rank, str(device)), takes_calls=takes_calls)
    if factory.given:
        factory.given.prepare(num_envs, evaluates=settings.eval.episodes > 0)
    usage = Usage(0 if algo.is_offline else settings.total_steps // ranks.count, callbacks)
    source = choose_source(settings.env.backend, factory, num_envs, threads, settings.env.timeout_seconds, usage)
    try:
        settings = _settled(settings.changed({"threads": threads}), source, num_envs, ranks, device)
        video_recorder = video_recorder_for(settings, source.spaces) if settings.eval.video and ranks.is_main else None
    except BaseException:
        source.close()
        raise
    return Plan(settings, settings.algorithm(), source, device, source.size(num_envs), threads, video_recorder)


def _settled(settings: RunSettings, source: EnvSource, asked: int, ranks: Ranks, device: torch.device) -> RunSettings:
    spaces = source.spaces
    num_envs = source.size(asked)
    algo = settings.algorithm(num_envs)
    check_fit(settings, spaces)
    encoder = choose_encoder(settings.network.encoder, spaces)
    hidden, activation = algo.default_layers(encoder.endswith("_cnn"))
    hidden = AFTER_SMALL_CNN if encoder == "small_cnn" else hidden
    layer_norm = settings.network.layer_norm
    settings = settings.changed(
        {
            "compile": _should_compile(settings, algo, num_envs, ranks, device),
            # What was asked for stays, so that the same command continues a simulator which ignores it.
            "env.num_envs": settings.env.num_envs or num_envs,
            "env.backend": source.backend,
            "env.name": _name_of_env(settings, source),
            "network.encoder": encoder,
            "network.hidden": hidden if settings.network.hidden is None else settings.network.hidden,
            "network.activation": settings.network.activation or activation,
            "network.layer_norm": algo.default_layer_norm if layer_norm is None else layer_norm,
        }
        | choose_keys(settings.network, spaces)
    )
    algo = settings.algorithm(num_envs, algo.shares_layers(settings.network, spaces))
    automatic = [key for key in AUTOMATIC_KEYS if settings.algo.get(key) == "auto"]
    settings = settings.changed({f"algo.{key}": getattr(algo, key) for key in automatic})
    algo.check(spaces, settings.network, num_envs)
    check_sizes(settings, spaces, num_envs, device)
    return settings


def _name_of_env(settings: RunSettings, source: EnvSource) -> str:
    """What a function from Python builds is known only now."""
    given = source.factory.given
    return given.name if given and settings.env.id.endswith(f":{settings.env.name}") else settings.env.name


def video_recorder_for(settings: RunSettings, spaces: Spaces) -> VideoRecorder:
    if settings.env.backend == "batched":
        raise InputError("a batched simulator cannot be filmed. Use its own viewer, with the policy from rltrain.load.")
    # The copy that is filmed is numbered after those that evaluate.
    factory = evaluation_factory(settings, spaces).for_copy(settings.env.num_envs or 1)
    return VideoRecorder(factory, spaces, settings.env.timeout_seconds)


def _should_compile(
    settings: RunSettings, algo: AlgorithmSettings, num_envs: int, ranks: Ranks, device: torch.device
) -> bool:
    wanted = settings.compile
    if wanted == "auto":
        steps = settings.total_steps // ranks.count
        saved = algo.expected_updates(steps, num_envs) * SAVED_PER_GRADIENT_STEP + steps / num_envs * SAVED_PER_ACT
        wanted = saved > COMPILE_SECONDS or (settings.cuda_graphs is True and device.type == "cuda")
    if wanted and (reason := missing_compiler(device)):
        log.warning("Training eagerly, which is slower: %s.", reason)
        return False
    return wanted
