"""Format 2 had its own class for wrappers.sticky_actions, whose checksums must not make a resume look inexact."""

from rltrain.runs.migrations.format_2 import convert_training_state


def test_only_a_fingerprint_with_the_former_wrapper_is_dropped():
    envs = [{"fingerprint": {"StickyActions.previous": 1, "Maze.level": 2}}, {"fingerprint": {"Maze.level": 2}}]
    convert_training_state({"learner": {"replay": None}, "ranks": [{"collector": {"envs": envs}}]})
    assert [env["fingerprint"] for env in envs] == [None, {"Maze.level": 2}]
