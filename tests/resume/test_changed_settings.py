"""A resume with another value of a setting."""

import math
import re
import shlex
import shutil
from pathlib import Path

import changed_code
import pytest
from harness import QUICK, SMALL, rows, summary, train, train_and_kill

import rltrain
from rltrain.analysis.comparison import compare
from rltrain.analysis.curves import STEPS
from rltrain.analysis.figures import draw
from rltrain.analysis.groups import group_runs
from rltrain.analysis.runs import find_runs
from rltrain.checkpoint.store import Checkpoints
from rltrain.runs.folder import RunFolder

# Each update takes 16 steps, and logs a row.
PPO = f"{SMALL['ppo']} preset=plain env=changed_code:Pick env.backend=sync log.every=16 total_steps=64"
SAC = f"{SMALL['sac']} preset=plain env=changed_code:Slide env.backend=sync log.every=16 total_steps=96"
PAUSE = "stop_at_step=32 run_dir=r"


def logged(tag, folder="r"):
    return [row[tag] for row in rows(folder) if tag in row]


@pytest.mark.parametrize(
    ("before", "change", "rates"),
    [
        ("", "algo.lr=0.5", [0.8, 0.8, 0.5, 0.5]),
        ("algo.lr_schedule=linear", "algo.lr=0.4", [0.8, 0.6, 0.2, 0.1]),
        ("algo.lr_schedule=linear", "algo.lr_schedule=constant", [0.8, 0.6, 0.8, 0.8]),
        ("", "algo.lr_schedule=linear", [0.8, 0.8, 0.4, 0.2]),
    ],
)
def test_the_rate_follows_the_new_settings(before, change, rates, cli):
    train(f"{PPO} algo.lr=0.8 {before} {PAUSE}")
    result = cli(f"resume r {change}")
    assert result.code == 0 and "had moved" not in result.out
    assert logged("train/lr") == pytest.approx(rates)


def test_an_adaptive_rate_and_a_temperature_start_again_only_from_their_own_keys(cli):
    # The KL is always far below this target, so each of an update's two epochs multiplies the rate by 1.5.
    train(f"{PPO} algo.lr=1e-4 algo.lr_schedule=adaptive algo.adaptive_kl=9 {PAUSE}")
    cli("resume r algo.gamma=0.5 stop_at_step=48")
    assert re.findall(r"had moved (\S+) to (\S+)\. ", cli("resume r algo.lr=2e-5").out) == [("lr", "0.00114")]
    assert logged("train/lr") == pytest.approx([1e-4 * 2.25, 1e-4 * 2.25**2, 1e-4 * 2.25**3, 2e-5 * 2.25])

    train(f"{SAC} algo.lr=1e-2 stop_at_step=48 run_dir=s")
    learned = rltrain.load("s")._algorithm.log_alpha.item()
    for change, expected in (("algo.tau=0.5", learned), ("algo.alpha=0.25", math.log(0.25))):
        cli(f"resume s {change} stop_at_step=48")
        assert rltrain.load("s")._algorithm.log_alpha.item() == pytest.approx(expected) != 0


def test_a_change_before_the_first_update_gives_the_run_that_had_it_from_the_start(cli):
    line = f"{SAC} wrappers=mujoco algo.warmup_steps=40 callbacks.idle._target_=rltrain:Callback"
    change = "algo.lr=0.01 algo.critic_lr=0.02 algo.n_step=3 algo.tau=0.5 algo.alpha=0.1 algo.batch_size=4"
    train(f"{line} {PAUSE}")
    cli(f"resume r {change}")
    assert summary("r")["weights_sha256"] == train(f"{line} {change}")["weights_sha256"]
    assert summary("r")["inexact_resumes"] == []


def test_the_reward_normaliser_takes_the_new_discount(cli):
    train(f"{PPO} env=changed_code:Wage wrappers=mujoco algo.gamma=1 callbacks.idle._target_=rltrain:Callback {PAUSE}")
    cli("resume r algo.gamma=0")
    # The running returns were 1, 2, 3 and 4 in the first half, and are all 1 in the second.
    assert rltrain.load("r")._algorithm.normalize_reward.moments.mean.item() == pytest.approx((2.5 + 1) / 2)


def test_auto_is_settled_anew_when_it_is_given(cli):
    train(f"{PPO} {PAUSE}")
    cli("resume r algo.batch_size=auto")
    assert summary("r")["changes"] == [{"step": 32, "key": "algo.batch_size", "from": 8, "to": 128}]


def test_what_a_users_algorithm_derives_from_a_key_follows_it_and_the_rest_is_restored(cli):
    train(f"{PPO} algo.kind=changed_code:Derived {PAUSE}")
    assert "cannot change in this run: position is [2] in the checkpoint" in cli("resume r algo.width=3").err
    assert "first value of position, which training has changed" in cli("resume r algo.spread=3").err
    assert RunFolder("r").read_config()["algo"]["spread"] == 1
    out = cli("resume r algo.scale=10 algo.own_lr=2 algo.window=3").out
    assert "Continuing from step 32." in out
    assert re.findall(r"had moved (\S+) to (\S+)\. .* from (\S+)\.", out) == [("decaying", "2", "80")]
    expected = {
        "number": [2, 2, 20, 20],
        "vector": [3, 3, 30, 30],
        "buffer": [4, 4, 40, 40],
        "decaying": [4, 2, 40, 20],
        "updates": [1, 2, 3, 4],
        "recent": [1, 2, 3, 3],
        "position": [0.5, 0, -2, -4],
    }
    assert {name: logged(f"mine/{name}") for name in expected} == expected
    assert len(set(logged("mine/drawn"))) == 1


@pytest.mark.slow
def test_a_users_loss_stays_compiled_with_its_new_coefficient(cli, only_tracing):
    train(f"{PPO} algo.kind=own_code:Aux compile=true {PAUSE}")
    shutil.copytree("r", "eager")
    assert "eagerly" not in cli("resume r algo.aux_coef=50").out
    cli("resume eager algo.aux_coef=50 compile=false")
    assert logged("train/grad_norm") == pytest.approx(logged("train/grad_norm", "eager"), rel=1e-3)


@pytest.mark.parametrize("kind", ["Sums", "SumsInState"])
def test_a_callback_keeps_its_state_and_takes_its_new_argument(kind, cli):
    train(f"{PPO} callbacks.sums._target_=changed_code:{kind} callbacks.sums.amount=1 {PAUSE}")
    assert "Continuing from step 32." in cli("resume r callbacks.sums.amount=10 stop_at_step=48").out
    assert cli("resume r callbacks.sums=null").code == 0
    assert logged("mine/total") == [1, 2, 12]
    assert [(each["key"], "to" in each) for each in summary("r")["changes"]][1] == ("callbacks.sums", False)


def test_an_argument_that_on_start_may_have_used_is_refused(cli):
    train(f"{PPO} callbacks.sums._target_=changed_code:SumsFromStart callbacks.sums.amount=1 {PAUSE}")
    assert "loaded over whatever SumsFromStart.on_start sets" in cli("resume r callbacks.sums.amount=10").err


@pytest.mark.parametrize(("change", "own_return"), [("env.kwargs.wage=-3", -12), ("wrappers.tip.amount=-4", 4)])
def test_an_env_keeps_its_state_and_takes_its_new_argument_and_is_scored_afresh(change, own_return, cli):
    tip = "wrappers.tip._target_=changed_code:Tip wrappers.tip.amount=0"
    train(f"{PPO} env=changed_code:Wage {tip} log.info=[episodes] eval.every=16 {PAUSE}")
    assert "the env has changed, so new episodes begin" in cli(f"resume r {change}").out
    assert logged("episode/return") == logged("eval/return") == [4, 4, own_return, own_return]
    assert logged("train/reward_per_step") == [1, 1, -3, -3]
    assert logged("episode/info/episodes") == [1.5, 3.5, 5.5, 7.5]
    assert summary("r")["scored_since"] == 33 and "step 64" in cli("eval r at=best").out


def test_an_argument_that_the_native_backend_lacks_moves_the_run_to_another(cli):
    train(f"{SMALL['ppo']} preset=plain env=CartPole total_steps=160 {PAUSE}")
    assert RunFolder("r").read_config()["env"]["backend"] == "native"
    assert cli("resume r env.kwargs.sutton_barto_reward=true").code == 0
    assert summary("r")["eval_return"] == -1


def test_a_replay_buffer_from_another_env_is_given_up_only_on_request_and_only_once(cli):
    train(f"{SAC} {PAUSE}")
    assert "add checkpoint.replay=false" in cli("resume r env.kwargs.cost=100").err
    assert "was given up" in cli("resume r env.kwargs.cost=100 checkpoint.replay=false stop_at_step=64").out
    assert "Continuing from step 64." in cli("resume r").out
    assert "past algo.warmup_steps" in cli("resume r total_steps=128 algo.warmup_steps=5").err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("seed=1", "which run this is"),
        ("env=CartPole", "which run this is"),
        ("env.num_envs=3", "state of each env"),
        ("network.hidden=[9]", "shapes of the stored weights"),
        ("network.activation=relu", "compute something else"),
        ("wrappers.normalize_reward.clip=3", "stored statistics"),
        ("wrappers.clip_reward.limit=3", "only their arguments can change"),
        ("algo.lr=-1", "greater than 0"),
    ],
)
def test_what_cannot_change_is_refused_with_the_reason_and_leaves_the_run_alone(change, reason, cli):
    train(f"{PPO} wrappers=mujoco {PAUSE}")
    before = Path("r/config.yaml").read_text()
    assert reason in cli(f"resume r {change}").err
    assert Path("r/config.yaml").read_text() == before


def test_a_config_that_names_other_code_than_its_checkpoint_is_refused(cli):
    train(f"{PPO} algo.kind=changed_code:Tallies {PAUSE}")
    config = Path("r/config.yaml")
    config.write_text(config.read_text().replace("changed_code:Tallies", "ppo"))
    assert re.search(r"algo\.kind .*changed_code:Tallies.* ppo", cli("resume r").err)


def test_the_training_command_refuses_a_change_but_continues_a_changed_run(cli):
    command = f"{QUICK} {PPO} algo.lr=0.01 run_dir=r"
    cli(f"{command} stop_at_step=32")
    refusal = cli(f"{command} algo.lr=0.002 algo.lr_schedule=cosine stop_at_step=48".replace("algo.lr=0.01 ", ""))
    remedy = shlex.split(refusal.err.partition("run: rltrain ")[2])
    assert remedy == ["resume", "r", "algo.lr=0.002", "algo.lr_schedule=cosine"]
    cli(shlex.join([*remedy, "stop_at_step=48"]))
    shutil.copytree("r", "resumed")
    assert "algo.lr=0.002 algo.lr_schedule=cosine from step 32" in cli(command).out
    cli("resume resumed")
    assert summary("r")["weights_sha256"] == summary("resumed")["weights_sha256"]
    assert re.search(r"finished.* 64 .*algo\.lr", cli("resume r algo.lr=0.1").err)


def test_a_kill_before_the_next_checkpoint_loses_no_change(cli):
    line = f"{PPO} algo.lr=0.01 run_dir=r"
    train(f"{line} stop_at_step=32")
    shutil.copytree("r", "unbroken")
    cli("resume unbroken algo.lr=0.002")
    saved = shutil.copytree("r/checkpoints", "saved")
    cli("resume r algo.lr=0.002 stop_at_step=48")
    shutil.rmtree("r/checkpoints")
    shutil.copytree(saved, "r/checkpoints")
    train_and_kill(line, 48)
    assert train(line)["weights_sha256"] == summary("unbroken")["weights_sha256"]
    assert summary("r")["changes"] == [{"step": 32, "key": "algo.lr", "from": 0.01, "to": 0.002}]


def test_python_changes_a_run_only_when_it_allows_changes():
    line = f"{QUICK} {PPO} run_dir=r".replace("env=changed_code:Pick", "").split()
    given = {"env": lambda: changed_code.Pick(), "callbacks": [rltrain.Callback()]}
    rltrain.train(*line, "algo.lr=0.5", "stop_at_step=32", **given)
    with pytest.raises(ValueError, match="add allow_changes=True"):
        rltrain.train(*line, "algo.lr=0.25", **given)
    rltrain.train(*line, "algo.lr=0.25", allow_changes=True, **given)
    assert logged("train/lr") == [0.5, 0.5, 0.25, 0.25]


def test_status_and_reports_show_a_change_and_never_pool_it_with_other_runs(cli):
    for seed, (first, later) in enumerate([(0.25, 0.25), (0.5, 0.5), (0.5, 0.25), (0.5, 0.25)]):
        train(f"{PPO} seed={seed} algo.lr={first} stop_at_step=32 run_dir=runs/{seed}")
        cli(f"resume runs/{seed} algo.lr=0.125 stop_at_step=32")  # which is replaced before it has had any effect
        cli(f"resume runs/{seed} algo.lr={later}")
    assert {group.label: len(group.members) for group in group_runs(find_runs(["runs"]))} == {
        "ppo algo.lr=0.25": 1,
        "ppo algo.lr=0.5": 1,
        "ppo algo.lr=0.5 then algo.lr=0.25 from step 32": 2,
    }
    (axes,) = draw(compare(group_runs(find_runs(["runs"]))), STEPS).axes
    assert [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == ":"] == [32]
    assert cli("status runs").out.count("algo.lr=0.25 from step 32") == 2


def test_a_sweep_does_not_take_a_changed_run_for_one_of_its_jobs(cli, in_process):
    sweep = f"-m {QUICK} {PPO} algo.lr=0.5,0.25 run_dir=s"
    cli(f"{sweep} stop_at_step=32")
    shutil.rmtree("s/lr-0.25")
    cli("resume s/lr-0.5 algo.lr=0.25")
    assert "0 skipped, 0 resumed, 2 started" in cli(sweep).out


@pytest.mark.parametrize("change", ["log.info={x:mean}", "log.info.x=mean"])
def test_a_list_of_the_infos_keys_takes_a_reduction(change, cli):
    train(f"{PPO} log.info=[x,y] {PAUSE}")
    assert cli(f"resume r {change}").code == 0
    assert (logged("episode/info/x"), logged("episode/info/y")) == ([4, 4, 2.5, 2.5], [7] * 4)


def test_a_value_that_a_schedule_sets_is_not_said_to_start_again(cli):
    train(f"{PPO} algo.kind=changed_code:Derived algo.lr_schedule=linear {PAUSE}")
    out = cli("resume r algo.lr=0.5").out
    assert "the schedule gives lr=0.25" in out and "had moved" not in out


def test_each_copy_of_an_env_takes_its_own_new_state(cli):
    line = f"{PPO} env=changed_code:Ranked env.num_envs=4 eval.episodes=0"
    train(f"{line} {PAUSE}")
    assert "had moved" not in cli("resume r env.kwargs.wage=10").out
    assert logged("train/reward_per_step")[-1] == (0 + 10 + 0 + 30) / 4
    train(f"{line} env.kwargs.wage=10 run_dir=whole")
    resumed, whole = (
        [env["state"] for env in Checkpoints(Path(name, "checkpoints")).read("latest")["ranks"][0]["collector"]["envs"]]
        for name in ("r", "whole")
    )
    assert resumed == whole


def test_copies_that_clash_are_pointed_to_env_index(cli):
    error = cli(f"{QUICK} {PPO} env=changed_code:Ranked env.kwargs.env_index=0").err
    assert "FileExistsError" in error and "give the constructor an argument env_index" in error


def test_a_rate_goes_back_only_when_the_callback_that_set_it_is_removed(cli):
    callbacks = "callbacks.slow._target_=changed_code:SlowsOnce callbacks.idle._target_=rltrain:Callback"
    train(f"{PPO} algo.lr=0.5 {callbacks} {PAUSE}")
    cli("resume r callbacks.idle=null stop_at_step=48")
    assert re.search(r"slow .* lr .*0\.125.* 0\.5", cli("resume r callbacks.slow=null").out)
    assert logged("train/lr") == [0.5, 0.125, 0.125, 0.5]


@pytest.mark.parametrize("token", ["first-token", "second-token"])
def test_a_variable_is_renamed_after_the_old_one_has_gone(token, cli, monkeypatch):
    def tokens(name):
        return f"wrappers.sign.token=${{oc.env:{name}}} callbacks.sign.token=${{oc.env:{name}}}"

    monkeypatch.setenv("BEFORE", "first-token")
    classes = "wrappers.sign._target_=changed_code:Signed callbacks.sign._target_=changed_code:Signs"
    cli(f"{QUICK} {PPO} {classes} {tokens('BEFORE')} eval.episodes=0 {PAUSE}")
    monkeypatch.delenv("BEFORE")
    monkeypatch.setenv("AFTER", token)
    for line in (f"resume r {tokens('AFTER')} stop_at_step=48", "resume r"):
        result = cli(line)
        assert not result.err and "is not" not in result.out and "had moved" not in result.out
        assert Path("signed").read_text() == str({"token": token, "header": f"Bearer {token}"})
        assert Path("signs").read_text() == f"Bearer {token}"


def test_a_short_value_changes_with_its_variable_only_while_the_old_one_is_set(cli, monkeypatch):
    wage = "env.kwargs.wage=${{oc.decode:${{oc.env:{}}}}}".format
    for name, value in {"FIRST": "2", "SECOND": "2", "THIRD": "3"}.items():
        monkeypatch.setenv(name, value)
    cli(f"{QUICK} {PPO} env=changed_code:Wage {wage('FIRST')} {PAUSE}")
    monkeypatch.delenv("FIRST")
    assert "Export FIRST for this one resume" in cli(f"resume r {wage('THIRD')}").err
    cli(f"resume r {wage('SECOND')} stop_at_step=48")
    cli(f"resume r {wage('THIRD')}")
    assert logged("train/reward_per_step") == [2, 2, 2, 3]


def test_an_interpolation_is_resolved_against_the_runs_settings(cli):
    train(f"{PPO} env=changed_code:Wage algo.gamma=0.5 {PAUSE}")
    assert "no_such_key" in cli("resume r env.kwargs.wage=${no_such_key}").err
    cli("resume r env.kwargs.wage=${algo.gamma} stop_at_step=48")
    cli("resume r env.kwargs.wage=${algo.gamma} algo.gamma=0.25")
    assert logged("train/reward_per_step") == [1, 1, 0.5, 0.25]
    assert cli("eval r env.kwargs.wage=${total_steps} out=scores.csv").code == 0
    assert "256" in Path("scores.csv").read_text()


def test_a_refusal_in_python_names_only_the_keys_that_differ():
    line = f"{QUICK} {PPO} {PAUSE}".split()

    def config(scale, cost):
        return {"algo": {"kind": changed_code.Derived, "scale": scale}, "env.kwargs.edge": {"same": 1, "cost": cost}}

    rltrain.train(*line, config=config(1, 1))
    assert logged("mine/number") == [2, 2]
    with pytest.raises(ValueError, match=r"algo\.scale .*1\.0.*2\.0.*env\.kwargs\.edge\.cost .*1.*3") as caught:
        rltrain.train(*line, config=config(2, 3))
    assert "same" not in str(caught.value)


def test_tab_offers_the_keys_of_the_runs_algorithm(cli, monkeypatch):
    train(f"{PPO} algo.kind=changed_code:Derived {PAUSE}")
    monkeypatch.setenv("COMP_LINE", "rltrain resume r algo.s")
    offered = cli("-sc query=bash").out.split()
    assert "algo.scale=" in offered and "algo.squash=" not in offered
