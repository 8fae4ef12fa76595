"""The schema behind conf/network."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rltrain.schema import Count, Schema, Whole

ENCODERS = ("auto", "mlp", "nature_cnn", "impala_cnn")
MAX_MEMORY = 8192

Widths = Annotated[list[Annotated[Count, Field(le=65536)]], Field(max_length=64)]


class MemorySettings(Schema):
    cell: Literal["gru", "lstm"]
    size: Annotated[Count, Field(le=MAX_MEMORY)]
    action_embedding: Annotated[Whole, Field(le=MAX_MEMORY)]
    sequence_length: Count


class NetworkSettings(Schema):
    name: str
    encoder: str
    kwargs: dict[str, Any]
    hidden: Widths | None
    activation: Literal["tanh", "relu", "elu", "silu"] | None
    layer_norm: bool
    agent_embedding: Annotated[Whole, Field(le=MAX_MEMORY)]
    memory: MemorySettings | None

    @property
    def is_custom(self) -> bool:
        return self.encoder not in ENCODERS

    def unused_keys(self) -> dict[str, str]:
        return {} if self.is_custom else {"kwargs": "the encoder is a built-in one"}
