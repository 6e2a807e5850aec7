"""95% intervals for means over graphs, from a bootstrap that resamples whole programs."""

import math
from statistics import NormalDist

import numpy as np

from tile_assets._src.utils.numbers import Floats, Ints

_RESAMPLES, _AT_ONCE = 10_000, 250
_T_QUANTILES = {2: 12.7062, 3: 4.3027, 4: 3.1824, 5: 2.7764, 6: 2.5706}
"""The 97.5% quantile of Student's t, for the numbers of programs that are too few to resample."""


def intervals(values: Floats, programs: Ints) -> Floats:
    """Return the low and the high end for each column, or NaN if there is only one program.

    `values` has a row for each graph, and `programs` numbers the graphs' programs from 0. Every
    column gets the same resamples, so an interval of a column of differences is paired.
    """
    graphs = np.bincount(programs)
    if len(graphs) < 2:
        return np.full((2, values.shape[1]), np.nan)
    sums = np.column_stack([np.bincount(programs, column) for column in values.T]).astype(float)
    if len(graphs) in _T_QUANTILES:
        return _t_intervals(sums, graphs)
    # NumPy freezes RandomState's algorithms and not Generator's, and intervals must last.
    random, means = np.random.RandomState(np.random.PCG64(0)), []
    for _ in range(_RESAMPLES // _AT_ONCE):
        drawn = random.randint(len(graphs), size=(_AT_ONCE, len(graphs)))
        means.append(sums[drawn].sum(axis=1) / graphs[drawn].sum(axis=1)[:, None])
    tail = _tail_share(len(graphs))
    return np.quantile(np.concatenate(means), [tail, 1 - tail], axis=0)


def _t_intervals(sums: Floats, graphs: Ints) -> Floats:
    """A resampled mean stays within the observed range, which is too narrow with few programs."""
    count, mean = len(graphs), sums.sum(axis=0) / graphs.sum()
    residuals = sums - graphs[:, None] * mean
    error = np.sqrt((residuals**2).sum(axis=0) * count / (count - 1)) / graphs.sum()
    return np.stack([mean - _T_QUANTILES[count] * error, mean + _T_QUANTILES[count] * error])


def _tail_share(programs: int) -> float:
    """Return the share of resamples to cut off at each end.

    Cutting off 2.5% gives too narrow an interval for few programs. This is Hesterberg's expanded
    percentile interval, which widens it as Student's t widens a normal interval.
    """
    widening = math.sqrt(programs / (programs - 1))
    return NormalDist().cdf(-widening * _t_quantile(programs - 1))


def _t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by Fisher's series in the normal quantile."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))
