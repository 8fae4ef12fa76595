"""One run in several processes."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from harness import (
    LOOPBACK,
    QUICK,
    free_port,
    read_checkpoint,
    rows,
    settings,
    start,
    start_ranks,
    summary,
    wait_until,
)

from rltrain.errors import InputError, RunError
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import make_plan

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.mark.slow  # test_own_algorithm.py resumes two ranks too
def test_two_ranks_learn_and_resume_exactly_after_one_is_killed(cli):
    line = f"{QUICK} algo=ppo env=toy_envs:Recall network=gru wrappers=mujoco env.backend=sync env.num_envs=8"
    line += " algo.horizon=6 algo.epochs=3 algo.lr=3e-3 algo.target_kl=0.05 total_steps=2880 checkpoint.every=480"
    line += " log.every=96 eval.episodes=20"
    # Each rank reports its own weights when it is done.
    Path("both.py").write_text(
        "import os, sys\nfrom rltrain.cli.main import main\nfrom rltrain.state.encoding import digest\n"
        "from rltrain.training.runner import Runner\nrun = Runner.run\n"
        "def reporting(self):\n    code = run(self)\n"
        "    open('rank' + os.environ['RANK'], 'w').write(digest(dict(self.learner.algorithm.state_dict())))\n"
        "    return code\nRunner.run = reporting\nmain()\n"
    )
    whole = start(
        f"--master-port={free_port()} both.py {line} run_dir=whole",
        TORCHRUN,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
    )
    output = whole.communicate()[0]
    assert whole.returncode == 0 and output.count("Finished 2,880 steps") == 1, output
    assert Path("rank0").read_text() == Path("rank1").read_text() == summary("whole")["weights_sha256"]
    assert summary("whole")["eval_return"] == 1 and rows("whole")[1]["episode/count"] == 32
    first, second = read_checkpoint(Path("whole/checkpoints/step_0000002880.safetensors"))["ranks"]
    assert first["collector"]["envs"][0]["stream"] != second["collector"]["envs"][0]["stream"]

    leader, other = start_ranks(f"{line} run_dir=killed")
    wait_until(lambda: any(Path("killed/checkpoints").glob("step_*.safetensors")))
    os.kill(other.pid, signal.SIGKILL)
    assert "lost contact" in leader.wait()[1] and RunFolder("killed").status() == "failed"
    outputs = [rank.wait()[1] for rank in start_ranks("resume killed")]
    assert "not bit-exact" not in outputs[0] and outputs[1] == ""
    assert summary("killed")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert "not bit-exact: ranks was 2, now 1" in cli("resume killed total_steps=2976").out


def test_replay_based_algorithms_are_refused_on_several_ranks():
    with pytest.raises(InputError, match="sac cannot run on several ranks"):
        make_plan(settings("algo=sac env=Pendulum"), Ranks(rank=1, count=2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ncclInvalidUsage\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1a000", "Duplicate GPU"),
        ("ncclRemoteError: possibly due to a network error or a remote process exiting prematurely.", "probably died"),
    ],
)
def test_only_a_lost_connection_is_blamed_on_a_dead_rank(text, message, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock(side_effect=torch.distributed.DistBackendError(text)))
    with pytest.raises(RunError, match=message):
        Ranks(rank=1, count=2).sum(torch.ones(1))
