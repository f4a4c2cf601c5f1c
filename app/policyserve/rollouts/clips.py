"""Play one episode again and film it."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from policyserve.errors import EnvError, summarize
from policyserve.rollouts.envs.pool import EnvPool

_MOST_FRAMES = 150
_LONGEST_SIDE = 400
_SHORTEST_SIDE = 160


class FilmingPool(EnvPool):
    """For one env that renders. A long episode is sped up by skipping steps."""

    def __init__(self, make: Callable[[], Any], length: int) -> None:
        super().__init__(make)
        self._stride = math.ceil(length / _MOST_FRAMES)
        self._frames: list[Image.Image] = []

    def reset(self, env: Any, seed: int) -> Any:
        observation = super().reset(env, seed)
        self._shoot(env)
        return observation

    def step(self, stepping: Any, actions: Any, seeds: Any, steps: Any) -> list[Any]:
        columns = super().step(stepping, actions, seeds, steps)
        if (steps[0] + 1) % self._stride == 0 and len(self._frames) <= _MOST_FRAMES:
            self._shoot(stepping[0])
        return columns

    def clip(self) -> bytes:
        """An animated WebP, which browsers play with no codec or script."""
        rate = (getattr(self.envs[0], "metadata", None) or {}).get("render_fps") or 10
        frame_ms = int(min(max(1000 * self._stride / rate, 20), 200))
        first, *rest = self._frames
        file = io.BytesIO()
        first.save(file, "WEBP", save_all=True, append_images=rest, duration=frame_ms, quality=70)
        return file.getvalue()

    def _shoot(self, env: Any) -> None:
        try:
            frame = env.render()
            if frame is None:
                raise ValueError("render() returned None")
            image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
        except Exception as error:
            raise EnvError(f"the env does not render RGB arrays ({summarize(error)}).") from error
        zoom = math.ceil(_SHORTEST_SIDE / max(image.size))
        image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        self._frames.append(image)
