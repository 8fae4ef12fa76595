"""Episodes as columns."""

from rltrain.envs.episode_table import EpisodeTable, joined
from rltrain.envs.vector import Episode

EPISODES = [
    Episode(3, [1.0, 2.0], 3.0, 7, {"info/lives": 2.0}),
    Episode(0, [0.5, 0.0], 0.5, 1, {}),
    Episode(1, [4.0, 4.0], 8.0, 2, {"success_rate": 1.0, "info/lives": 0.0}),
]


def test_lists_and_tables_with_different_measures_join_in_order():
    table = joined([EPISODES[:1], [], EpisodeTable.of(EPISODES[1:2]), EpisodeTable.of(EPISODES[2:])])
    assert list(table) == EPISODES and table[-2:] == EPISODES[1:]
    assert [type(value) for value in table[0]] == [int, list, float, int, dict]
    assert joined([[], []]) == []
