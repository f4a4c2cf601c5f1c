"""Drift, in a seeded fleet with daily cycles. `loadtests/drift.py` runs many more of these."""

import numpy as np
import pytest

from decisions import fleets


@pytest.fixture(params=["past", "filter"])
def moments(request):
    return fleets.moments_of_training(np.random.default_rng(0)) if request.param == "filter" else {}


def named(found):
    return [(it.group, fleets.NAMES[it.column], it.kind) for it in found]


@pytest.mark.parametrize(("sites", "days"), [(20, 14), (20, 3), (20, 1), (1, 30)])
def test_steady_traffic_raises_no_alarm(moments, sites, days):
    rng = np.random.default_rng(days)
    for _ in range(3):
        assert named(fleets.drift_in(fleets.steady(rng, sites, days), moments=moments)) == []


@pytest.mark.parametrize("fault", ["grew 1000 times", "shrank 1000 times", "stuck", "stuck at 0"])
def test_a_fault_at_one_site_in_twenty_is_named_and_dated(moments, fault):
    rng = np.random.default_rng(len(fault))
    for _ in range(3):
        assert fleets.catches(rng, fault, moments) < 60  # a night can hide its start


@pytest.mark.parametrize("step_s", [900, 0.01])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [("grew 1000 times", "grew"), ("shrank 1000 times", "shrank"), ("stuck", "stuck")],
)
def test_a_site_that_was_wrong_from_the_start_is_named(moments, fault, kind, step_s):
    seen = fleets.steady(np.random.default_rng(0), days=6)
    seen[4, :, 1] = fleets.FAULTS[fault](seen[4, :, 1])
    found = fleets.drift_in(seen, step_s, moments=moments)
    assert named(found) == [(4, "price", kind)]
    assert (found[0].since, found[0].until) == (0, None)


def test_a_fault_that_was_mended_has_an_end(moments):
    seen = fleets.steady(np.random.default_rng(0), sites=1)
    seen[0, 500:900, 5] += 40
    [found] = fleets.drift_in(seen, moments=moments)
    assert found.kind == "shifted"
    assert np.array([found.since, found.until]) / 900e6 == pytest.approx([500, 900], abs=4)


def test_a_fault_at_every_site_is_named_at_each():
    seen = fleets.steady(np.random.default_rng(0))
    seen[:, 900:, 0] /= 1000
    assert named(fleets.drift_in(seen)) == [(site, "load", "shrank") for site in range(20)]
