"""Encodes an env's frames as an MP4 file."""

import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.envs.building.construction import DEFAULT_FRAME_RATE
from rltrain.envs.wrappers.layers import attribute
from rltrain.errors import InputError

# The encoder writes this comment last, so it marks a video both as rltrain's and as complete.
COMMENT = "Filmed by rltrain"


def is_own_video(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return COMMENT.encode() in file.read()


def as_rgb(image: Any) -> np.ndarray:
    frame = np.asarray(image)
    if frame.ndim != 3 or frame.shape[2] < 3:
        raise InputError("render() gave no RGB image")
    return np.ascontiguousarray(frame[..., :3], np.uint8)


class Mp4Writer:
    """The video has the frame rate that `env` declares."""

    def __init__(self, path: Path, env: Any) -> None:
        self.path = path
        self.fps = (attribute(env, "metadata") or {}).get("render_fps") or DEFAULT_FRAME_RATE
        self.encoder: Generator[None, Any, None] | None = None

    def add(self, frame: np.ndarray) -> None:
        import imageio_ffmpeg

        if self.encoder is None:
            options = {"fps": self.fps, "macro_block_size": 2, "output_params": ["-metadata", f"comment={COMMENT}"]}
            self.encoder = imageio_ffmpeg.write_frames(str(self.path), frame.shape[1::-1], **options)
            self.encoder.send(None)
        try:
            self.encoder.send(frame)
        except OSError:
            raise _encoder_failed() from None

    def close(self) -> None:
        if self.encoder:
            self.encoder.close()
            if not (self.path.exists() and is_own_video(self.path)):
                raise _encoder_failed()


def _encoder_failed() -> InputError:
    return InputError(
        f"the video's encoder could not write in {tempfile.gettempdir()}. "
        "Free some space there, or choose another folder with TMPDIR."
    )
