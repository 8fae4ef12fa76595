"""Decides whether `device=auto` trains on the machine's GPU or on its CPU."""

from typing import NamedTuple

import torch

from rltrain.config.settings import RunSettings
from rltrain.envs.source import EnvSource
from rltrain.runtime.transfers import HOST
from rltrain.setup.sizes import largest_network

# A GPU takes about a millisecond to act and to take a gradient step, however small the network is. A CPU takes as long
# when the weights times the batch size come to about this.
WORK_FOR_A_GPU = 1e7


class Choice(NamedTuple):
    device: torch.device
    reason: str = ""  # for the banner. It is empty if there was nothing to choose


def faster_device(
    settings: RunSettings, source: EnvSource, num_envs: int, offered: torch.device, saved_on: str | None
) -> Choice:
    """Choose between the `offered` device and the CPU. `saved_on` is the type of device that a resumed run had."""
    if settings.device != "auto" or offered == HOST:
        return Choice(offered)
    if saved_on in ("cpu", offered.type):
        return Choice(HOST if saved_on == "cpu" else offered, "a resumed run keeps the device that it had")
    if source.is_on_device:
        return Choice(offered, "the simulator runs there")
    if settings.network.is_custom:
        return Choice(offered, "the encoder is your own, and may be large")
    if settings.network.encoder == "attention":
        return Choice(offered, "attention runs on every entity")
    if settings.network.encoder != "mlp":
        return Choice(offered, "the network is convolutional")
    algo = settings.algorithm()
    weights = largest_network(settings, source.spaces)
    samples = (algo.batch_size or algo.horizon * num_envs) * source.spaces.num_agents
    work = f"a batch of {samples:,} through {weights:,} weights"
    if weights * samples >= WORK_FOR_A_GPU:
        return Choice(offered, f"{work} is enough work for a GPU")
    return Choice(HOST, f"the envs are on the host, and {work} is too little work for a GPU")
