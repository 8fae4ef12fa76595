"""The base of every typed settings class, and the value types that they share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from rltrain.errors import InputError, suggest


def _number(value: Any) -> Any:
    """Accept the ways people write numbers ("1e6", "1_000"), but not a boolean."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        try:
            return int(value) if value.isdigit() else float(value)
        except ValueError:
            raise ValueError("should be a number") from None
    return value


Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
ScheduleKind = Literal["constant", "linear", "cosine", "exponential"]


class Schema(pydantic.BaseModel):
    """Settings whose values come from YAML. The defaults live there, not here."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True, ser_json_inf_nan="constants")

    # Keys that only matter while another key, the switch, is true or set.
    switches: ClassVar[dict[str, tuple[str, ...]]] = {}

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError(cls._explain(error.errors()[0], values, section)) from None

    @classmethod
    def _explain(cls, error: Mapping[str, Any], values: Any, section: str) -> str:
        path = [section] if section else []
        known = cls.model_fields
        for part in error["loc"]:
            if not isinstance(values, Mapping):  # the rest names a list item or a member of a union
                break
            path.append(str(part))
            values = values.get(part)
            if part in known:
                known = getattr(known[part].annotation, "model_fields", known)
        key = ".".join(path)
        if error["type"] == "extra_forbidden":
            return f"unknown key {key}. {suggest(path[-1], known)}"
        if error["type"] == "missing":
            return f"{key} is missing. Set it on the command line or in your YAML."
        rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if isinstance(values, Mapping) and error["type"] == "value_error":
            return rule
        return f"{key}={values!r:.60} is not allowed: it {rule}." if rule.startswith("should") else f"{key}: {rule}."

    def unused_keys(self) -> dict[str, str]:
        """The keys that the other values leave without effect, each with the reason."""
        unused: dict[str, str] = {}
        for base in type(self).__mro__:
            for switch, keys in vars(base).get("switches", {}).items():
                if not getattr(self, switch):
                    unused |= dict.fromkeys(keys, f"{switch} is off")
        for key, value in self:
            if key.endswith("_schedule") and value in ("constant", "adaptive"):
                unused[key.removesuffix("_schedule") + "_final"] = f"{key} is {value}"
        return unused
