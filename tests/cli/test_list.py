"""`rltrain list`"""

import re

from rltrain.config.composer.sources import shipped_names


def test_list(cli):
    text = cli("list").out
    assert all(name in text for group in ("algo", "env", "network", "wrappers") for name in shipped_names(group))
    assert re.search("td3 .*bounded Box actions", text) and "Qbert" in cli("list games").out
