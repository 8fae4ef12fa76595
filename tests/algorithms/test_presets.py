"""The tuned values in conf/preset."""

from functools import cache
from pathlib import Path

import pytest
import yaml
from by_hand import LINE, TWO, spaces_of
from harness import ROOT, Parts, settings

from rltrain.config.automatic import with_values
from rltrain.config.compose import shipped_algorithms
from rltrain.config.composer.presets import shipped_ancestry
from rltrain.errors import InputError

PRESETS = ROOT / "conf" / "preset"
# What makes each of these the algorithm that its name says.
DEFINING_KEYS = {
    "c51": ["categorical"],
    "rainbow": ["categorical", "double", "dueling", "noisy", "prioritized", "epsilon", "epsilon_final"],
    "ddpg": ["num_critics", "actor_delay", "target_noise"],
    "iac": ["share_weights", "critic"],
    "snac": ["share_weights", "critic"],
    "ippo": ["critic"],
    "mappo": ["critic"],
}


def algo_keys(preset):
    """With those of the presets that it builds on. Hydra would take a tenth of a second for each."""
    own = yaml.safe_load((PRESETS / f"{preset}.yaml").read_text())
    parents = [each.removeprefix("/preset/") for each in own.get("defaults", []) if str(each).startswith("/preset/")]
    return {key: value for layer in (*map(algo_keys, parents), own.get("algo", {})) for key, value in layer.items()}


def presets_of(algo):
    """Its own, and those that it inherits."""
    nearest = {path.stem: each for each in shipped_ancestry(algo)[::-1] for path in (PRESETS / each).glob("*.yaml")}
    for_one_agent = ("goals", "HalfCheetah") if algo in ("vdn", "qmix", "seac") else ()
    return [f"{owner}/{name}" for name, owner in nearest.items() if name not in for_one_agent]


@cache
def every_preset():
    """Its name, its algorithm's defaults, and those with its values."""
    return [
        (preset, algo, algo.parse(with_values(algo.model_dump() | algo_keys(preset), 100_000, 16)))
        for algo in shipped_algorithms()
        for preset in presets_of(algo.name)
    ]


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf" / "network").glob("*.yaml")))
def test_every_preset_starts_with_every_network_that_its_algorithm_takes(name):
    chosen = settings(f"network={name}").network
    refused = {}
    for preset, _, algo in every_preset():
        if chosen.memory and algo.kind in ("sil", "flashsac", "crossq", "td7", "pqn", "iql", "td3bc"):
            continue
        algo = algo.model_copy(update={"demonstrations": "some", "teacher": "random", "her": False})
        network = chosen.model_copy(update={"hidden": chosen.hidden or algo.default_layers("cnn" in name)[0]})
        try:
            algo.check(spaces_of(TWO if algo.kind == "dqn" else LINE), network, algo.default_num_envs)
        except InputError as error:
            refused[preset] = str(error)
    assert not refused
    assert len({preset for preset, *_ in every_preset()}) == len(list(PRESETS.glob("[!_]*/*.yaml")))


def test_mappo_trains_a_gru_with_its_preset():
    parts = Parts("algo=mappo env=simple_spread network=gru env.num_envs=2 algo.epochs=1")
    before = parts.weights()
    parts.iterate()
    assert (parts.plan.algo.horizon, parts.algorithm.sequence_length) == (25, 5) and not parts.weights().equal(before)


def test_no_preset_makes_its_algorithm_another_one():
    for preset, default, tuned in every_preset():
        keys = set(DEFINING_KEYS.get(default.name, []))
        assert tuned.model_dump(include=keys) == default.model_dump(include=keys), preset
        assert default.name != "rainbow" or tuned.n_step > 1, preset


def test_every_presets_log_std_names_its_noise():
    for preset, _, tuned in every_preset():
        if by_noise := algo_keys(preset).get("initial_log_std"):
            assert by_noise == {"gsde" if tuned.gsde else "gaussian": tuned.initial_log_std}, preset


@pytest.mark.parametrize(
    ("line", "log_std"),
    [
        ("preset=Walker2d", -0.5),
        ("preset=Walker2d algo.gsde=true", -2),
        ("preset=Walker2d algo.gsde=true algo.initial_log_std=-3", -3),
        ("preset=Walker2d +experiment=mine.yaml", -4),
        ("preset=MountainCarContinuous algo.gsde=false", 0),
    ],
)
def test_a_presets_log_std_is_for_its_own_noise_and_the_users_for_either(line, log_std):
    Path("mine.yaml").write_text("algo: {gsde: true, initial_log_std: -4}")
    head = Parts(f"env=toy_envs:Counter env.kwargs.continuous=true env.num_envs=1 {line}").algorithm.network.head
    assert (head.log_std == log_std).all()
