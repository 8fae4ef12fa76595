"""Reads YAML as editors, web pages and chat tools leave it, and writes it so that it reads back the same."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError
from yaml.reader import Reader, ReaderError

from rltrain.config.keys import map_tree
from rltrain.config.omegaconf_internals import get_yaml_loader
from rltrain.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = [f"{_TAG}{name}" for name in ("null", "bool", "int", "float", "str", "seq", "map")]
# The no-break space, and Unicode's other spaces that have a width.
_ODD_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")
_INDENT = re.compile(r"(?m)^[ \t]+(?=[^\s#])")
# YAML would take these characters for a part of a name or a value. Each pattern has its message.
_STRAY_CHARACTERS = {
    "[\u200b\u2060\ufeff]": "an invisible character stands in {}. Type it again",
    "^[\u2018\u201c\u201e].*[\u2019\u201c\u201d]$": "{} has curly quotes. Use straight ones, or none",
    "^[\u2013\u2014\u2212][ .\\d]": "{} begins with a typographic dash. Use a plain -",
}
# Plainer messages, by the words in the parser's own.
_CAUSES = {
    "found character '`'": "remove the ``` lines, which belong to Markdown",
    "could not find expected ':'": "write `key: value`, with a plain colon and a space after it",
    "mapping values are not allowed": "check this line's indentation, and that the line above has a space after its "
    "colon. A value that holds a colon and a space needs quotes",
    "expected <block end>": "check this line's indentation, which should match the keys beside it",
}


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
        text = _with_plain_spaces(text)
        values = yaml.load(text, _Loader)
    except RecursionError:
        raise too_large(path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}{_explain(error)}") from None
    check_size(values, path)
    if not isinstance(values, dict | None):
        raise InputError(f"{path} should hold `key: value` lines, with a space after each colon.")
    return values or {}, text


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


def _with_plain_spaces(text: str) -> str:
    """Turn tabs and odd spaces into plain ones, except within a name or a value."""
    indents = "".join(_INDENT.findall(text))
    if "\t" in indents and " " in indents:  # the nesting would depend on the width of a tab
        raise ValueError("it is indented with both tabs and spaces. Use only spaces")
    text = re.sub(r"(?m)^[^\S\r\n]+", lambda indent: _ODD_SPACES.sub(" ", indent[0]).expandtabs(4), text)
    if text.isascii() and "\t" not in text:
        return text
    characters = list(_ODD_SPACES.sub(" ", text).replace("\t", " "))
    scalars: list[Any] = [token for token in yaml.scan("".join(characters)) if isinstance(token, yaml.ScalarToken)]
    for token in scalars:
        span = slice(token.start_mark.index, token.end_mark.index)
        characters[span] = text[span].replace("\t", " ") if token.plain else text[span]
        if token.plain:
            _refuse_stray_characters(token)
    return "".join(characters)


def _refuse_stray_characters(token: Any) -> None:
    for pattern, problem in _STRAY_CHARACTERS.items():
        if re.search(pattern, token.value):
            raise yaml.MarkedYAMLError(problem=problem.format(f"{token.value!r:.40}"), problem_mark=token.start_mark)


def _explain(error: Exception) -> str:
    """Return what follows the file's name in a message: the line, and the cause."""
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    # The parser notices that a colon is missing only on the next line.
    mark = getattr(error, "context_mark" if "expected ':'" in problem else "problem_mark", None)
    cause = next((cause for words, cause in _CAUSES.items() if words in problem), problem)
    return f"{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {cause}."
