"""The keys under `network`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rltrain.errors import InputError
from rltrain.schema import Count, Schema, Text, Whole, key

CNNS = ("small_cnn", "nature_cnn", "impala_cnn")
ENCODERS = ("auto", "mlp", "attention", *CNNS)
MAX_MEMORY = 8192

Widths = Annotated[list[Annotated[Count, Field(le=65536)]], Field(max_length=64)]
Names = Annotated[
    Annotated[list[Text], Field(max_length=256)],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names or []),
]
KeyChoice = Annotated[
    Annotated[list[Text], Field(min_length=1)] | Literal["all"] | None,
    BeforeValidator(lambda keys: [keys] if isinstance(keys, str | int) and keys != "all" else keys),
]


class MemorySettings(Schema):
    cell: Literal["gru", "lstm"] = key(..., "The recurrent cell: gru or lstm.")
    size: Annotated[Count, Field(le=MAX_MEMORY)] = key(64, "The width of the hidden state.")
    action_embedding: Annotated[Whole, Field(le=MAX_MEMORY)] = key(
        16, "The width of the previous action's embedding. With 0, the network does not read that action."
    )
    sequence_length: Count = key(
        16,
        "The most steps that a gradient flows back through. "
        "An on-policy algorithm takes the longest length up to this that divides algo.horizon.",
    )
    burn_in: Whole = key(8, "The steps that warm up the hidden state before each replayed sequence.")


class NetworkSettings(Schema):
    name: str = key(..., "The network's label, which network= sets.")
    encoder: str = key(
        "auto",
        "The layers that read the observation: mlp, small_cnn, nature_cnn, impala_cnn, attention or your own "
        "module:Class. With auto, images get a CNN, sets of entities attention, and anything else an MLP.",
    )
    kwargs: dict[str, Any] = key({}, "The arguments of your own encoder.")
    hidden: Widths | None = key(
        None,
        "The widths of the layers after the encoder. With null, they are [64, 64] on-policy, [256, 256] off-policy, "
        "[512] after a CNN and [128] after small_cnn.",
    )
    actor_hidden: Widths | None = key(None, "The actor's widths, in place of hidden. With null, it has hidden's.")
    critic_hidden: Widths | None = key(
        None, "The critic's widths, in place of hidden. A Q-network that acts takes either this or actor_hidden."
    )
    activation: Literal["tanh", "relu", "elu", "silu"] | None = key(
        None, "The activation: tanh, relu, elu or silu. With null, on-policy MLPs use tanh, and all others relu."
    )
    layer_norm: bool | None = key(
        None, "Whether layer norm comes before each activation. With null, PQN and replay with demonstrations have it."
    )
    image_features: Annotated[Whole, Field(le=MAX_MEMORY)] | None = key(
        None,
        "The width to which a linear layer, layer norm and tanh reduce each image's CNN features. With 0, they do not. "
        "null is 50 where the observation also has a vector, such as a robot's joints, and otherwise 0.",
    )
    actor_keys: KeyChoice = key(
        None,
        "The observation's keys that the actor reads, as a list or all. "
        "With null, it reads all but those named critic or privileged, such as privileged_state.",
    )
    critic_keys: KeyChoice = key(None, "The observation's keys that the critic reads. With null or all, it reads all.")
    agent_embedding: Annotated[Whole, Field(le=MAX_MEMORY)] = key(
        0, "The width of a learned agent-ID embedding, for agents that share weights. With 0, there is none."
    )
    picks: Text = key(
        "auto",
        "The key whose rows the Discrete action chooses among (observation, if there are no keys), or none. "
        "auto finds a key that has one row for each entry of the action mask.",
    )
    entity_width: Annotated[Count, Field(le=MAX_MEMORY)] = key(32, "The number of features of each entity of a set.")
    attention_layers: Annotated[Whole, Field(le=64)] | None = key(
        None,
        "The rounds in which entities attend to each other, and messages pass along a graph's edges. "
        "With null, there is 1, or 2 for a graph with edges.",
    )
    attention_heads: Count = key(2, "The heads of the attention between entities. They must divide entity_width.")
    memory: MemorySettings | None = key(None, "The recurrent layer, which network=gru and network=lstm add.")
    freeze: Names = key(
        [],
        "What does not learn: any of encoder, hidden, actor and critic, or patterns for the names of weights. "
        "The batch statistics of frozen layers, and the normaliser that feeds them, stand still too.",
    )

    @property
    def is_custom(self) -> bool:
        return self.encoder not in ENCODERS

    def keys_of(self, role: Literal["actor", "critic"]) -> list[str] | None:
        """Return the observation's keys that this network reads, or None if it reads all of them."""
        keys = self.actor_keys if role == "actor" else self.critic_keys
        return keys if isinstance(keys, list) else None

    def hidden_of(self, role: Literal["actor", "critic"]) -> list[int] | None:
        """Return the widths of this network's hidden layers."""
        widths = self.actor_hidden if role == "actor" else self.critic_hidden
        return self.hidden if widths is None else widths

    def q_hidden(self) -> list[int] | None:
        """Return the widths of a Q-network, which is both actor and critic."""
        if None not in (self.actor_hidden, self.critic_hidden) and self.actor_hidden != self.critic_hidden:
            raise InputError(
                "network.actor_hidden and network.critic_hidden differ, but here one Q-network is both. Give only one."
            )
        return self.hidden_of("critic") if self.actor_hidden is None else self.actor_hidden

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.is_custom else {"kwargs": "the encoder is a built-in one"}
        if self.encoder not in (*CNNS, "attention"):
            unused["image_features"] = "the encoder has no built-in CNN"
        if self.encoder != "attention":
            names = ["attention_layers", "attention_heads", *(["entity_width"] if self.picks == "none" else [])]
            unused |= dict.fromkeys(names, "the encoder is not attention")
        return unused
