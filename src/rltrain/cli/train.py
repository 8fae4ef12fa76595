"""The training command, which is a Hydra application. It runs one run or a sweep."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from rltrain.cli import COMMANDS
from rltrain.cli.completion import completions
from rltrain.config.compose import create_hydra
from rltrain.config.composer.hydra_internals import get_args_parser
from rltrain.config.composer.hydra_job import as_job, restore_job_number
from rltrain.config.composer.job_request import job_values, request_from
from rltrain.config.composer.loader import PRIMARY, Loader
from rltrain.config.keys import ABSENT, find, map_tree
from rltrain.config.omega import escaped, from_omega
from rltrain.config.overrides import protect_paths
from rltrain.config.yaml_files import to_yaml
from rltrain.errors import InputError, suggest
from rltrain.sb3_names import sb3_hint
from rltrain.system.exit_codes import exit_code_of


def _train(cfg: DictConfig, hydra_cfg: DictConfig) -> int:
    with as_job(hydra_cfg):
        request = request_from(cfg, hydra_cfg)
        from rltrain.training.launch import launch
        from rltrain.training.start import Caller

        return launch(request, Caller("sweep" if hydra_cfg.mode == RunMode.MULTIRUN else "command")).exit_code


def train_job(cfg: DictConfig) -> int:
    """Train one job of a sweep, and return its exit code. This is the task function that a Hydra launcher calls."""
    hydra_cfg: Any = HydraConfig.get()
    restore_job_number(hydra_cfg)
    return exit_code_of(lambda: _train(cfg, hydra_cfg))


def _sweep(loader: Loader, first_job: DictConfig) -> int:
    from rltrain.sweeps.grid import run_grid  # these import torch
    from rltrain.sweeps.search.search import Search
    from rltrain.sweeps.sweep import Sweep

    sweep = Sweep(loader, train_job, first_job)
    search = sweep.settings.search
    if search.trials or search.space or any(override.is_interval_sweep() for override in sweep.swept.values()):
        return Search(sweep).run()
    return run_grid(sweep)


def _show(cfg: DictConfig, which: str, package: str | None, resolve: bool) -> None:
    """Print the config for `--cfg`, in a form that gives the same values when it is read as an experiment."""
    values: Any = {}
    if which != "job":
        with as_job(cfg.hydra):
            hydra_keys = from_omega(cfg.hydra, resolve)
        del hydra_keys["help"], hydra_keys["hydra_help"]
        values["hydra"] = map_tree(hydra_keys, lambda value: value.name if isinstance(value, RunMode) else value)
    if which != "hydra":
        values |= job_values(cfg, cfg.hydra, resolve)
    is_part = package not in (None, "_global_")
    if package and is_part and (values := find(values, package)) is ABSENT:
        raise InputError(f"the config has no {package}. Leave out --package to see all of it.")
    if not isinstance(values, dict | list):
        print(values)
        return
    if is_part:
        print(f"# @package {package}")
    print(to_yaml(escaped(values) if resolve else values), end="")


def _check_flags(args: Namespace) -> None:
    if args.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Use `rltrain resume RUN`.")
    if (args.resolve or args.package) and not args.cfg:
        raise InputError(f"--{'resolve' if args.resolve else 'package'} changes what --cfg shows. Add --cfg job.")
    if sum(map(bool, (args.cfg, args.info, args.run, args.shell_completion, args.hydra_help))) > 1:
        raise InputError("give only one of --cfg, --info, --run, --shell-completion and --hydra-help.")
    if args.multirun and (args.run or "hydra.mode=RUN" in args.overrides):
        raise InputError(f"-m asks for a sweep, and {'--run' if args.run else 'hydra.mode=RUN'} for one run. Drop one.")


def _refuse_flags_of_rl_zoo(arguments: list[str]) -> None:
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        name = flag[2:].replace("-", "_")
        hint = f"Write {name}=VALUE." if name in ("algo", "env", "seed", "device") else sb3_hint(name)
        if hint:
            raise InputError(f"unknown flag {flag}, since settings are written as key=value. {hint}")


def run(arguments: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "rltrain"
    parser.usage = "rltrain [-m] key=value ...  (see rltrain --help)"
    _refuse_flags_of_rl_zoo(arguments)
    args = parser.parse_intermixed_args(arguments)
    _check_flags(args)
    if args.overrides and args.overrides[0].isalpha() and not args.shell_completion:
        raise InputError(
            f"unknown command {args.overrides[0]}. {suggest(args.overrides[0], COMMANDS)} To train, give key=value."
        )
    if args.shell_completion and any(argument.startswith("query=") for argument in args.overrides):
        line = os.environ.get("COMP_LINE", "")
        print(*completions(line[: int(os.environ.get("COMP_POINT") or len(line))]), sep="\n")
        return 0
    hydra = create_hydra(args.config_path, args.config_dir)
    name = args.config_name or ("config" if args.config_path else PRIMARY)
    if args.hydra_help:
        hydra.hydra_help(name, parser, args)
        return 0
    if args.shell_completion:
        hydra.shell_completion(name, args.overrides)
        return 0

    loader = hydra.config_loader
    assert isinstance(loader, Loader)
    sweeping = args.multirun or "hydra.mode=MULTIRUN" in args.overrides
    with redirect_stdout(sys.stderr if args.cfg else sys.stdout):  # a warning must not end up in the printed YAML
        if not sweeping:
            overrides = protect_paths(args.overrides) + (["hydra.mode=RUN"] if args.run else [])
            cfg = loader.load_job(name, overrides)
            sweeping = cfg.hydra.mode == RunMode.MULTIRUN  # a file has asked for it
        if sweeping:
            overrides = [*protect_paths(args.overrides, sweeping), "hydra.mode=MULTIRUN"]
            cfg = loader.load_job(name, overrides, RunMode.MULTIRUN)

    if args.cfg:
        request_from(cfg, cfg.hydra)
        _show(cfg, args.cfg, args.package, args.resolve)
    elif args.info:
        with as_job(cfg.hydra):
            hydra.show_info(args.info, name, overrides)
    elif sweeping:
        return _sweep(loader, cfg)
    else:
        return _train(cfg, cfg.hydra)
    return 0
