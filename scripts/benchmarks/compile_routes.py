"""Times whole runs under each route from a traced graph to machine code, on an otherwise idle machine.

    python scripts/benchmarks/compile_routes.py [CASE ...] [--repeats 2]

`linked` is what rltrain does. The others are torch's own: Inductor's Python wrapper, its C++ wrapper, and AOTInductor.
All start from the same traced graph. AOTInductor's libraries are found again as rltrain's are, with no tracing.
"""

import argparse
import json
import statistics
import sys
import tempfile

from timing import measure

ROUTES = ("linked", "python_wrapper", "cpp_wrapper", "aot_inductor")
QUIET = "compile=true threads=1 eval.every=1e9 eval.episodes=1"
# The arguments, and the steps of a whole run.
CASES = {
    "ppo": ("algo=ppo env=CartPole", 100_000),
    "dqn": ("algo=dqn env=CartPole", 80_000),
    "sac": ("algo=sac env=Pendulum", 6000),
}


def use_route(route):
    """Put another route in the place of rltrain's, in this process."""
    import torch

    from rltrain.compile import cache, graphs, program_cache

    def with_wrapper(self, function, examples):
        from rltrain.compile import inductor, torch_internals

        inductor.link = lambda *_: None
        with torch_internals.inductor_config.patch(cpp_wrapper=route == "cpp_wrapper"):
            return generate(self, function, examples)

    def ahead_of_time(self, function, examples):
        recorder = program_cache.OpRecorder(function, examples, self.flat_vectors)
        path = cache.cache_folder() / f"{recorder.key}.so"
        if not path.exists():
            from rltrain.compile import inductor, tracing

            graph, held = tracing.trace(function, examples, self.flat_vectors)
            places = [program_cache._identity(tensor) for tensor in recorder.closure]
            path.with_suffix(".held").write_text(json.dumps([places.index(program_cache._identity(t)) for t in held]))
            options = {"aot_inductor.output_path": str(path), "pattern_matcher": False, "compile_threads": 1}
            inductor.with_inductor(lambda: torch._inductor.aot_compile(graph, (*examples, *held), options=options))
        held = [recorder.closure[number].detach() for number in json.loads(path.with_suffix(".held").read_text())]
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run, held, []

    generate = graphs.GraphBuilder._generate
    if route != "linked":
        graphs.GraphBuilder._generate = ahead_of_time if route == "aot_inductor" else with_wrapper


def seconds(route, line, cache):
    with tempfile.TemporaryDirectory() as folder:
        variables = [f"TORCHINDUCTOR_CACHE_DIR={cache}/compiled", f"TMPDIR={cache}"]
        command = ["env", *variables, sys.executable, __file__, "--train", route, *line.split(), f"run_dir={folder}"]
        return measure(command)[1]


def compare(name, routes, repeats):
    arguments, steps = CASES[name]
    whole = f"{arguments} {QUIET} total_steps={steps}"
    results = {route: [] for route in routes}
    for _ in range(repeats):
        for route in routes:
            with tempfile.TemporaryDirectory() as cache:
                results[route].append([seconds(route, whole, cache) for _ in ("cold", "warm")])
    for route, runs in results.items():
        cold, warm = map(statistics.median, zip(*runs))
        print(f"{name:5}{route:16}empty cache {cold:5.1f} s, warm {warm:5.1f} s", flush=True)


def main():
    if sys.argv[1:2] == ["--train"]:
        from rltrain.cli.main import dispatch
        from rltrain.system.process import configure_process

        configure_process()
        use_route(sys.argv[2])
        sys.exit(dispatch(sys.argv[3:]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--routes", nargs="*", choices=ROUTES, default=ROUTES)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    for name in options.cases:
        compare(name, options.routes, options.repeats)


if __name__ == "__main__":
    main()
