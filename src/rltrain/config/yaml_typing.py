"""Repairs the odd spaces that editors, web pages and chat tools leave in YAML, and explains their other mistakes."""

import re
from typing import Any

import yaml

TAB_WIDTHS = (4, 2, 8)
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


def first_mixed_tab(text: str) -> int | None:
    """Return the first line that is indented with a tab, if the file is indented with spaces too."""
    indents = list(_INDENT.finditer(text))
    tab = next((indent for indent in indents if "\t" in indent[0]), None)
    if tab is None or not any(" " in indent[0] for indent in indents):
        return None
    return text.count("\n", 0, tab.start()) + 1


def with_plain_spaces(text: str, tab_width: int) -> str:
    """Turn tabs and odd spaces into plain ones, except within a name or a value."""
    text = re.sub(r"(?m)^[^\S\r\n]+", lambda indent: _ODD_SPACES.sub(" ", indent[0]).expandtabs(tab_width), text)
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


def explain(error: Exception) -> str:
    """Return what follows the file's name in a message: the line, and the cause."""
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    # The parser notices that a colon is missing only on the next line.
    mark = getattr(error, "context_mark" if "expected ':'" in problem else "problem_mark", None)
    cause = next((cause for words, cause in _CAUSES.items() if words in problem), problem)
    return f"{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {cause}."
