"""`rltrain algo=NAME --help`"""

from rltrain.config.key_reference import algorithm_keys, algorithm_title
from rltrain.system.terminal import say, show, table


def show_keys(name: str) -> None:
    say(f"{algorithm_title(name)}\n")
    show(table(["key", "default", ""], [[key, *entry] for key, entry in algorithm_keys(name).items()]))
    say(f"\nA preset changes some. To see what a run would use: rltrain algo={name} env=NAME --cfg job")
