"""The base of every settings class. Such a class is the one home of its keys' types, defaults and descriptions."""

import copy
import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import BeforeValidator, Field

from rltrain.errors import InputError, suggest
from rltrain.sb3_names import sb3_hint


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


def key(default: Any, description: str, *, needs: str | tuple[str, ...] = ()) -> Any:
    """Declare a config key. A default of `...` means that it has none.

    `needs` names the keys of the same class that must be true, or above 0, for this key to have an effect.
    An entry such as `noise=ou` asks for that value instead.
    A subclass gives a key another default as plain `name: type = value`, and inherits the rest.
    """
    names: list[Any] = [needs] if isinstance(needs, str) else list(needs)
    return Field(default, description=description, validate_default=True, json_schema_extra={"needs": names})


class Declaration(NamedTuple):
    default: Any
    description: str
    needs: list[str]


class Schema(pydantic.BaseModel):
    """A set of config keys, each declared with `key`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True, ser_json_inf_nan="constants")

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """Return the keys that this class or a base declares with `key`, each with this class's default."""
        declared: dict[str, Declaration] = {}
        for base in reversed(cls.__mro__):
            fields = base.model_fields if issubclass(base, Schema) else {}
            for name in [name for name in inspect.get_annotations(base) if name in fields]:
                field = fields[name]
                default = ... if field.is_required() else field.get_default(call_default_factory=True)
                extra: Any = field.json_schema_extra
                if isinstance(extra, dict) and "needs" in extra:
                    declared[name] = Declaration(default, field.description or "", extra["needs"])
                elif name in declared and default is not ...:
                    declared[name] = declared[name]._replace(default=default)
        return declared

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        declared = cls.declarations().items()
        return {name: copy.deepcopy(entry.default) for name, entry in declared if entry.default is not ...}

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError(cls._explain(error.errors()[0], values, section)) from None

    @classmethod
    def _explain(cls, error: Mapping[str, Any], values: Any, section: str) -> str:
        """Turn one of pydantic's errors into a message that names the dotted key."""
        path = [section] if section else []
        fields = cls.model_fields
        for part in error["loc"]:
            if not isinstance(values, Mapping):  # the rest names a list item or a member of a union
                break
            path.append(str(part))
            values = values.get(part)
            if part in fields:
                fields = getattr(fields[part].annotation, "model_fields", fields)
        name = ".".join(path)
        if error["type"] == "extra_forbidden":
            hint = sb3_hint(path[-1], values, fields if section == "algo" else None)
            return f"unknown key {name}. {hint or suggest(path[-1], fields)}"
        if error["type"] == "missing":
            return f"{name} is missing. Set it on the command line or in your YAML."
        rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if isinstance(values, Mapping) and error["type"] == "value_error":
            return rule
        return f"{name}={values!r:.60} is not allowed: it {rule}." if rule.startswith("should") else f"{name}: {rule}."

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that the other values leave without effect, each with the reason."""
        unused: dict[str, str] = {}
        for name, declaration in self.declarations().items():
            for switch, _, wanted in (need.partition("=") for need in declaration.needs):
                value = getattr(self, switch)
                if not value or (wanted and value != wanted):
                    unused.setdefault(name, f"{switch} is {value or 'off'}")
        return unused
