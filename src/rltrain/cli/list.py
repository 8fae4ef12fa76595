"""`rltrain list`, and `rltrain algo=NAME --help`"""

from rltrain.config.compose import shipped_algorithms
from rltrain.config.composer.presets import shipped_presets
from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.key_reference import algorithm_keys, algorithm_title
from rltrain.config.yaml_files import read_yaml
from rltrain.envs.catalog import games
from rltrain.envs.wrappers.stack import BUILT_IN
from rltrain.errors import InputError, suggest
from rltrain.system.terminal import console, say, show, table


def _algorithms() -> None:
    rows = [[algo.name, algorithm_title(algo.name).partition(" (")[0], algo.takes] for algo in shipped_algorithms()]
    show(table(["algo", "", "takes"], rows))


def _envs() -> None:
    console.print(f"env: {', '.join(shipped_names('env'))}")
    say(f"Also {len(games())} Atari games (rltrain list games), any Gymnasium or PettingZoo id, or module:Class.")


def _games() -> None:
    console.print(", ".join(games()))


def _networks() -> None:
    say(f"network: {', '.join(shipped_names('network'))}, or module:Class")


def _wrappers() -> None:
    stacks = {name: read_yaml(CONF / "wrappers" / f"{name}.yaml")[0] for name in shipped_names("wrappers")}
    rows = [[name, "the env family's" if name == "auto" else ", ".join(stack) or "-"] for name, stack in stacks.items()]
    show(table(["wrappers", "entries"], rows))
    console.print(f"Any of these can be added to a stack: {', '.join(BUILT_IN)}.")


def _presets() -> None:
    rows = [[algo, ", ".join(shipped_presets(algo))] for algo in shipped_names("algo")]
    show(table(["algo", "presets, by env name or family"], rows))


_SECTIONS = {"algos": _algorithms, "envs": _envs, "networks": _networks, "wrappers": _wrappers, "presets": _presets}
CHOICES = _SECTIONS | {"games": _games}


def run(arguments: list[str]) -> int:
    for name in arguments:
        if name not in CHOICES:
            raise InputError(f"cannot list {name}. {suggest(name, CHOICES)}")
    for number, name in enumerate(arguments or _SECTIONS):
        if number:
            say("")
        CHOICES[name]()
    return 0


def show_keys(name: str) -> None:
    say(f"{algorithm_title(name)}\n")
    show(table(["key", "default", ""], [[key, *entry] for key, entry in algorithm_keys(name).items()]))
    say(f"\nA preset changes some. To see what a run would use: rltrain algo={name} env=NAME --cfg job")
