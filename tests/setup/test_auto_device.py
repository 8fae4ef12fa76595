"""What device=auto chooses on a machine that has the simulated device."""

from contextlib import closing
from pathlib import Path

import pytest
from harness import QUICK, SMALL, request, train
from simulated_device import simulate

from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import make_plan


def chosen(line):
    plan = make_plan(request(f"{QUICK} device=auto {line}").settings, Ranks())
    with closing(plan.source):
        return plan.device.type, plan.device_reason


@pytest.mark.parametrize(
    ("line", "device", "reason"),
    [
        # Pendulum has 3 inputs, so [100, 97] has 300 + 9,700 weights.
        ("algo=sac env=Pendulum network.hidden=[100,97] algo.batch_size=999", "cpu", "999 through 10,000 weights"),
        ("algo=sac env=Pendulum network.hidden=[100,97] algo.batch_size=1000", "simulated", "enough work"),
        ("algo=tqc env=Pendulum network.hidden=[8] algo.critic_hidden=[512,512]", "simulated", "263,680 weights"),
        ("algo=ppo env=CartPole", "cpu", "the envs are on the host"),
        ("algo=a2c env=CartPole network=gru network.memory.size=1024", "simulated", "enough work"),
        ("algo=ppo env=toy_envs:Film network=impala_cnn env.observation_kind=image", "simulated", "convolutional"),
        (f"{SMALL['ppo']} env=device_envs:Drift", "simulated", "the simulator runs there"),
        (f"{SMALL['ppo']} env=simulators:Pauses", "cpu", "the envs are on the host"),
        (f"{SMALL['ppo']} env=device_envs:Drift env.kwargs.device=cpu", "cpu", "the envs are on the host"),
    ],
)
def test_only_enough_work_or_a_simulator_on_the_device_takes_the_device(line, device, reason):
    found = simulate(chosen, line)
    assert found[0] == device and reason in found[1]


def test_a_named_device_and_a_machine_without_a_gpu_leave_nothing_to_explain():
    assert simulate(chosen, "algo=ppo env=CartPole device=cuda") == ("simulated", "")
    assert chosen("algo=ppo env=CartPole") == ("cpu", "")


def test_a_resumed_run_keeps_its_device_against_the_rule():
    line = f"{SMALL['a2c']} total_steps=32 eval.episodes=0"
    train(f"{line} env=device_envs:Drift device=auto stop_at_step=16 run_dir=host")
    simulate(train, f"{line} device=cuda stop_at_step=16 run_dir=device")
    on_host = simulate(train, f"{line} env=device_envs:Drift device=auto run_dir=host")
    on_device = simulate(train, f"{line} device=auto run_dir=device")
    assert (on_host["hardware"]["device"], on_device["hardware"]["device"]) == ("cpu", "simulated:0")
    assert on_device["inexact_resumes"] == []
    assert "because   a resumed run keeps the device" in Path("host/train.log").read_text()
