"""Adds the entries that a resume reads, and that a checkpoint of format 1 or 2 may lack."""

from typing import Any


def add_absent_entries(checkpoint: dict[str, Any]) -> None:
    """Add empty records of the user's callbacks, attributes, code and dataset."""
    checkpoint.setdefault("attributes", None)
    checkpoint.setdefault("data", None)
    if checkpoint.get("code") is None:
        checkpoint["code"] = {}
        checkpoint["env_caveats"] = ["the release that saved it recorded too little to tell that the env is as it was"]
    for rank in checkpoint.get("ranks", []):
        rank.setdefault(
            "callbacks", {"states": {}, "logged": {}, "failed_hook": None, "has_lent_algorithm": False, "set_by": {}}
        )
