"""Graphs that are linked into one function, their matrix product, and the cache that finds them again."""

import os
import subprocess
import sys

import pytest
import torch
from harness import slow
from torch.testing import assert_close

from rltrain.compile import cache, inductor, linker
from rltrain.compile.compiler import Compiler
from rltrain.compile.graphs import GraphBuilder
from rltrain.compile.program import Program
from rltrain.compile.tracing import trace
from rltrain.runtime.spinning import ProductThreads

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in linker.CAPABILITIES, reason="products are torch's own here"
)


def products(left, right, thin, batch):
    """Ragged tiles, panels and depths, either operand transposed, and a batch."""
    first = left @ right
    return [first, first.t() @ left, left @ left.t(), first @ thin, batch @ batch.mT]


@pytest.mark.parametrize("threads", [1, 2])
def test_linked_products_equal_those_in_double_precision_whatever_the_scratch_space_held(threads):
    torch.set_num_threads(threads)
    inputs = [torch.randn(shape) for shape in ((131, 300), (300, 83), (83, 7), (3, 37, 41))]
    graph, _ = trace(products, inputs, [])
    program = inductor.with_inductor(lambda: inductor.generate_code(graph, inputs))
    assert isinstance(program, Program)
    program.scratch.fill_(255)  # NaNs
    for found, expected in zip(program(inputs), products(*(each.double() for each in inputs)), strict=True):
        assert_close(found.double(), expected, atol=1e-5 * expected.abs().max().item(), rtol=0)
    in_parallel = program(inputs)
    ProductThreads.in_parallel.fill_(False)
    alone = program(inputs)
    ProductThreads.in_parallel.fill_(True)
    assert all(map(torch.equal, in_parallel, alone))


def test_bfloat16_products_are_linked_too():
    inputs = [torch.randn(shape).bfloat16() for shape in ((131, 300), (300, 83), (83, 7), (3, 37, 41))]
    graph, _ = trace(products, inputs, [])
    program = inductor.with_inductor(lambda: inductor.generate_code(graph, inputs))
    assert isinstance(program, Program)
    for found, expected in zip(program(inputs), products(*(each.double() for each in inputs)), strict=True):
        assert_close(found.double(), expected, atol=1e-2 * expected.abs().max().item(), rtol=0)


@pytest.fixture
def generated(monkeypatch, tmp_path):
    """The graphs that Inductor is asked for, from a cache of programs that starts empty."""
    graphs, generate = [], inductor.generate_code
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(inductor, "generate_code", lambda graph, *rest: graphs.append(graph) or generate(graph, *rest))
    return graphs


def accumulate(total, factor, inputs):
    step = Compiler(True)(lambda x: total.add_(x * factor).sum())
    return [step(torch.full((2,), value)).item() for value in inputs]


def test_a_program_is_found_again_for_other_tensors_but_not_for_other_arithmetic(generated):
    assert accumulate(torch.zeros(2), 2, [1.0, 2.0]) == [4, 12]
    assert accumulate(torch.ones(2), 2, [3.0]) == [14] and len(generated) == 1
    assert accumulate(torch.zeros(2), 3, [1.0]) == [6] and len(generated) == 2


def test_a_cached_program_knows_which_arguments_it_writes(generated):
    arguments = torch.ones(2), torch.ones(2)
    graphs = [GraphBuilder(False).build(lambda x, y: y.data.add_(x) * 2, arguments) for _ in range(2)]
    assert [graph.written_arguments for graph in graphs] == [[1], [1]] and len(generated) == 1


def in_new_process(function):
    """A library that this process had loaded could not be damaged safely."""
    code = f"import torch, rltrain.compile.compiler as c; k = c.Compiler(True); f = k({function})"
    code += "; print(f(torch.tensor([3.0, 1.0])).tolist(), k.failure)"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("function", [slow("lambda x: x.flip(0) * 2"), "lambda x: x.sort().values * 2"])
def test_two_processes_fill_one_cache_and_every_damaged_file_in_it_is_built_again(function, generated, tmp_path):
    """The first function is linked. The second calls torch to sort, so it depends on Inductor's cache too."""
    for process in [in_new_process(function), in_new_process(function)]:
        assert process.communicate()[0] == "[2.0, 6.0] None\n"
    assert len(list(tmp_path.glob("cache/*/libraries/*"))) == 1
    for path in [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]:
        os.truncate(path, path.stat().st_size // 2)
    assert in_new_process(function).communicate()[0] == "[2.0, 6.0] None\n"


def test_a_damaged_entry_is_built_again(generated, tmp_path):
    accumulate(torch.zeros(2), 2, [1.0])
    (entry,) = tmp_path.glob("cache/*/programs/*")
    entry.write_bytes(entry.read_bytes().replace(b"float32", b"float16"))
    assert accumulate(torch.zeros(2), 2, [1.0]) == [4] and len(generated) == 2


def test_another_kind_of_processor_shares_nothing_in_the_cache(generated, monkeypatch, tmp_path):
    """Loops that were written for 16 lanes and built for 8 would skip half their values, without a word."""
    accumulate(torch.zeros(2), 2, [1.0])
    counts = torch._dynamo.utils.counters["inductor"]
    misses = counts["fxgraph_cache_miss"]
    monkeypatch.setattr(cache, "processor_features", lambda: "those of another")
    assert accumulate(torch.zeros(2), 2, [1.0]) == [4]
    assert len(generated) == 2 and counts["fxgraph_cache_miss"] == misses + 1
    assert len(list(tmp_path.glob("cache/*/libraries/*"))) == 2


def test_the_cache_is_a_folder_of_the_users_own(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "chosen")
    chosen = cache.cache_folder()
    assert chosen.parent == tmp_path / "chosen" and chosen.stat().st_mode & 0o077 == 0
    chosen.chmod(0o777)
    assert not cache.cache_folder().is_relative_to(tmp_path)

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    code = "import torch, rltrain.compile.cache as c; torch.optim.Adam([torch.ones(1)]); print(c.cache_folder())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{tmp_path}/rltrain/compiled\n"
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert not cache.cache_folder().is_relative_to(tmp_path)
