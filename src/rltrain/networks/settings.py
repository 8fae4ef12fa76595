"""The schema behind conf/network."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rltrain.schema import Count, Schema, Text, Whole

CNNS = ("small_cnn", "nature_cnn", "impala_cnn")
ENCODERS = ("auto", "mlp", *CNNS)
MAX_MEMORY = 8192

Widths = Annotated[list[Annotated[Count, Field(le=65536)]], Field(max_length=64)]
KeyChoice = Annotated[
    Annotated[list[Text], Field(min_length=1)] | Literal["all"] | None,
    BeforeValidator(lambda keys: [keys] if isinstance(keys, str | int) and keys != "all" else keys),
]


class MemorySettings(Schema):
    cell: Literal["gru", "lstm"]
    size: Annotated[Count, Field(le=MAX_MEMORY)]
    action_embedding: Annotated[Whole, Field(le=MAX_MEMORY)]
    sequence_length: Count
    burn_in: Whole


class NetworkSettings(Schema):
    name: str
    encoder: str
    kwargs: dict[str, Any]
    hidden: Widths | None
    activation: Literal["tanh", "relu", "elu", "silu"] | None
    layer_norm: bool | None
    actor_keys: KeyChoice
    critic_keys: KeyChoice
    agent_embedding: Annotated[Whole, Field(le=MAX_MEMORY)]
    memory: MemorySettings | None

    @property
    def is_custom(self) -> bool:
        return self.encoder not in ENCODERS

    def keys_of(self, role: Literal["actor", "critic"]) -> list[str] | None:
        """None for all."""
        keys = self.actor_keys if role == "actor" else self.critic_keys
        return keys if isinstance(keys, list) else None

    def unused_keys(self) -> dict[str, str]:
        return {} if self.is_custom else {"kwargs": "the encoder is a built-in one"}
