"""Writes what comes from the source: the keys, commands and Python names in docs/reference, and Tab's list of keys.

    python scripts/tools/reference.py

Each part of a page lies between `<!-- begin NAME -->` and `<!-- end -->`. A test fails while one is out of date.
"""

import inspect
import json
import re
from pathlib import Path

import rltrain
from rltrain.algorithms import OffPolicy, OffPolicySettings, OnPolicy, OnPolicySettings
from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.lookup import EXTENSIONS, extension_keys, possible_extensions
from rltrain.algorithms.offline.base import OfflineSettings
from rltrain.callbacks.run import Envs, Run
from rltrain.cli import COMMANDS
from rltrain.config.compose import shipped_algorithms
from rltrain.config.composer.presets import shipped_ancestry
from rltrain.config.composer.sources import shipped_names
from rltrain.config.key_reference import algorithm_keys, algorithm_title, class_keys, describe_keys
from rltrain.config.settings import SECTIONS
from rltrain.envs.wrappers.stack import BUILT_IN
from rltrain.policies.policy import Policy
from rltrain.runtime.randomness import Random

PAGES = Path(__file__).resolve().parents[2] / "docs" / "reference"
COMPLETION_KEYS = PAGES.parents[1] / "src" / "rltrain" / "cli" / "help" / "algorithm_keys.json"
FAMILIES = {
    "_on_policy": ("On-policy", OnPolicySettings),
    "_off_policy": ("From replay", OffPolicySettings),
    "_offline": ("Offline", OfflineSettings),
}
FUNCTIONS = {
    "rltrain": (rltrain, "train load"),
    "policy": (Policy, "act act_batch distribution value reset"),
    "callback": (
        rltrain.Callback,
        "on_start on_rollout on_evaluation on_log on_checkpoint on_end state_dict load_state_dict",
    ),
    "run": (Run, "log stop"),
    "run.envs": (Envs, "call"),
    "algorithm": (Algorithm, "__init__ build_encoder optimize gradient_step schedule update noise act"),
    "random": (Random, "normal uniform integers minibatches"),
    "on_policy": (
        OnPolicy,
        "build_networks learning_reward compute_advantages sequences minibatches evaluate_minibatch mean",
    ),
    "off_policy": (OffPolicy, "learn target_of update_targets"),
}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def key_table(keys):
    rows = [[f"`{name}`", f"`{default}`", text.replace("*", r"\*")] for name, (default, text) in keys.items()]
    return table(["Key", "Default", "Meaning"], rows)


def section_keys(heading, schema):
    return {f"{heading}.{name}".lstrip("."): entry for name, entry in describe_keys(schema, {}).items()}


def run_keys():
    tables = {heading or "The run": key_table(section_keys(heading, schema)) for heading, schema in SECTIONS.items()}
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in tables.items())


def wrappers():
    rows = [
        [f"`{name}`", " ".join(f"`{key}: {value}`" for key, value in schema().model_dump().items()), schema.__doc__]
        for name, (schema, _) in BUILT_IN.items()
    ]
    return table(["Entry", "Options", "What it does"], rows).replace("None", "null").replace("False", "false")


def algorithms():
    """Give each family all its keys, and each algorithm those in which it differs from its parent."""
    keys = {name: class_keys(schema, {}) for name, (_, schema) in FAMILIES.items()}
    parts = [f"### {title}\n\n{key_table(keys[name])}" for name, (title, _) in FAMILIES.items()]
    keys |= {name: algorithm_keys(name) for name in shipped_names("algo")}
    for name in shipped_names("algo"):
        introduction = algorithm_title(name)
        differing = keys[name]
        for parent in shipped_ancestry(name)[1:2]:
            title = FAMILIES[parent][0] if parent in FAMILIES else parent
            introduction += f" It has the keys of [{title}](#{title.lower().replace(' ', '-')}), and these."
            differing = {key: entry for key, entry in differing.items() if entry != keys[parent].get(key)}
        parts.append(f"### {name}\n\n{introduction}\n\n{key_table(differing)}")
    return "\n\n".join(parts)


def completion_keys():
    """Return, as JSON, the defaults of each family, each kind of algorithm and each extension."""
    schemas = {name: schema for name, (_, schema) in FAMILIES.items()}
    schemas |= {algo.kind: type(algo) for algo in shipped_algorithms()}
    keys = {
        name: schema.defaults() | dict.fromkeys(possible_extensions(schema), False) for name, schema in schemas.items()
    }
    keys |= {f"algo.{switch}": extension_keys(switch).defaults() for switch in EXTENSIONS}
    return "{\n" + ",\n".join(f'"{name}": {json.dumps(keys[name])}' for name in sorted(keys)) + "\n}\n"


def commands():
    folder = Path(rltrain.__file__).parent / "cli" / "help"
    names = dict.fromkeys(["train", *COMMANDS])
    return "\n\n".join(f"## {name}\n\n```text\n{(folder / f'{name}.txt').read_text('utf-8')}```" for name in names)


def functions(owner, names):
    rows = []
    for name in names.split():
        function = getattr(owner, name)
        given = inspect.signature(function).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"])
        rows.append([f"`{name}{bare}`", " ".join(inspect.getdoc(function).split())])
    return table(["Function" if owner is rltrain else "Method", "What it does"], rows)


def updated(text):
    writers = {"run keys": run_keys, "wrappers": wrappers, "algorithms": algorithms, "commands": commands}

    def fill(found):
        part = writers[found[1]]() if found[1] in writers else functions(*FUNCTIONS[found[1]])
        return f"<!-- begin {found[1]} -->\n\n{part}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- begin (.*?) -->.*?<!-- end -->", fill, text)


if __name__ == "__main__":
    COMPLETION_KEYS.write_text(completion_keys(), "utf-8")
    for page in PAGES.glob("*.md"):
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
