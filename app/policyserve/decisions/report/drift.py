"""Find the fields that grew, shrank, shifted or stuck in one group of episodes, such as a site.

A window is held against the filter's statistics where there are any. Otherwise it is held against
the group's own past, and against the other groups, which shows what was wrong from the start.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
import scipy

from policyserve.decisions.fields import Field, Moments
from policyserve.decisions.reading.runs import changes
from policyserve.decisions.report.windows import Windows
from policyserve.nests import Array
from policyserve.policy.drift import DEVIATIONS

Kind = Literal["grew", "shrank", "shifted", "stuck"]
Reference = Literal["filter", "past", "others"]

# Factors, as logarithms. Sites differ from training and from each other more than from their past.
_GROWN, _SHRUNK, _OTHER_UNIT = math.log(3), math.log(10), math.log(100)
_BELOW_TRAINING = 30
_SPREADS = 4
"""Growth must also be this many times what the field varies within a window."""
_FEWEST_OTHERS, _FEWEST_WINDOWS = 4, 4
_TIMES_A_REST = 4
_FEW = 0.25
_LIVELY = 0.25
"""The share of a window's buckets in which a field must change, to count as one that moves."""
_ROUNDING = 1e-6


class Finding(NamedTuple):
    group: int
    column: int
    kind: Kind
    reference: Reference
    since: int
    until: int | None
    """None while it lasts."""
    found: float
    usual: float
    """Both are means. For `grew` and `shrank`, they are of the absolute value."""


class _Odd(NamedTuple):
    kind: Kind
    reference: Reference
    windows: Array
    usual: float

    @property
    def is_beyond_training(self) -> bool:
        """No cycle explains that, since training saw the cycles too."""
        return self.reference == "filter" and self.kind != "shrank"


def find_drift(
    groups: Mapping[int, Windows], fields: list[Field], moments: Moments
) -> list[Finding]:
    groups = {number: windows for number, windows in groups.items() if len(windows)}
    found = []
    for column, field in enumerate(fields if groups else ()):
        judge = _Judge(groups, column, field, moments.get(field.name))
        odd = [(number, it) for number in groups for it in judge.odd(number)]
        # Within one day, what happens everywhere at once may be dusk.
        counts = Counter(it.kind for _, it in odd)
        found += [
            _dated(number, groups[number], column, it)
            for number, it in odd
            if not groups[number].is_part_of_a_day
            or counts[it.kind] <= _FEW * len(groups)
            or it.is_beyond_training
        ]
    return found


class _Judge:
    """Of one field."""

    def __init__(
        self,
        groups: Mapping[int, Windows],
        column: int,
        field: Field,
        moments: tuple[float, float] | None,
    ) -> None:
        self._groups, self._column, self._field, self._moments = groups, column, field, moments
        self._flat = {n: it.low[:, column] == it.high[:, column] for n, it in groups.items()}
        self._pauses = sorted(
            (end - start, number)
            for number, flat in self._flat.items()
            for start, end in _runs(flat)
            if end < len(flat)
        )
        motions = [it.motion[:, column] for it in groups.values()]
        self._lively = sum(it.min() >= _LIVELY for it in motions)
        # A field that is set once a day has one draw in a window, and may be anything by chance.
        self._is_slow = bool(np.median([it.max() for it in motions]) < _LIVELY)
        ends = ({it.low[:, column].min(), it.high[:, column].max()} for it in groups.values())
        self._stops = {end for end, count in Counter(chain(*ends)).items() if count > 1}
        """Such as empty and full, where a field may stay for hours."""
        self._means = {n: it.mean[:, column] for n, it in groups.items()}
        self._sizes = {n: _log(it.size[:, column]) for n, it in groups.items()}
        self._mean_noise, self._size_noise = _noises(self._means), _noises(self._sizes)
        known = [it[~np.isnan(it)] for it in self._sizes.values()]
        levels = np.array([np.median(it) for it in known if len(it)])
        self._peers = None
        if len(levels) > _FEWEST_OTHERS:
            centre = float(np.median(levels))
            spread = 1.5 * float(np.median(np.abs(levels - centre)))
            self._peers = centre, max(_OTHER_UNIT, DEVIATIONS * spread)

    def odd(self, number: int) -> list[_Odd]:
        stuck = list(self._stuck(number))
        if not self._field.is_quantity:
            return stuck
        if self._moments:
            moved = _any(self._against_filter(number, *self._moments))
        else:
            moved = _any(self._against_others(number)) or _any(self._against_past(number))
        if stuck:
            moved = [it for it in moved if not stuck[0].windows[it.windows].all()]
        return stuck + [it for it in moved if not self._may_be_chance(number, it)]

    def _may_be_chance(self, number: int, odd: _Odd) -> bool:
        if odd.is_beyond_training:
            return False
        if self._groups[number].is_part_of_a_day:
            return self._is_slow or 0 in self._stops
        longest = max(end - start for start, end in _runs(odd.windows))
        return self._is_slow and longest < _FEWEST_WINDOWS

    def _stuck(self, number: int) -> Iterator[_Odd]:
        """Some fields rest, as rain does. Those must stand still for much longer than elsewhere."""
        flat, windows = self._flat[number], self._groups[number]
        if not flat.any():
            return
        rest = next((length for length, other in reversed(self._pauses) if other != number), 0)
        start, end = (runs := _runs(flat))[-1]
        rest = max([rest, *(last - first for first, last in runs[:-1])])
        value = windows.low[end - 1, self._column]
        start += int(np.argmax(windows.low[start:end, self._column] == value))
        if end - start <= _TIMES_A_REST * rest or (
            windows.is_part_of_a_day and value in self._stops
        ):
            return
        run = np.isin(np.arange(len(flat)), range(start, end))
        others_move = self._lively >= max(_FEWEST_OTHERS, 0.9 * (len(self._groups) - 1))
        has_moved = start and np.median(windows.motion[:start, self._column]) >= _LIVELY
        if has_moved and (value or others_move or start >= _FEWEST_WINDOWS):
            yield _Odd("stuck", "past", run, float(np.median(self._means[number][:start])))
        elif run.all() and others_move:
            others = [it.mean() for other, it in self._means.items() if other != number]
            yield _Odd("stuck", "others", run, float(np.median(others)))

    def _against_filter(self, number: int, mean: float, deviation: float) -> Iterator[_Odd]:
        windows, usual = self._groups[number], math.hypot(mean, deviation)
        size, reach = windows.size[:, self._column], DEVIATIONS * deviation + _ROUNDING * usual
        reach *= 1 + windows.is_part_of_a_day  # a large site's noon lies far out
        peak = np.maximum(-windows.low[:, self._column], windows.high[:, self._column])
        grew = size > max(abs(mean) + reach, math.exp(_GROWN) * usual)
        shrank = (peak > 0) & (peak < usual / _BELOW_TRAINING) & (usual > _ROUNDING)
        # A field that is often 0 for a whole window is also often near it.
        shrank &= not self._pauses or shrank.sum() > _TIMES_A_REST * self._pauses[-1][0]
        shifted = np.abs(self._means[number] - mean) > reach
        yield _Odd("grew", "filter", grew, usual)
        yield _Odd("shrank", "filter", shrank, usual)
        yield _Odd("shifted", "filter", shifted & (not (grew | shrank).any()), mean)

    def _against_others(self, number: int) -> Iterator[_Odd]:
        """Only for what was so from the start. The past says more about the rest."""
        if self._peers:
            centre, reach = self._peers
            reach = max(reach, DEVIATIONS * self._size_noise[number])
            gaps = self._sizes[number] - centre
            for kind, far in ((_KINDS[sign], sign * gaps > reach) for sign in _KINDS):
                if far[:2].all():
                    yield _Odd(kind, "others", far, math.exp(centre))

    def _against_past(self, number: int) -> Iterator[_Odd]:
        windows, flat = self._groups[number], self._flat[number]
        size, spread = windows.size[:, self._column], windows.spread[:, self._column]
        if np.count_nonzero(some := size > 0) < 2:
            return
        ordinary = math.log1p(_SPREADS * np.median(spread[some] / size[some]))
        least = (_OTHER_UNIT,) * 2 if windows.is_part_of_a_day else (_SHRUNK, max(_GROWN, ordinary))
        noise = self._size_noise[number] * (1 + self._is_slow)
        signs, usual = _departures(self._sizes[number], least, noise, _OTHER_UNIT)
        # What only moved away from 0, as a warm spell does, is left to the test of a shift.
        signs[(signs > 0) & (spread < 2 * np.median(spread[signs == 0]))] = 0
        for sign, kind in _KINDS.items():
            yield _Odd(kind, "past", signs == sign, math.exp(usual))
        reach = DEVIATIONS * float(np.median(spread))
        if reach and not (signs.any() or flat.any() or windows.is_part_of_a_day):
            means, noise = self._means[number], self._mean_noise[number]
            signs, usual = _departures(means, (reach, reach), noise, math.inf)
            yield _Odd("shifted", "past", signs != 0, usual)


_KINDS: dict[int, Kind] = {1: "grew", -1: "shrank"}


def _departures(
    values: Array, least: tuple[float, float], noise: float, plain: float
) -> tuple[Array, float]:
    """Which way each value left those before it, or 0, and what was usual before the first did.

    It must fall or rise by `least`, and by far more than values wander: twice that, if its
    neighbours do not follow. Against a past of one window, only a gap as `plain` as given counts.
    """
    gaps, reach = np.zeros(len(values)), DEVIATIONS * noise
    known = np.flatnonzero(~np.isnan(values))
    if not len(known) or np.ptp(values[known]) <= max(min(least), reach):
        return gaps, 0.0
    past, usual = [values[known[0]]], np.zeros(len(values))
    for place in known[1:]:
        usual[place] = np.median(past)
        gap = values[place] - usual[place]
        if abs(gap) > max(least[int(gap > 0)], reach, plain if len(past) < 2 else 0):
            gaps[place] = gap
        else:
            past.append(values[place])
    for start, end in _runs(gaps != 0):
        if end - start == 1 and abs(gaps[start]) < 2 * reach:
            gaps[start] = 0
    return np.sign(gaps), float(usual[np.argmax(gaps != 0)])


def _noises(series: Mapping[int, Array]) -> dict[int, float]:
    """How far each group's windows wander: as its own do, or as most groups' do if that is more."""
    own, count = {}, 0
    for number, values in series.items():
        steps = np.sort(np.abs(np.diff(values[~np.isnan(values)])))
        steps = steps[: -2 if len(steps) > 5 else -1]  # those may be a fault's start and end
        own[number] = math.sqrt(np.mean(steps**2) / 2) if len(steps) else 0.0
        count += len(steps)
    typical = float(np.median(list(own.values())))
    doubt = scipy.special.stdtrit(max(count, 1), 0.99) / scipy.special.ndtri(0.99)
    return {number: doubt * max(it, typical) for number, it in own.items()}


def _dated(number: int, windows: Windows, column: int, odd: _Odd) -> Finding:
    places = np.flatnonzero(odd.windows)
    first, last = places[0], places[-1]
    by_size = odd.kind in _KINDS.values()
    of_windows = (windows.size if by_size else windows.mean)[:, column]
    if odd.kind == "stuck":
        value = windows.low[first, column]
        is_so = (windows.bucket_low[:, column] == value) & (windows.bucket_high[:, column] == value)
        votes = np.where(is_so, 1, -len(is_so))
    else:
        early = of_windows[places[min(1, len(places) - 1)]]  # the first may be only partly so
        scale = _log if by_size else np.asarray
        usual, found = scale(np.array([odd.usual or _ROUNDING, early]))
        of_buckets = scale((windows.bucket_size if by_size else windows.bucket_mean)[:, column])
        votes = np.nan_to_num(np.sign(of_buckets - (usual + found) / 2) * np.sign(found - usual))
    # It began at the bucket from which on the most are more like the fault than like the reference.
    end, start = windows.ends[first], windows.firsts[last]
    since = end - 1 - int(np.argmax(votes[:end][::-1].cumsum()))
    after = start + 1 + int(np.argmax(votes[start:].cumsum()))
    has_ended = last < len(windows) - 1 and after < len(windows.time)
    until = int(windows.time[max(after, since)]) if has_ended else None
    found = float(np.median(of_windows[places[-3:]]))
    since = int(windows.time[since])
    return Finding(number, column, odd.kind, odd.reference, since, until, found, odd.usual)


def _any(found: Iterator[_Odd]) -> list[_Odd]:
    return [it for it in found if it.windows.any()]


def _log(sizes: Array) -> Array:
    return np.asarray(np.log(np.where(sizes > 0, sizes, np.nan)))


def _runs(flags: Array) -> list[tuple[int, int]]:
    edges = [*np.flatnonzero(changes(flags)).tolist(), len(flags)]
    return [(start, end) for start, end in pairwise(edges) if flags[start]]
