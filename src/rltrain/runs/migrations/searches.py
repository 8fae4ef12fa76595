"""Brings the record of what a search asks, as an earlier release stored it in the study, up to today's format."""

from typing import Any

# Each has the value that held before it was stored.
_ADDED_FIELDS: dict[str, Any] = {
    "eval.metric": "return",  # since format 2
    "eval.goal": "max",
    "automatic_keys": [],  # since format 3. Before, no key of an algorithm could be auto
}


def upgrade_question(question: dict[str, Any]) -> dict[str, Any]:
    return _ADDED_FIELDS | question
