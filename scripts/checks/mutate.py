"""Makes one small change at a time to the algorithms, maths and replay, and lists those that no test notices.

    python scripts/checks/mutate.py                      every mutant
    python scripts/checks/mutate.py --share 0.25         a seeded sample
    python scripts/checks/mutate.py --match sac.py       those whose name matches this regular expression
    python scripts/checks/mutate.py --match named        the classic faults in NAMED
    python scripts/checks/mutate.py --again earlier.txt  the survivors in an earlier run's output

It works on a temporary copy, in one process. The tests run once, to learn which lines each reaches. Then each mutant
gets a fork, which runs the quick tests that reach its line until one fails. A survivor may therefore still be caught
by a slow test, or change nothing that can be observed.
"""

import argparse
import ast
import copy
import functools
import gc
import inspect
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("algorithms", "maths", "data")
TESTS = ["algorithms", "maths", "data", "networks"]
TESTS += ["training/test_setting_warnings.py", "envs/batched/test_transitions.py"]
SLOW_TESTS = "learns|solves|killed|atari|preset_starts|export|resumes|flips|explains|every_option|async"
SLOW_TESTS += "|second_device|graphs|finds|cannot_see|beats"
# Processor seconds: the most for a test to count as quick, for one mutant's tests, and before a mutant counts as hung.
QUICK = 0.8
PER_MUTANT = 2.0
HUNG = 8

# File, the right code, and the fault.
NAMED = {
    "entropy bonus with the wrong sign": ("on_policy/base", "- self.entropy_coef *", "+ self.entropy_coef *"),
    "SIL's entropy bonus with the wrong sign": ("sil", "- settings.imitation_ent", "+ settings.imitation_ent"),
    "advantages only centred": ("on_policy/base", "centred / (std + 1e-8)", "centred"),
    "bounds loss with the wrong sign": ("ppo", "loss + self.settings.bounds_coef", "loss - self.settings.bounds_coef"),
    "target_kl comparison reversed": ("ppo", "kl > self.settings.target_kl", "kl < self.settings.target_kl"),
    "target entropy ten times too large": ("sac", "return -self.shape[0]", "return -10 * self.shape[0]"),
    "discrete target entropy ten times too large": ("sac", "SHARE * math.log(", "SHARE * 10 * math.log("),
    "importance weights dropped": ("off_policy/base", "batch.weight * ", ""),
    "target action from the online actor": ("td3", "self.target_actor(next_", "self.actor(next_"),
}

OPERATOR_PAIRS = [(ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.BitAnd, ast.BitOr), (ast.And, ast.Or)]
OPERATOR_PAIRS += [(ast.Lt, ast.Gt), (ast.LtE, ast.GtE), (ast.Eq, ast.NotEq)]
OTHER_OPERATOR = dict([*OPERATOR_PAIRS, *map(reversed, OPERATOR_PAIRS), (ast.FloorDiv, ast.Mult)])
NAME_PAIRS = [("min", "max"), ("amin", "amax"), ("argmin", "argmax"), ("minimum", "maximum"), ("any", "all")]
OTHER_NAME = dict([*NAME_PAIRS, *map(reversed, NAME_PAIRS)])
DROPPED_CALLS = ("detach", "clamp", "clamp_", "abs", "relu", "tanh", "exp", "log", "sqrt")


def changes(node):
    """The kind of each change to this node, and what replaces it."""

    def but(**fields):
        changed = copy.copy(node)
        vars(changed).update(fields)
        return changed

    if isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp) and type(node.op) in OTHER_OPERATOR:
        yield "operator", but(op=OTHER_OPERATOR[type(node.op)]())
    match node:
        case ast.BinOp(op=ast.Add() | ast.Mult()):
            yield "dropped term", node.left
            yield "dropped term", node.right
        case ast.BinOp(op=ast.Sub() | ast.Div() | ast.Mod() | ast.Pow()):
            yield "dropped term", node.left
        case ast.UnaryOp(op=ast.USub() | ast.Invert() | ast.Not()) if not isinstance(node.operand, ast.Constant):
            yield "sign", node.operand
        case ast.Compare(ops=[operator]) if type(operator) in OTHER_OPERATOR:
            yield "comparison", but(ops=[OTHER_OPERATOR[type(operator)]()])
        case ast.Constant(value=bool(value)):
            yield "boolean", but(value=not value)
        case ast.Constant(value=int(value)):
            yield "constant", but(value=value + 1)
        case ast.Constant(value=float(value)):
            yield "constant", but(value=2 * value or 1.0)
        case ast.Call(func=ast.Name(id=name)) if name in OTHER_NAME:
            yield "min/max", but(func=ast.Name(OTHER_NAME[name], ast.Load()))
        case ast.Call(func=ast.Attribute(attr=name, value=owner)) if name in OTHER_NAME:
            yield "min/max", but(func=ast.Attribute(owner, OTHER_NAME[name], ast.Load()))
        case ast.Call(func=ast.Attribute(attr=name, value=owner)) if name in DROPPED_CALLS:
            yield "dropped call", node.args[0] if ast.unparse(owner) in ("math", "np", "torch") else owner
        case ast.Expr(value=ast.Call()):
            yield "dropped statement", ast.Pass()


def mutable_nodes(node, statement=None, runs=False):
    """Each node of a function's body or of a module's constant, with its statement. Messages are left out."""
    statement = node if isinstance(node, ast.stmt) else statement
    if isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr):
        return
    if runs:
        yield node, statement
    children = node.body if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node)
    for child in children:
        if child is not getattr(node, "annotation", None):
            is_constant = isinstance(node, ast.Module) and ast.unparse(child).partition(" = ")[0].isupper()
            yield from mutable_nodes(child, statement, runs or is_constant or isinstance(node, ast.FunctionDef))


def with_node(tree, old, new):
    """A copy of the tree with one node replaced."""
    return ast.fix_missing_locations(copy.deepcopy(tree, {id(old): ast.copy_location(copy.deepcopy(new), old)}))


@dataclass
class Mutant:
    path: Path
    lines: range
    kind: str
    change: str
    build: object  # returns the module's changed syntax tree

    @property
    def name(self):
        """It has no line number, so that it outlives edits to its file."""
        return f"{self.path.parent.name}/{self.path.name} [{self.kind}] {self.change}"


def all_mutants(source):
    for name, (module, right, wrong) in NAMED.items():
        (path,) = (source / "algorithms").glob(f"**/{module}.py")
        text = path.read_text()
        if text.count(right) != 1:
            sys.exit(f"{path.name} should hold `{right}` once. Update NAMED.")
        line = text[: text.index(right)].count("\n") + 1
        yield Mutant(
            path, range(line, line + 1), "named", name, functools.partial(ast.parse, text.replace(right, wrong))
        )
    for path in sorted(path for package in PACKAGES for path in (source / package).rglob("*.py")):
        tree = ast.parse(path.read_text())
        for node, statement in mutable_nodes(tree):
            for kind, new in changes(node):
                if "super()" in ast.unparse(node) and "super()" not in ast.unparse(new):
                    continue  # the function would lose its closure, and could not be swapped in
                change = f"{ast.unparse(node)} → {ast.unparse(new)}"
                if isinstance(node, ast.Constant):
                    change += f" at column {node.col_offset} of {ast.unparse(statement).splitlines()[0]}"
                lines = range(statement.lineno, node.end_lineno + 1)
                yield Mutant(path, lines, kind, change, functools.partial(with_node, tree, node, new))


def code_objects(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from code_objects(constant)


class MutationRun:
    """A pytest plugin that takes over once the tests are collected."""

    def __init__(self, mutants, scratch):
        self.mutants = mutants
        self.scratch = scratch
        self.files = {str(mutant.path) for mutant in mutants}
        self.reached = defaultdict(set)  # by file and line, the tests
        self.seconds = {}
        self.in_fork = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        if self.in_fork and call.excinfo:
            os._exit(1)

    def pytest_report_teststatus(self, report):
        return (report.outcome, "", "") if report.passed else None  # no dot for each test

    def pytest_runtestloop(self, session):
        self.survey(session)
        if not session.testsfailed:
            gc.unfreeze()  # or it would not list what the imports made
            self.functions = [each for each in gc.get_objects() if type(each) is FunctionType]
            self.functions = [each for each in self.functions if each.__code__.co_filename in self.files]
            gc.freeze()  # a fork's collector would touch, and so copy, every page
            self.judge_all()
        return True

    def survey(self, session):
        """Run every test on the true code. Composing is most of a quick test, and the forks find it cached."""
        import harness

        compose = harness.compose

        def untimed_compose(arguments):
            start = time.process_time()
            tracer = sys.gettrace()
            sys.settrace(None)
            try:
                return compose(arguments)
            finally:
                sys.settrace(tracer)
                self.seconds[item] -= time.process_time() - start

        def trace(frame, event, _):
            if frame.f_code.co_filename not in self.files:
                return None
            self.reached[frame.f_code.co_filename, frame.f_lineno].add(item)
            return trace

        harness.compose = untimed_compose
        # A fork cannot use the processes that its parent's tests have started.
        for item in [each for each in session.items if "simulate(" not in inspect.getsource(each.function)]:
            self.seconds[item] = -time.process_time()
            sys.settrace(trace)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            sys.settrace(None)
            self.seconds[item] += time.process_time()

    def tests_for(self, mutant):
        """The quickest first, with a head start for its own file's. Any test may do for a constant."""
        lines = {line: tests for (file, line), tests in self.reached.items() if file == str(mutant.path)}
        is_constant = not mutant.path.read_text().splitlines()[mutant.lines[0] - 1].startswith(" ")
        found = {test for line, tests in lines.items() if is_constant or line in mutant.lines for test in tests}
        spent = 0
        for test in sorted(
            found, key=lambda test: self.seconds[test] / (4 if mutant.path.stem in test.path.stem else 1)
        ):
            if mutant.kind == "named" or (self.seconds[test] < QUICK and spent < PER_MUTANT):
                spent += self.seconds[test]
                yield test

    def apply(self, mutant):
        """Swap the code of the module's functions in place, so that everything which has imported them follows."""
        tree = mutant.build()
        functions = [each for each in self.functions if each.__code__.co_filename == str(mutant.path)]
        changed = {code.co_qualname: code for code in code_objects(compile(tree, str(mutant.path), "exec"))}
        for function in functions:
            if "<" not in function.__code__.co_qualname:
                function.__code__ = changed[function.__code__.co_qualname]
        constants = [node for node in tree.body if isinstance(node, ast.Assign) and node.lineno in mutant.lines]
        exec(compile(ast.Module(constants, []), str(mutant.path), "exec"), functions[0].__globals__)

    def survives(self, mutant):
        tests = list(self.tests_for(mutant))
        if not tests:
            return True
        if (pid := os.fork()) == 0:
            code = 2
            try:
                self.in_fork = True
                signal.setitimer(signal.ITIMER_PROF, HUNG + sum(self.seconds[test] for test in tests))
                self.apply(mutant)
                for test in tests:
                    test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
                code = 0
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code == 2:
            raise RuntimeError(f"could not apply {mutant.name}")
        for folder in self.scratch.iterdir():
            shutil.rmtree(folder, ignore_errors=True)
        return code == 0

    def judge_all(self):
        survivors = []
        for mutant in self.mutants:
            if self.survives(mutant):
                survivors.append(mutant)
                print(f"\nsurvived at line {mutant.lines[-1]}: {mutant.name}", end="", flush=True)
        print("\n")
        for group in (lambda mutant: mutant.path.parent.name, lambda mutant: mutant.kind, lambda mutant: "all"):
            left = Counter(map(group, survivors))
            for name, count in Counter(map(group, self.mutants)).items():
                print(f"{name:<18} {count - left[name]:>5} of {count:>5} killed, {1 - left[name] / count:.1%}")
            print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", type=re.compile, default="")
    parser.add_argument("--again", type=Path)
    options = parser.parse_args()
    earlier = options.again and {line.partition(": ")[2] for line in options.again.read_text().splitlines()}

    def is_wanted(mutant):
        is_drawn = mutant.kind == "named" or random.Random(f"{options.seed} {mutant.name}").random() < options.share
        return is_drawn and options.match.search(mutant.name) and (earlier is None or mutant.name in earlier)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for part in ("src", "conf", "tests", "examples", "docs"):
            shutil.copytree(ROOT / part, folder / part)
        shutil.copy(ROOT / "pyproject.toml", folder)
        os.chdir(folder)
        sys.path.insert(0, str(folder / "src"))
        everything = list(all_mutants(folder / "src" / "rltrain"))
        mutants = list(filter(is_wanted, everything))
        print(f"{len(mutants)} of {len(everything)} mutants", flush=True)
        arguments = [
            *(f"tests/{path}" for path in TESTS),
            "-k",
            f"not ({SLOW_TESTS.replace('|', ' or ')})",
            "--basetemp=scratch",
        ]
        return pytest.main([*arguments, "-q"], [MutationRun(mutants, folder / "scratch")])


if __name__ == "__main__":
    sys.exit(main())
