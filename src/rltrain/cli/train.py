"""Training and sweeps: a Hydra application."""

import os

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.cli import COMMANDS
from rltrain.cli.completion import completions
from rltrain.config.compose import create_hydra
from rltrain.config.hydra_internals import get_args_parser
from rltrain.config.keys import ABSENT, find
from rltrain.config.loader import PRIMARY, request_from
from rltrain.config.omega import escaped, from_omega
from rltrain.config.overrides import protect_paths
from rltrain.config.yaml_files import to_yaml
from rltrain.errors import InputError, suggest
from rltrain.system.exit_codes import exit_code_of


def train_job(cfg: DictConfig) -> int:
    """Hydra's task function, which a launcher may call on another machine. Returns the exit code."""

    def train() -> int:
        hydra_cfg = HydraConfig.get()
        request = request_from(cfg, hydra_cfg)  # type: ignore[arg-type]
        from rltrain.system.machine import allowed_cores
        from rltrain.training.launch import launch

        return launch(request, cores=allowed_cores() if hydra_cfg.mode == RunMode.MULTIRUN else None).exit_code

    return exit_code_of(train)


def _show_job(cfg: DictConfig, package: str | None, resolve: bool) -> None:
    """As Hydra does, but so that the text gives the same values when it is read as an experiment."""
    HydraConfig.instance().set_config(cfg)
    values = from_omega(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]), resolve)
    is_part = package not in (None, "_global_")
    if package and is_part and (values := find(values, package)) is ABSENT:
        raise InputError(f"the config has no {package}. Leave out --package to see all of it.")
    if not isinstance(values, dict | list):
        print(values)
        return
    print(f"# @package {package}\n" * is_part + to_yaml(escaped(values) if resolve else values), end="")


def run(arguments: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "rltrain"
    parser.usage = "rltrain [-m] key=value ...  (see rltrain --help)"
    args = parser.parse_intermixed_args(arguments)
    if args.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Use `rltrain resume RUN`.")
    if args.overrides and args.overrides[0].isalpha() and not args.shell_completion:
        raise InputError(
            f"unknown command {args.overrides[0]}. {suggest(args.overrides[0], COMMANDS)} To train, give key=value."
        )
    if args.shell_completion and any(each.startswith("query=") for each in args.overrides):
        line = os.environ.get("COMP_LINE", "")
        print(*completions(line[: int(os.environ.get("COMP_POINT") or len(line))]), sep="\n")
        return 0
    hydra = create_hydra(args.config_path, args.config_dir)
    name = args.config_name or ("config" if args.config_path else PRIMARY)
    sweeping = args.multirun or "hydra.mode=MULTIRUN" in args.overrides
    overrides = protect_paths(args.overrides, sweeping)

    if args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.cfg:
        cfg = hydra.compose_config(name, overrides, RunMode.RUN)
        request_from(cfg, cfg.hydra)
        if args.cfg == "job":
            _show_job(cfg, args.package, args.resolve)
        else:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
    elif args.shell_completion:
        hydra.shell_completion(name, args.overrides)
    elif args.info:
        hydra.show_info(args.info, name, overrides)
    elif sweeping:
        return hydra.multirun(name, train_job, [*overrides, "hydra.mode=MULTIRUN"], with_log_configuration=False)
    else:
        return hydra.run(name, train_job, overrides, with_log_configuration=False).return_value
    return 0
