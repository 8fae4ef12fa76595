"""Settles every choice that a config leaves open, and refuses what cannot work, before anything is written."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.compile.compiler import missing_compiler
from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.compose import shipped_algorithms
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import Usage, choose_source, find_source
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.scripts.script import Script
from rltrain.envs.source import EnvSource
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError
from rltrain.networks.encoders import default_image_features
from rltrain.networks.entities import choose_entity_values
from rltrain.networks.factory import choose_encoder, choose_keys
from rltrain.runtime.devices import choose_device
from rltrain.runtime.ranks import Ranks
from rltrain.setup.auto_device import faster_device
from rltrain.setup.env_setup import env_factory, evaluation_factory
from rltrain.setup.games import check_game, values_for_game
from rltrain.setup.many_envs import values_for_many_envs
from rltrain.setup.sizes import check_sizes
from rltrain.spaces.agents import Spaces
from rltrain.system.machine import allowed_cores
from rltrain.trackers.tracker import check_installed

log = logging.getLogger("rltrain")

MAX_AUTO_THREADS = 16
HIDDEN_AFTER_SMALL_CNN = [128]
# Compiling saves roughly these seconds on a gradient step, on an acting step, and on each sample of a batch.
SECONDS_SAVED_ON_A_CPU = (2e-3, 1e-4, 5e-7)
SECONDS_SAVED_ON_A_GPU = (4e-3, 1e-3, 0.0)
# It saves this many times as much on a gradient step of attention, which is many more small operations.
ATTENTION_SAVES = 3
# It costs about this long with an empty cache.
COMPILE_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    settings: RunSettings  # every `auto` has been settled, apart from the device
    algo: AlgorithmSettings
    source: EnvSource
    device: torch.device
    num_envs: int
    threads: int
    video_recorder: VideoRecorder | None  # a batched simulator needs none, since it is filmed as it runs
    device_reason: str = ""  # why device=auto chose that device

    @property
    def spaces(self) -> Spaces:
        return self.source.spaces


def fitting_algorithms(spaces: Spaces) -> list[str]:
    """Return the shipped algorithms that fit these spaces. For one agent, leave out the multi-agent aliases."""
    aliases = ("iac", "snac", "ippo", "mappo") if spaces.num_agents == 1 else ()
    return [algo.name for algo in shipped_algorithms() if algo.name not in aliases and not _misfit(algo, spaces)]


def _misfit(algo: AlgorithmSettings, spaces: Spaces) -> str | None:
    if spaces.seats and (algo.is_offline or algo.only_imitates):
        return "it imitates given actions, and a game is learned by playing"
    if (reason := algo.incompatibility(spaces)) and spaces.seats and not algo.incompatibility(spaces.by_seat):
        return "it trains a team, and in a game each seat plays for itself"
    return reason


def check_fit(settings: RunSettings, spaces: Spaces) -> None:
    algo = settings.algorithm()
    if reason := _misfit(algo, spaces):
        raise InputError(
            f"{algo.name} does not fit {settings.env.name} ({spaces.describe()}): {reason}. "
            f"These do: {', '.join(fitting_algorithms(spaces))}."
        )


def make_plan(
    settings: RunSettings,
    ranks: Ranks,
    cores: int | None = None,
    stored_spaces: Spaces | None = None,
    env_callers: Sequence[str] = (),
    saved_on: str | None = None,
    beside_envs: Sequence[object] = (),
    teacher: Script | None = None,
    explicit_keys: Collection[str] | None = None,
    players: tuple[Script, ...] = (),
) -> Plan:
    """Return the plan of a run.

    `env_callers` names the callbacks that may call the envs' methods. `saved_on` is a resumed run's type of device.
    `beside_envs` are all the callbacks, which may tie the envs to this process.
    A run that begins now gives its `explicit_keys`, so that its other defaults can follow the number of envs.
    `players` are the scripted opponents of a game.
    """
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

    for_simulator = "cpu" if settings.device == "auto" and saved_on == "cpu" else str(device)
    factory = replace(env_factory(settings, stored_spaces, ranks.rank, for_simulator), script=teacher, players=players)
    if factory.given:
        factory.given.prepare(num_envs, evaluates=settings.eval.episodes > 0)
    if env_callers and settings.env.backend == "auto" and find_source("native", factory):
        remedy = "If it never uses run.envs, give its class calls_envs = False."
        log.info("The callback %s may call the envs, so the faster native backend is off. %s", env_callers[0], remedy)
        factory = replace(factory, takes_calls=True)
    usage = Usage(0 if algo.is_offline else settings.total_steps // ranks.count, beside_envs)
    source = choose_source(settings.env.backend, factory, num_envs, threads, settings.env.timeout_seconds, usage)
    try:
        check_fit(settings, source.spaces)
        settings = settings.changed(values_for_game(settings, source, explicit_keys))
        if source.spaces.seats:
            check_game(settings)
            if (wanted := settings.env.num_envs or num_envs) != num_envs:
                num_envs = wanted
                source = choose_source(settings.env.backend, factory, wanted, threads, source.timeout, usage)
        num_envs = source.size(num_envs)
        if explicit_keys is not None:
            settings = settings.changed(values_for_many_envs(settings, num_envs, explicit_keys))
        settings = settings.changed(_open_values(settings, source, num_envs) | {"threads": threads})
        algo = settings.algorithm()
        algo.check(source.spaces, settings.network, num_envs)
        device, reason = faster_device(settings, source, num_envs, device, saved_on)
        settings = settings.changed({"compile": _should_compile(settings, algo, num_envs, ranks, device)})
        check_sizes(settings, source.spaces, num_envs, device)
        video_recorder = video_recorder_for(settings, source.spaces) if settings.eval.video and ranks.is_main else None
    except BaseException:
        source.close()
        raise
    return Plan(settings, algo, source, device, num_envs, threads, video_recorder, reason)


def _open_values(settings: RunSettings, source: EnvSource, num_envs: int) -> dict[str, Any]:
    """Return a value for each key that a config may leave open, by its dotted name, apart from `compile`."""
    algo = settings.algorithm(num_envs)
    network = settings.network
    encoder = choose_encoder(network.encoder, source.spaces)
    features = default_image_features(encoder, source.spaces)
    hidden, activation = algo.default_layers(encoder.endswith("_cnn"))
    hidden = HIDDEN_AFTER_SMALL_CNN if encoder == "small_cnn" else hidden
    values: dict[str, Any] = {
        "network.encoder": encoder,
        "network.hidden": hidden if network.hidden is None else network.hidden,
        "network.image_features": features if network.image_features is None else network.image_features,
        "network.activation": network.activation or activation,
        "network.layer_norm": algo.uses_layer_norm() if network.layer_norm is None else network.layer_norm,
    } | choose_keys(network, source.spaces)
    values |= choose_entity_values(network, source.spaces)
    network = network.model_copy(update={key.removeprefix("network."): value for key, value in values.items()})
    values["precision"] = "float32" if settings.precision == "auto" else settings.precision
    algo = settings.algorithm(num_envs, algo.shares_layers(network, source.spaces))
    values |= {f"algo.{key}": getattr(algo, key) for key in AUTOMATIC_KEYS if settings.algo.get(key) == "auto"}
    # A requested number of envs stays, so that the same command continues a simulator which ignores it.
    values |= {"env.num_envs": settings.env.num_envs or num_envs, "env.backend": source.backend}
    given_env = source.factory.given
    if given_env and settings.env.id.endswith(f":{settings.env.name}"):
        values["env.name"] = given_env.name  # the class that a Python function builds is known only now
    return values


def video_recorder_for(settings: RunSettings, spaces: Spaces, script: Script | None = None) -> VideoRecorder | None:
    if settings.env.backend == "batched":
        return None
    if not settings.eval.episodes:
        raise InputError("eval.video needs evaluations, and eval.episodes=0 turns them off. Leave one of them out.")
    # The copy that is filmed is numbered after those that evaluate.
    factory = evaluation_factory(settings, spaces, script=script).for_copy(settings.env.num_envs or 1)
    spaces = probe_spaces(factory) if spaces.sets else spaces  # evaluation may have other numbers of entities
    return VideoRecorder(factory, spaces, settings.env.timeout_seconds)


def _should_compile(
    settings: RunSettings, algo: AlgorithmSettings, num_envs: int, ranks: Ranks, device: torch.device
) -> bool:
    wanted = settings.compile
    if wanted == "auto":
        steps = settings.total_steps // ranks.count
        per_update, per_act, per_sample = SECONDS_SAVED_ON_A_GPU if device.type == "cuda" else SECONDS_SAVED_ON_A_CPU
        per_update += per_sample * (algo.batch_size or algo.horizon * num_envs)
        if settings.network.encoder == "attention":
            per_update *= ATTENTION_SAVES
        saved = algo.expected_updates(steps, num_envs) * per_update + steps / num_envs * per_act
        wanted = saved > COMPILE_SECONDS or (settings.cuda_graphs is True and device.type == "cuda")
    if wanted and (reason := missing_compiler(device)):
        log.warning("Training eagerly, which is slower: %s.", reason)
        return False
    return wanted
