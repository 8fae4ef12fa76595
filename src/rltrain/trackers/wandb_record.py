"""Records a run at Weights & Biases. The WANDB_* variables choose the account, the project and the mode."""

import os
import secrets
from pathlib import Path
from typing import Any

import wandb

from rltrain.runs.metrics import Row
from rltrain.trackers.record import DEFAULT_PROJECT, TrackerState


class Record:
    def __init__(self, folder: Path, sweep: Path | None, config: dict[str, Any], state: TrackerState) -> None:
        state.setdefault("id", secrets.token_hex(4))
        state.setdefault("project", os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT)
        state.setdefault("group", os.environ.get("WANDB_RUN_GROUP") or (sweep and sweep.name))
        self.run = wandb.init(
            id=state["id"],
            resume="allow",
            project=state["project"],
            group=state["group"],
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder / "trackers",
            settings=wandb.Settings(console="off", silent=True),
        )
        self.run.config.update(config, allow_val_change=True)
        # Charts use rltrain's step, because W&B's own may only increase, which a video or a resume would violate.
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")
        self.location = f"offline, in {Path(self.run.dir).parent}" if self.run.offline else str(self.run.url)

    def add_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self.run.log(row)

    def add_video(self, path: Path, step: int) -> None:
        self.run.log({"step": step, "eval/video": wandb.Video(str(path), format="mp4")})

    def close(self, summary: dict[str, Any]) -> None:
        self.run.summary.update({key: value for key, value in summary.items() if not isinstance(value, dict | list)})
        self.run.finish(exit_code=int(summary["status"] in ("failed", "died")))
