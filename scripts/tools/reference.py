"""Writes the parts of docs/reference that come from the source: keys, commands and Python names.

    python scripts/tools/reference.py

Each lies between `<!-- begin NAME -->` and `<!-- end -->`. A test fails while one is out of date.
"""

import inspect
import re
from pathlib import Path

import rltrain
from rltrain.algorithms import OffPolicy, OnPolicy
from rltrain.algorithms.base import Algorithm
from rltrain.callbacks.run import Envs, Run
from rltrain.cli import COMMANDS
from rltrain.config import key_reference
from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.envs.wrappers.stack import BUILT_IN
from rltrain.policies.trained import Policy
from rltrain.runtime.randomness import Random

PAGES = Path(__file__).resolve().parents[2] / "docs" / "reference"
FAMILIES = {"_on_policy": "On-policy", "_off_policy": "From replay", "_offline": "Offline"}
FUNCTIONS = {
    "rltrain": (rltrain, "train load"),
    "policy": (Policy, "act act_batch value reset"),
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
    rows = [[f"`{name}`", f"`{key.default}`", key.meaning.replace("*", r"\*")] for name, key in keys.items()]
    return table(["Key", "Default", "Meaning"], rows)


def run_keys():
    memory = key_reference.keys_in(CONF / "network" / "gru.yaml", "network.")
    keys = key_reference.keys_in(CONF / "train.yaml") | {name: memory[name] for name in memory if ".memory." in name}
    sections = {}
    for name, key in keys.items():
        sections.setdefault(name.partition(".")[0] if "." in name else "The run", {})[name] = key
    return "\n\n".join(f"## {title}\n\n{key_table(own)}" for title, own in sections.items())


def wrappers():
    rows = [
        [f"`{name}`", " ".join(f"`{key}: {value}`" for key, value in schema().model_dump().items()), schema.__doc__]
        for name, (schema, _) in BUILT_IN.items()
    ]
    return table(["Entry", "Options", "What it does"], rows).replace("None", "null").replace("False", "false")


def algorithms():
    parts = []
    for name in [*FAMILIES, *shipped_names("algo")]:
        keys = key_reference.algorithm_keys(name)
        own = {key: keys[key] for key in key_reference.keys_in(CONF / "algo" / f"{name}.yaml", "algo.") if key in keys}
        bases = [FAMILIES.get(each, each) for each in key_reference.algorithm_parents(name)]
        links = [f" It has the keys of [{base}](#{base.lower().replace(' ', '-')}), and these." for base in bases]
        introduction = "" if name in FAMILIES else f"{key_reference.algorithm_title(name)}{''.join(links)}\n\n"
        parts.append(f"### {FAMILIES.get(name, name)}\n\n{introduction}{key_table(own)}")
    return "\n\n".join(parts)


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
    for page in PAGES.glob("*.md"):
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
