"""Batteries at several sites, whose observations have cycles, weather, spikes and rests."""

import numpy as np
import scipy.signal
from gymnasium.spaces import Box

from policyserve.decisions.fields import fields_of
from policyserve.decisions.report.buckets import SECOND, Buckets
from policyserve.decisions.report.drift import find_drift
from policyserve.decisions.report.windows import Windows, summed

NAMES = ["load", "price", "solar", "charge", "error", "volts", "hour", "outside", "forecast"]
NAMES += ["rain", "alarm", "capacity"]
SPACE = Box(-np.inf, np.inf, (len(NAMES),), np.float32)
SENSORS = range(6)
"""The fields that change all through every day."""
FAULTS = {
    "grew 1000 times": lambda values: values * 1000,
    "grew 10 times": lambda values: values * 10,
    "grew slowly to 20 times": lambda values: values * np.linspace(1, 20, len(values)),
    "shrank 1000 times": lambda values: values / 1000,
    "stuck": lambda values: np.full_like(values, values[0]),
    "stuck at 0": np.zeros_like,
}


def steady(rng, sites=20, days=14, steps=96):
    """(sites, days * steps, fields). Sites differ ninefold in size, and by 3 hours in time."""
    shape = sites, days * steps
    hour = (np.arange(days * steps) * 24 / steps + rng.integers(0, 4, (sites, 1))) % 24
    wave, size = np.sin((hour - 6) * np.pi / 12), 3 ** rng.uniform(-1, 1, (sites, 1))

    def daily(values):
        return np.repeat(values, steps, axis=-1)

    def wandering(memory):
        noise = rng.normal(size=(sites, shape[1] + 2000)) * np.sqrt(1 - memory**2)
        return scipy.signal.lfilter([1], [1, -memory], noise)[:, 2000:]

    weekend = daily((np.arange(days) + rng.integers(7)) % 7 >= 5)
    clouds = daily(rng.uniform(0.3, 1, days) * rng.uniform(0.6, 1, (sites, days)))
    spikes = 1 + 20 * (rng.random(shape[1]) < 0.003)
    fields = [
        size * (3 + 2 * wave) * (1 - 0.4 * weekend) * rng.lognormal(0, 0.2, shape),
        (80 + 30 * wave) * daily(rng.lognormal(0, 0.25, days)) * spikes + rng.normal(0, 5, shape),
        size * np.maximum(wave, 0) * clouds * rng.uniform(4, 5, shape),
        (0.5 + 0.5 * wave + 0.15 * wandering(0.95)).clip(0, 1),
        rng.standard_t(4, shape),
        230 + 2 * wandering(0.8),
        hour,
        4 + 4 * wave + 5 * wandering(1 - 0.3 / steps),
        daily(rng.normal(size=(sites, days))),
        daily(rng.random((sites, days)) < 0.5) * rng.exponential(2, shape),
        rng.random(shape) < 1 / steps,
        np.broadcast_to(10 * size, shape),
    ]
    return np.stack(fields, axis=-1).astype(np.float32)


def moments_of_training(rng):
    seen = steady(rng, sites=40, days=7).reshape(-1, len(NAMES))
    both = zip(seen.mean(axis=0, dtype=float), seen.std(axis=0, dtype=float), strict=True)
    return dict(zip((it.name for it in fields_of(SPACE)), both, strict=True))


def drift_in(seen, step_s=900, steps=96, moments=None):
    """What the report would find in a log of these, without writing one."""
    sites, length, _ = seen.shape
    buckets, step = Buckets(), np.tile(np.arange(length), sites)
    values = seen.reshape(sites * length, -1).astype(float)
    times = (step * step_s * SECOND).astype(np.int64)
    buckets.add(
        np.repeat(np.arange(sites), length), times, summed(values, step % steps == 0), values
    )
    groups = {site: Windows(cells, buckets.width) for site, cells in buckets.cells.by_group()}
    return find_drift(groups, fields_of(SPACE), moments or {})


def catches(rng, fault, moments=None, sites=20, days=14, step_s=900):
    """By how many steps a fault at one site is misdated, or None if it is not named."""
    seen = steady(rng, sites, days)
    site, field = rng.integers(sites), rng.choice(SENSORS)
    onset = rng.integers(days * 48, (days - 2) * 96)
    seen[site, onset:, field] = FAULTS[fault](seen[site, onset:, field])
    found = drift_in(seen, step_s, moments=moments)
    named = [it for it in found if (it.group, it.column) == (site, field)]
    return abs(named[0].since / SECOND / step_s - onset) if named else None
