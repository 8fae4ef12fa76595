"""The source keeps to docs/explanation/architecture.md."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, STORED
from hydra.plugins.completion_plugin import DefaultCompletionPlugin

SOURCE = ROOT / "src" / "rltrain"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCE.rglob("*.py")
}
PAGE = (ROOT / "docs" / "explanation" / "architecture.md").read_text()
# Highest first, as the page's table has them.
LAYERS = [name.removesuffix(".py") for name in re.findall(r"(?m)^\| `([\w.]+)` \|", PAGE.partition("\n## ")[0])]
INTERNALS = [
    "rltrain.compile.torch_internals",
    "rltrain.compile.torch_runtime",
    "rltrain.config.composer.hydra_internals",
    "rltrain.config.omegaconf_internals",
]


def imports(tree):
    """Those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    names = (name if name in MODULES else name.rpartition(".")[0] for name in imports(tree))
    return {name for name in names if name in MODULES}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_the_page_lists_every_package_and_none_imports_one_above_it():
    inner = {name: tree for name, tree in MODULES.items() if name not in ("rltrain", "rltrain.__main__")}
    assert {name.split(".")[1] for name in inner} == set(LAYERS)
    pairs = [(name, other) for name, tree in inner.items() for other in own_imports(tree)]
    assert [(name, other) for name, other in pairs if layer(other) < layer(name)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: own_imports(tree) for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_private_imports_are_in_one_file_for_each_library():
    private = re.compile(r"(torch|hydra|omegaconf)\b.*\.(_|experimental)")
    assert sorted(name for name, tree in MODULES.items() if any(map(private.match, imports(tree)))) == INTERNALS


@pytest.mark.parametrize("module", INTERNALS)
def test_the_installed_libraries_still_have_what_is_imported_from_their_private_modules(module):
    try:
        importlib.import_module(module)
    except ImportError as error:
        pytest.fail(f"A library has moved something that {module} takes from it: {error}", pytrace=False)


def test_the_installed_libraries_still_have_the_private_members_that_are_used():
    from rltrain.compile import torch_internals
    from rltrain.config.composer import hydra_internals

    used = {
        torch: ["_foreach_copy_", "_foreach_lerp_"],
        torch_internals.dynamo_config: ["allow_rnn", "skip_nnmodule_hook_guards", "trace_autograd_ops"],
        torch.ops.aten.add.Tensor: ["_schema"],
        torch.Tensor: ["_backward_hooks", "_version"],
        torch_internals.RandomVariable: ["is_supported_random_obj"],
        torch_internals.UserDefinedObjectVariable: ["_supported_random_functions"],
        torch_internals.AsyncCompile: ["cpp_pybinding"],
        DefaultCompletionPlugin: ["_query"],
        torch_internals.CppScheduling: ["can_fuse_vertical_outer_loop"],
        torch_internals.lowering_config: ["enable_autograd_cache"],
        hydra_internals.ConfigLoaderImpl: [
            "_compose_config_from_defaults_list",
            "_load_single_config",
            "_parse_overrides_and_create_caching_repo",
            "_process_config_searchpath",
        ],
        hydra_internals.defaults_list: ["_create_interpolation_map"],
        hydra_internals.FileConfigSource: ["_get_header_dict"],
    }
    missing = [f"{name} of {owner}" for owner, names in used.items() for name in names if not hasattr(owner, name)]
    assert not missing, f"A library has removed {', '.join(missing)}."


def test_every_package_has_its_folder_of_tests():
    packages = {path.parent.relative_to(SOURCE) for path in SOURCE.rglob("__init__.py")} - {Path("data")}
    assert {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")} == packages


def test_a_policy_opens_without_hydra_or_the_compiler_and_a_worker_starts_without_torch():
    code = (
        "import sys, rltrain.envs.backends.workers; print('torch' in sys.modules); "
        f"rltrain.load({str(STORED / 'format_1' / 'ppo')!r}); "
        "print('hydra' in sys.modules, 'rltrain.compile.torch_internals' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"] * 3
