"""Graphs that are linked into one function, their matrix product, and the cache that finds them again."""

import pytest
import torch
from torch.testing import assert_close

from rltrain.engine import inductor, linker, program_cache
from rltrain.engine.compiler import Compiler
from rltrain.engine.program import Program
from rltrain.engine.tracing import trace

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
    program = inductor.generate_code(graph, inputs)
    assert isinstance(program, Program)
    program.scratch.fill_(255)  # NaNs
    for found, expected in zip(program(inputs), products(*(each.double() for each in inputs)), strict=True):
        assert_close(found.double(), expected, atol=1e-5 * expected.abs().max().item(), rtol=0)


@pytest.fixture
def generated(monkeypatch, tmp_path):
    """The graphs that Inductor is asked for, from a cache of programs that starts empty."""
    graphs, generate = [], inductor.generate_code
    monkeypatch.setattr("rltrain.engine.compiler._programs_folder", lambda: tmp_path / "programs")
    monkeypatch.setattr(inductor, "generate_code", lambda graph, *rest: graphs.append(graph) or generate(graph, *rest))
    return graphs


def accumulate(total, factor, inputs):
    step = Compiler(True)(lambda x: total.add_(x * factor).sum())
    return [step(torch.full((2,), value)).item() for value in inputs]


def test_a_program_is_found_again_for_other_tensors_but_not_for_other_arithmetic(generated):
    assert accumulate(torch.zeros(2), 2, [1.0, 2.0]) == [4, 12]
    assert accumulate(torch.ones(2), 2, [3.0]) == [14] and len(generated) == 1
    assert accumulate(torch.zeros(2), 3, [1.0]) == [6] and len(generated) == 2


def test_a_damaged_entry_is_built_again(generated, tmp_path):
    accumulate(torch.zeros(2), 2, [1.0])
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_text(entry.read_text()[:20])
    assert accumulate(torch.zeros(2), 2, [1.0]) == [4] and len(generated) == 2


def test_another_kind_of_processor_shares_nothing_in_the_cache(generated, monkeypatch, tmp_path):
    """Loops that were written for 16 lanes and built for 8 would skip half their values, without a word."""
    accumulate(torch.zeros(2), 2, [1.0])
    counts = torch._dynamo.utils.counters["inductor"]
    misses = counts["fxgraph_cache_miss"]
    monkeypatch.setattr(program_cache, "processor_features", lambda: f"those of {tmp_path} {tmp_path.stat().st_mtime}")
    monkeypatch.setattr(program_cache, "_surroundings", program_cache._surroundings.__wrapped__)
    assert accumulate(torch.zeros(2), 2, [1.0]) == [4]
    assert len(generated) == 2 and counts["fxgraph_cache_miss"] == misses + 1
