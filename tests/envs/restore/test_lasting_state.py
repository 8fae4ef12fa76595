"""Whatever an env keeps across resets, a resume is exact or says that it is not."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest
import stateful_envs
from harness import SMALL, Parts, rows, slow, summary, train

from rltrain.errors import InputError

TINY = f"{SMALL['a2c']} env.backend=sync env.reseed_every=12 total_steps=128 log.every=16"


def new_process():
    """As far as the envs can tell."""
    stateful_envs.Hider.shared = stateful_envs.TALLY["count"] = 0
    random.seed()
    np.random.seed()


def resumed(line, stops=(64,), between=new_process):
    """Whether a stopped and continued run equals the unbroken one, and the reasons that it gave."""
    new_process()
    whole = train(f"{TINY} {line} run_dir=whole")
    new_process()
    for stop in stops:
        train(f"{TINY} {line} run_dir=parted stop_at_step={stop}")
        between()
    parted = train(f"{TINY} {line} run_dir=parted")
    scores = [[(row.get("episode/return"), row.get("eval/return")) for row in rows(run)] for run in ("whole", "parted")]
    is_exact = parted["weights_sha256"] == whole["weights_sha256"] and scores[0] == scores[1]
    return is_exact, "; ".join(each["reason"] for each in parted["inexact_resumes"])


@pytest.mark.parametrize("wrapper", ["NormalizeReward", "RecordEpisodeStatistics"])
def test_gymnasiums_own_wrappers_need_nothing_from_the_user(wrapper):
    line = f"env=Pendulum env.max_episode_steps=5 wrappers=none wrappers.own._target_=gymnasium.wrappers:{wrapper}"
    assert resumed(f"{line} eval.every=32") == (True, "")


def test_a_curriculum_that_has_not_shown_itself_yet_is_named_in_one_line_and_remembered(capsys, cli):
    is_exact, reasons = resumed("env=stateful_envs:Tightens env.kwargs.after=8")
    assert not is_exact and reasons.startswith("Tightens.episodes is not as it was saved (state_dict and")
    assert capsys.readouterr().out.count("not bit-exact") == 1
    cli("resume parted total_steps=144")
    assert summary("parted")["inexact_resumes"][0]["step"] == 64 and summary("whole")["inexact_resumes"] == []


@pytest.mark.parametrize("backend", ["sync", slow("async")])
def test_state_dict_is_found_below_wrappers_and_makes_it_exact(backend):
    line = f"env=stateful_envs:Saves env.kwargs.after=8 wrappers.frame_stack.frames=2 env.backend={backend}"
    assert resumed(line) == (True, "")


def test_an_env_whose_episodes_cannot_be_replayed_still_gets_its_state_back():
    line = f"{TINY} env=stateful_envs:Saves env.replay_actions=false"
    first, second = Parts(line), Parts(line)
    first.collect(17)
    assert second.collector.restore(first.collector.save(), False) == ("env.replay_actions is false", True)
    assert second.envs.copies[0].adapter.env.unwrapped.episodes == 3


def test_state_that_no_checkpoint_can_hold_is_refused_before_training():
    with pytest.raises(InputError, match=r"SavesAnObject.state_dict\(\)\['levels'\]\[0\] is a object"):
        train(f"{TINY} env=stateful_envs:SavesAnObject")


def test_rewards_that_differ_on_replay_are_noticed():
    Path("pay").write_text("1")
    result = resumed("env=stateful_envs:Paid", between=lambda: Path("pay").write_text("100"))
    assert result == (False, "replaying the env's actions gave other rewards or endings")


@pytest.mark.parametrize(("edit", "reasons"), [("PAY = 100", "the code of my_rules has changed"), ("PAY = 1  # !", "")])
def test_an_edit_is_noticed_even_where_it_has_had_no_effect_yet(edit, reasons, monkeypatch):
    Path("my_rules.py").write_text("PAY = 1")
    Path("my_task.py").write_text("import my_rules\nfrom stateful_envs import Walk\nclass Task(Walk): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert resumed("env=my_task:Task", between=lambda: Path("my_rules.py").write_text(edit))[1] == reasons
    finally:
        del sys.modules["my_rules"], sys.modules["my_task"]


@pytest.mark.parametrize(
    ("generator", "when"), [("numpy", "reset"), ("python", "step"), ("torch", "reset"), ("numpy", "built")]
)
def test_global_generators_go_on_after_a_resume(generator, when):
    line = f"env=stateful_envs:Global env.kwargs={{generator:{generator},when:{when}}} env.reseed_every=40"
    assert resumed(line, stops=(48, 96)) == (True, "")
    returns = [row["episode/return"] for row in rows("parted")]
    assert len(set(returns)) == len(returns)


def test_workers_draw_from_global_generators_as_this_process_does():
    line = f"{TINY} env=stateful_envs:Global env.kwargs={{generator:python,when:step}} threads=2 eval.episodes=0"
    assert train(f"{line} env.backend=async")["weights_sha256"] == train(line)["weights_sha256"]
    starts = Parts(f"{TINY} env=stateful_envs:Global").collect(40).observation["observation"][::5]
    assert len(starts.unique()) == 16


def test_an_env_that_draws_only_rarely_is_exact_or_says_so():
    is_exact, reasons = resumed(
        "env=stateful_envs:Global env.kwargs.when=rarely env.reseed_every=999 total_steps=480", (320,)
    )
    assert is_exact or reasons


def test_evaluation_does_not_depend_on_earlier_evaluations():
    line = "env=stateful_envs:Walk wrappers.mine._target_=stateful_envs:Counts env.reseed_every=999 eval.every=32"
    assert resumed(line) == (True, "")
    Path("pays.py").write_text(
        "from stateful_envs import Walk\nclass Pays(Walk):\n    steps = 0\n    def step(self, action):\n"
        "        self.steps += 1\n        seen, _, *rest = super().step(action)\n        return seen, self.steps, *rest"
    )
    train(f"{TINY} env=pays:Pays eval.every=32 run_dir=r")
    assert {row["eval/return"] for row in rows("r") if "eval/return" in row} == {1 + 2 + 3 + 4 + 5}


HOLDERS = ["attribute", "array", "nested", "list", "slots", "class", "module", "closure", "iterator", "own_generator"]
GLOBAL = ["numpy", "python", "torch"]
CASES = [*enumerate(HOLDERS + GLOBAL), *(slow(*case) for case in enumerate(8 * (HOLDERS + GLOBAL), 100))]


@pytest.mark.parametrize(("seed", "holder"), CASES)
def test_no_resume_differs_in_silence_wherever_the_state_is_kept(seed, holder):
    choose = random.Random(seed).choice
    ticks_at = choose(["reset", "step"])
    # The late ones begin to matter only after the stop.
    after = choose([0, 0, {"reset": 10, "step": 50}[ticks_at]])
    options = (
        f"holder:{holder},ticks_at:{ticks_at},shows_in:{choose(['observation', 'reward', 'ending'])},after:{after}"
    )
    where = choose(
        [
            f"env=stateful_envs:Hides env.kwargs={{{options}}}",
            f"env=stateful_envs:Walk wrappers.mine={{_target_:stateful_envs:HidingWrapper,{options}}}",
        ]
    )
    line = f"{where} env.reseed_every={choose([1, 12, 999])} eval.every={choose([32, 999])} seed={seed}"
    try:
        is_exact, reasons = resumed(line, stops=(choose([32, 48, 64, 80]),))
    except ValueError as error:  # every copy counts its steps in the one class, so such an env may never start
        assert holder == "class" and "share one world" in str(error), line
        return
    assert is_exact or reasons, line
    assert not (holder in GLOBAL and reasons), line
