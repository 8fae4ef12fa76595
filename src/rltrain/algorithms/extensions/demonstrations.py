"""Demonstrations in replay, as in RLPD (Ball et al. 2023): a fixed share of every batch is drawn from them.

They have a buffer of their own, so they are never diluted or overwritten. They come from a dataset, or from the run's
first steps. Their rewards are normalised and transformed exactly as the learner's own are.
"""

from typing import Annotated, Any

from pydantic import Field

from rltrain.algorithms.off_policy.base import OffPolicy
from rltrain.algorithms.settings import AlgorithmSettings, ExtensionKeys
from rltrain.data.datasets.loading import load_dataset
from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.mixed import MixedSampler
from rltrain.errors import InputError
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Positive, key
from rltrain.spaces.agents import Spaces


class DemonstrationKeys(ExtensionKeys):
    demonstration_share: Annotated[Positive, Field(lt=1)] = key(
        0.5, "The share of every batch that is drawn from the demonstrations, and not from replay."
    )

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        if schema.learns_from_replay:
            return None
        return "needs replay, as in sac or dqn. This algorithm can start from a bc run, with init_from"

    def uses_layer_norm(self) -> bool:
        """Ask for layer norm, which bounds the values of actions that the demonstrations do not show."""
        if not self.learns_from_replay:
            return super().uses_layer_norm()
        return not self.has_batch_norm

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        least = 2 * (network.memory.sequence_length if network.memory else 1)
        if self.learns_from_replay and self.batch_size < least:
            raise InputError(f"a batch must hold both replay and demonstrations. Raise algo.batch_size to {least}.")
        super().check(spaces, network, num_envs)


def replay_dataset(algorithm: OffPolicy) -> None:
    """Draw the demonstrations from the dataset `algo.demonstrations`."""
    settings: Any = algorithm.settings
    context = algorithm.context
    if not context.training:
        return
    costs = tuple(getattr(settings, "limits", ()))
    dataset = load_dataset(settings.demonstrations, algorithm.spaces, True, context.device, costs, needs_rewards=True)
    if algorithm.sequences and len(dataset) < algorithm.sequences.span:
        raise InputError(
            f"the demonstrations have {len(dataset)} steps, but one replayed sequence has {algorithm.sequences.span}. "
            "Record more, or lower network.memory.sequence_length."
        )
    if limit := context.reward_limit:
        dataset.steps.columns["reward"].clamp_(-limit, limit)
    algorithm.dataset = dataset
    _mix_in(algorithm, ReplayBuffer(dataset))


def replay_first_steps(algorithm: OffPolicy, steps: int) -> None:
    """Keep about this many of the run's first env steps as the demonstrations. Checkpoints then hold them.

    Call this while the algorithm is built for training. Its settings must have the `DemonstrationKeys`. Whole rollouts
    are kept for as long as `algorithm.replay.wants_demonstrations` is true, so that says when a teacher should play.
    It is true again in a run that was resumed without its replay.
    """
    num_envs = algorithm.context.num_envs
    least = max(algorithm.settings.horizon, algorithm.sequences.span if algorithm.sequences else 1)
    storage = algorithm.build_storage(max(-(-steps // num_envs), least) * num_envs)
    algorithm.replay.records_demonstrations = True
    _mix_in(algorithm, ReplayBuffer(storage, has_idle_steps=algorithm.spaces.has_idle_steps))


def _mix_in(algorithm: OffPolicy, demonstrations: ReplayBuffer) -> None:
    settings: Any = algorithm.settings
    replay = algorithm.replay
    replay.demonstrations = demonstrations
    replay.demonstration_share = settings.demonstration_share
    algorithm.gather = MixedSampler(replay, algorithm.gather, algorithm.sampler_of(demonstrations.storage))
    if demonstrations.storage.placement == "host":  # a compiled update reads only from its own device
        algorithm.whole_updates.clear()
