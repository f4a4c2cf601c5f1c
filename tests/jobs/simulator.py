"""Envs that need no library, and a program that serves them. Usage: simulator.py [KIND [PORT]]"""

import json
import os
import random
import socket
import subprocess
import sys
import time


class Drift:
    """Its observations suit the demo's policy, and are exact in float32."""

    def __init__(self, config):
        self.config = config

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps, self.place = seed, 0, 0
        self.dice = random.Random(seed)
        self.length = self.dice.randint(4, 12)
        return self.observe(), {}

    def observe(self):
        return [self.place / 64, *(self.dice.randint(-16, 16) / 128 for _ in range(3))]

    def step(self, action):
        self.steps, self.place = self.steps + 1, self.place + 2 * action - 1
        reward = self.config.get("gain", 1) * (action + self.dice.randint(0, 3))
        return self.observe(), reward, self.steps == self.length, False, {"away": abs(self.place)}


class Pair:
    """Two agents take turns."""

    possible_agents = ("left", "right")

    def __init__(self, config):
        self.drift, self.agents = Drift(config), config.get("agents", self.possible_agents)

    def reset(self, *, seed=None, options=None):
        return {self.agents[0]: self.drift.reset(seed=seed)[0]}, {}

    def step(self, actions):
        ((agent, action),) = actions.items()
        observation, reward, ended, _, info = self.drift.step(action)
        seen = {self.agents[self.drift.steps % 2]: observation}
        return seen, {agent: reward}, {"__all__": ended}, {"__all__": False}, {agent: info}


def misbehave(how, write):
    """Gives fields to put into the answer."""
    print("x" * 100_000, f"about to {how}", sep="\n", file=sys.stderr, flush=True)
    if how == "exit":
        os._exit(7)
    if how == "hang":
        time.sleep(600)
    if how == "chatter":
        write("Loading level 2\n")
    while how == "endless":
        write("[" * 2**20)
    return {
        "shape": {"observation": [0, 0]},
        "nan": {"observation": [float("nan")] * 4},
        "flag": {"terminated": "false"},
        "reward": {"reward": None},
        "error": {"error": "the licence ran out"},
    }.get(how, {})


def serve(kind, lines, write):
    own_sequence = random.Random(0)
    for line in lines:
        message = json.loads(line)
        if "reset" in message:
            config, seed, steps = message["reset"]["config"], message["reset"]["seed"], 0
            env = (Pair if kind == "pair" else Drift)(config)
            seed = own_sequence.getrandbits(32) if kind == "unseedable" else seed
            answer = {"observation": env.reset(seed=seed)[0], **config.get("declares", {})}
        else:
            names = ("observation", "reward", "terminated", "truncated", "info")
            answer = dict(zip(names, env.step(message["step"]["action"]), strict=True))
            if (seed, steps) == (config.get("bad_seed"), 2) and not os.environ.get("MENDED"):
                answer |= misbehave(config["how"], write)
            steps += 1
            answer["reward"] = 9 if os.environ.get("EDITED") else answer["reward"]
        time.sleep(random.random() * float(os.environ.get("JITTER", 0)))
        write(json.dumps(answer) + "\n")
        if kind == "spacious":
            time.sleep(0.005)
            write("\n")
        if "step" in message and answer["terminated"] and seed == config.get("repeats_in"):
            time.sleep(0.01)
            write(json.dumps(answer) + "\n")


def main(kind="drift", port=None):
    if folder := os.environ.get("PIDS"):
        child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
        for pid in (os.getpid(), child.pid):
            open(f"{folder}/{pid}", "w").close()
    if port is None:
        ending = "\r\n" if kind == "windows" else "\n"
        sys.stdout.reconfigure(
            encoding="utf-8-sig" if kind == "windows" else "utf-8", newline=ending
        )
        return serve(kind, sys.stdin, lambda text: print(text, end="", flush=True))
    with socket.create_server(("127.0.0.1", int(port))) as server:  # it takes one connection
        print(server.getsockname()[1], flush=True)
        connection = server.accept()[0]
    return serve(kind, connection.makefile(), lambda text: connection.sendall(text.encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
