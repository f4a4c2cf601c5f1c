"""Atari wrappers end an episode at each lost life, to help training. A score is a game's."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from policyserve.verification.helper.envs.insides import GAME_OVER_FLAGS


def joined(env: Any) -> Any:
    """The env itself, unless a lost life ends its episodes."""
    for layer in _wrappers(env):
        flag = next((name for name in GAME_OVER_FLAGS if name in vars(layer)), None)
        if flag:
            return WholeGame(env, layer, flag)
        if vars(layer).get("terminal_on_life_loss"):  # Gymnasium's, whose reset starts a new game
            layer.terminal_on_life_loss = False
            return WholeGame(env)
    return env


def has_lives(env: Any) -> bool:
    names = (*GAME_OVER_FLAGS, "terminal_on_life_loss")
    return any(name in vars(layer) for layer in _wrappers(env) for name in names)


class WholeGame(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Resets between lives as training did, since that presses FIRE and refills the frames."""

    def __init__(self, env: Any, lives: Any = None, flag: str = "") -> None:
        super().__init__(env)
        self._lives, self._flag = lives, flag
        if lives is not None:
            self._game = lives.env = _GameScore(lives.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self._lives is not None:
            setattr(self._lives, self._flag, True)  # or a game that was cut short would go on
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and not truncated and self._lives is not None and not self._game.ended:
            before = self._game.score
            self._game.held = True
            observation, info = self.env.reset()
            self._game.held = False
            reward = float(reward) + self._game.score - before
            terminated, truncated = self._game.terminated, self._game.truncated
        return observation, reward, terminated, truncated, info


class _GameScore(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits below the lives, where it also sees the steps that a reset between them takes."""

    score = 0.0
    terminated = truncated = False
    held = False
    """While it is, a new game does not count."""

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if not self.held:
            self.score, self.terminated, self.truncated = 0.0, False, False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not (self.held and self.ended):
            self.score += float(result[1])
            self.terminated, self.truncated = bool(result[2]), bool(result[3])
        return result


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
