"""A replay algorithm's general defaults follow the number of envs."""

from harness import settings, train

from rltrain.runs.folder import RunFolder
from rltrain.setup.many_envs import values_for_many_envs

KEYS = ("updates_per_step", "batch_size", "warmup_steps", "target_every")


def fitted(line, num_envs, explicit=()):
    run = settings(f"{line} total_steps=1e6")
    run = run.changed(values_for_many_envs(run, num_envs, explicit))
    assert run.changed(values_for_many_envs(run, num_envs, explicit)) == run
    return [run.algo.get(key) for key in KEYS]


def test_a_thousand_envs_get_fewer_and_larger_updates():
    assert fitted("algo=sac env=Pendulum preset=none", 16) == [1, 256, 500, None]
    assert fitted("algo=sac env=Pendulum preset=none", 1024) == [1 / 64, 512, 8192, None]
    assert fitted("algo=dqn env=CartPole preset=none", 4096) == [1 / 256, 2048, 32_768, 16_000]


def test_the_users_keys_and_a_tuned_preset_stay():
    assert fitted("algo=sac env=Pendulum preset=none", 1024, {"algo.batch_size"})[:2] == [1 / 64, 256]
    for preset in ("auto", "plain"):
        assert fitted(f"algo=sac env=Pendulum preset={preset}", 1024)[0] == 1


def test_a_run_on_a_simulator_stores_them_and_resumes_exactly():
    line = "algo=flashsac env=policy_envs:SavedMarkets env.num_envs=64 network.hidden=[4]"
    line += " algo.batch_size=8 total_steps=512"
    whole = train(line)
    train(f"{line} run_dir=r stop_at_step=256")
    assert train(f"{line} run_dir=r")["weights_sha256"] == whole["weights_sha256"]
    assert RunFolder("r").read_config()["algo"]["updates_per_step"] == 0.25
