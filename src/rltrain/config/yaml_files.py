"""Reads YAML as people save it, and writes it so that it reads back the same."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError
from yaml.reader import Reader, ReaderError

from rltrain.config.keys import map_tree
from rltrain.config.omegaconf_internals import get_yaml_loader
from rltrain.config.yaml_typing import TAB_WIDTHS, explain, first_mixed_tab, with_plain_spaces
from rltrain.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = [f"{_TAG}{name}" for name in ("null", "bool", "int", "float", "str", "seq", "map")]


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader, which reads 1e3 as a number and a date as text, limited to values that a run can store."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if key.tag != f"{_TAG}merge"]
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key in keys:  # OmegaConf looks only at text, while 1, 1.0 and true are one key too
            if (name := self.construct_object(key)) in seen:
                raise ConstructorError(None, None, f"found duplicate key {key.value}", key.start_mark)
            seen.add(name)
        return mapping

    def refuse(self, node: yaml.Node) -> None:
        problem = f"{node.tag.replace(_TAG, '!!')} is not a plain value. Write a number, text, a list or a mapping"
        raise ConstructorError(None, None, problem, node.start_mark)


_Loader.yaml_constructors = {tag: _Loader.yaml_constructors[tag] for tag in _PLAIN_TAGS}
_Loader.add_constructor(None, _Loader.refuse)
_Loader.add_constructor(f"{_TAG}python/tuple", _Loader.construct_yaml_seq)  # as yaml.dump writes one
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\.[0-9]+([eE][-+]?[0-9]+)?$"), list("-+."))


def read_yaml(path: Path) -> tuple[dict[str, Any], str]:
    """Return a file's mapping and its text."""
    values, text = read_values(path)
    if not isinstance(values, dict | None):
        raise InputError(f"{path} should hold `key: value` lines, with a space after each colon.")
    return values or {}, text


def read_values(path: Path) -> tuple[Any, str]:
    """Return whatever a file holds, and its text."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a config file.")
    data = path.read_bytes()
    try:
        text = data.decode(Reader(data).encoding or "utf-8").removeprefix("\ufeff")
    except ReaderError as error:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text at position {error.position}. Save it as UTF-8."
        ) from None
    try:
        return _parse(text, path)
    except RecursionError:
        raise too_large(path) from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}{explain(error)}") from None


def _parse(text: str, path: Path) -> tuple[Any, str]:
    """Return the values, and the text with plain spaces. Tabs mixed with spaces must have only one valid reading."""
    tab_line = first_mixed_tab(text)
    readings = []
    for tab_width in TAB_WIDTHS if tab_line else TAB_WIDTHS[:1]:
        try:
            plain = with_plain_spaces(text, tab_width)
            values = yaml.load(plain, _Loader)
        except yaml.YAMLError:
            if not tab_line:
                raise
            continue
        check_size(values, path)
        readings.append((values, plain))
    if not readings or any(repr(values) != repr(readings[0][0]) for values, _ in readings):
        raise InputError(f"{path}, line {tab_line}: this file is indented with both tabs and spaces. Use only spaces.")
    return readings[0]


def too_large(source: Path | str) -> InputError:
    return InputError(f"{source} is too large: the limits are {MAX_VALUES:,} values and {MAX_DEPTH} levels.")


def check_size(values: Any, source: Path | str, depth: int = 0) -> None:
    """Refuse too many or too deeply nested values. A few YAML aliases can stand for billions of them."""
    pending = [(values, depth)]
    count = 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise too_large(source)
        if isinstance(value, dict | list):
            pending += [(part, depth + 1) for part in (value.values() if isinstance(value, dict) else value)]


class _Quoted(str):
    pass


yaml.SafeDumper.add_representer(_Quoted, lambda dumper, text: dumper.represent_scalar(f"{_TAG}str", str(text), '"'))


def with_text_quoted(values: Any) -> Any:
    """Mark the text that `yaml.safe_dump` must quote. It would leave "1e3" bare, and fold some line breaks."""
    loader = _Loader("")

    def mark(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_safe = value.isprintable() and loader.resolve(yaml.ScalarNode, value, (True, False)) == f"{_TAG}str"
        return value if is_safe else _Quoted(value)

    return map_tree(values, mark, mark)


def to_yaml(values: Any) -> str:
    return yaml.safe_dump(with_text_quoted(values), sort_keys=False, allow_unicode=True)
