"""A command replaces only its own earlier output, and leaves nothing behind when the disk is full."""

import errno
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import SMALL, train


@pytest.fixture(autouse=True)
def run(empty_folder):
    train(f"{SMALL['a2c']} env=outside_envs:Claiming total_steps=16 run_dir=r")


def files(folder="."):
    paths = (path for path in Path(folder).rglob("*") if not path.name.startswith("seen_"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def largest_file(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_file_that_the_command_did_not_write_is_refused_before_any_work(cli, monkeypatch):
    for name in ("export.to_onnx", "eval.Contest.play", "report.find_runs"):
        monkeypatch.setattr(f"rltrain.cli.{name}", None)
    Path("mine").mkdir()
    for name in ("mine/groups.csv", "model.onnx", "clip.mp4"):
        Path(name).write_text("my own")
    Path("notes.csv").write_bytes(b"episode,return,length,note\r\n0,3.0,3,wobbly\r\n")
    Path("link").symlink_to("r/summary.json")
    Path("saved").symlink_to("r/checkpoints")
    os.mkfifo("pipe")
    before = files()
    places = ["r/config.yaml", "mine/../r/train.log", "link", "saved/step_0000000099.safetensors", "model.onnx"]
    places += ["notes.csv", "pipe", "notes.csv/below"]
    lines = [f"{command} r out={place}" for command in ("export", "eval") for place in places]
    for line in [*lines, "report r out=mine", "report r out=model.onnx", "eval r out=clip.csv video=true"]:
        result = cli(line)
        assert (result.code, result.err.count("\n")) == (2, 1) and "out=" in result.err, line
    assert files() == before


def test_eval_replaces_its_table_through_a_link_and_keeps_the_link(cli):
    Path("latest.csv").symlink_to("scores.csv")
    Path("scores.csv.partial").write_text("my own")
    assert [cli(f"eval r out=latest.csv episodes={count} threads=1").code for count in (1, 4)] == [0, 0]
    assert Path("latest.csv").is_symlink() and len(Path("scores.csv").read_text().splitlines()) == 5
    assert Path("scores.csv.partial").read_text() == "my own" and cli("export r out=scores.csv").code == 2


@pytest.mark.slow
def test_an_export_and_a_video_are_made_again(cli):
    assert [cli(line).code for line in ["export r", "eval r video=true"] * 2] == [0] * 4
    assert cli("eval r out=r/policy.onnx").code == 2


def test_a_report_replaces_and_deletes_only_what_the_earlier_one_wrote(cli):
    assert cli("report r x=time").code == 0
    Path("report/curves_by_time.pdf").write_text("my own")
    assert cli("report r x=steps").code == 0
    assert [path.name for path in Path("report").glob("*time*")] == ["curves_by_time.pdf"]
    with open("report/runs.csv", "a") as file:
        file.write("a row of my own")
    assert "runs.csv exists" in cli("report r x=steps").err


def test_a_full_disk_leaves_the_earlier_report_whole_and_no_new_folder(cli, monkeypatch):
    assert cli("report r x=steps").code == 0
    before = files()
    room = iter([True, True])

    def sync(descriptor):
        if not next(room, False):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    for line in ("report r x=steps labels=new", "eval r out=new/folder/"):
        assert "No space left on device. Choose" in cli(line).err
    assert files() == before


def test_a_full_disk_leaves_no_dataset_and_its_name_free(cli):
    for size in (100, 3000, 9000, 30_000):
        with largest_file(size):
            result = cli("eval r record=lab/toy/first episodes=5")
        assert result.err.startswith("rltrain: cannot record lab/toy/first-v0: File too large.")
        assert result.err.count("\n") == 1 and not files(os.environ["MINARI_DATASETS_PATH"])
    import minari

    assert cli("eval r record=lab/toy/first episodes=5").code == cli("eval r record=lab/toy/second").code == 0
    assert sorted(minari.list_local_datasets()) == ["lab/toy/first-v0", "lab/toy/second-v0"]
    assert minari.load_dataset("lab/toy/first-v0").total_steps == 15


@pytest.mark.slow
def test_a_full_disk_leaves_no_part_of_a_video(cli):
    with largest_file(800):  # the limit also holds for the memory that workers share, which must fit
        result = cli("eval r video=true out=a.csv")
    assert result.err.count("\n") == 1 and "Free some space" in result.err and not Path("a.mp4").exists()
