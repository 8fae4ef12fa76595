"""YAML as editors, web pages and chat tools leave it."""

from pathlib import Path

import pytest

from rltrain.config.yaml_files import read_yaml, to_yaml
from rltrain.errors import InputError

CLEAN = "algo:\n  lr: 0.5 # rate\n  sizes: [1, 2]\n  names:\n    - a\nseed: 3\n"
VALUES = {"algo": {"lr": 0.5, "sizes": [1, 2], "names": ["a"]}, "seed": 3}


def read(text):
    Path("a.yaml").write_text(text, encoding="utf-8")
    return read_yaml(Path("a.yaml"))[0]


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000", "\t"])
@pytest.mark.parametrize(
    ("old", "new"), [(": ", ":_"), (":", "_:"), ("\n", "_\n"), (", ", ",_"), (" #", "_#"), ("- ", "-_")]
)
def test_an_odd_space_beside_syntax_is_a_space(space, old, new):
    assert read(CLEAN.replace(old, new.replace("_", space))) == VALUES


def test_a_tab_among_spaces_is_read_where_it_has_one_meaning():
    assert read(CLEAN.replace("  sizes", "\tsizes")) == VALUES


def test_odd_characters_within_text_are_kept():
    values = {"a": "x\xa0y", "b": "\xa0x\t", "c": "\u200b"}
    assert read(to_yaml(values)) == values and read("a: x\xa0y") == {"a": "x\xa0y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env:\n  kwargs:\n\tsize: 1", "line 3: .*both tabs and spaces"),
        ("```yaml\nseed: 1\n```", "line 1: .*Markdown"),
        ("a: 1\nb:2\nc: 3", "line 2: .*a space after it"),
        ("a:\n    b: 1\n  c: 2", "line 3: .*indentation"),
        ("a: 1\n\u200bb: 2", "line 2: .*invisible character"),
        ("a: \u201cx\u201d", "curly quotes"),
        ("a: \u22121", "typographic dash"),
    ],
)
def test_a_slip_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
