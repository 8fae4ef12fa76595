"""Each env's own states of the global random generators."""

import numpy as np
import pytest

from rltrain.envs.restore.global_streams import GlobalStreams
from rltrain.seeding import derive_env_seed


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_each_stream_is_numpys_own_however_the_calls_interleave(draw):
    """NumPy draws normal numbers in pairs, so an odd count leaves a spare one that must stay with its stream."""
    np.random.seed(5)
    streams = [GlobalStreams(seed) for seed in (1, 2)]
    function = getattr(np.random, draw)
    drawn = [[*(each.call(function, 3) for each in streams), function(3)] for _ in range(250)]
    seeds = derive_env_seed(1, "global"), derive_env_seed(2, "global"), 5
    for values, seed in zip(np.swapaxes(drawn, 0, 1), seeds):
        assert values.ravel().tolist() == getattr(np.random.RandomState(seed), draw)(750).tolist()


def test_a_late_first_draw_comes_from_the_envs_stream_if_its_code_names_the_generator():
    streams = GlobalStreams(1, named={"numpy"})
    for _ in range(100):
        streams.call(int, 0)
    assert streams.call(np.random.random, None) == np.random.RandomState(derive_env_seed(1, "global")).random()
