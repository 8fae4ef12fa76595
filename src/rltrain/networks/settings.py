"""The schema behind conf/network."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rltrain.schema import Count, Schema, Whole

ENCODERS = ("auto", "mlp", "nature_cnn", "impala_cnn")

Widths = Annotated[list[Annotated[Count, Field(le=65536)]], Field(max_length=64)]


class MemorySettings(Schema):
    cell: Literal["gru", "lstm"]
    size: Count
    action_embedding: Whole
    sequence_length: Count


class NetworkSettings(Schema):
    name: str
    encoder: str
    kwargs: dict[str, Any]
    hidden: Widths | None
    activation: Literal["tanh", "relu", "elu", "silu"] | None
    layer_norm: bool
    agent_embedding: Whole
    memory: MemorySettings | None

    @property
    def is_custom(self) -> bool:
        return self.encoder not in ENCODERS

    def unused_keys(self) -> dict[str, str]:
        return {} if self.is_custom else {"kwargs": "the encoder is a built-in one"}
