"""Normal numbers that any rank can draw from any position of a stream, with the same bits on every processor.

torch's sampler varies with the instruction set, and NumPy's calls the C library and may change between releases. This
one turns 32 bits of PCG64 into one number through tables of quantiles, with one float32 product and one sum.
"""

import functools
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

_BINS = 1 << 16
_CHUNK = 1 << 15  # Small enough that the temporaries stay in cache.


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bin's lowest value and its slope, for linear interpolation, and the quantiles of the lower tail."""
    quantile = NormalDist().inv_cdf
    lower = np.array([quantile(edge / _BINS) for edge in range(1, _BINS // 2)])
    edges = np.concatenate([lower[:1], lower, [0.0], -lower[::-1], -lower[:1]])
    slopes = np.diff(edges) / _BINS
    # The two outer bins are unbounded, so their low bits index exact quantiles instead, out to 6.3 sigma.
    tail = np.array([quantile((step + 0.5) / _BINS**2) for step in range(_BINS)])
    return (edges[:-1] + slopes / 2).astype(np.float32), slopes.astype(np.float32), tail.astype(np.float32)


def standard_normal(stream: int, start: int, count: int) -> Iterator[np.ndarray]:
    """Elements ``start`` to ``start + count`` of a stream, as float32 chunks."""
    bases, slopes, tail = _tables()
    bits = np.random.PCG64(stream)
    bits.advance(start // 2)  # Each 64-bit draw gives two numbers.
    skip = start % 2
    remaining = count + skip
    while remaining > skip:
        size = min(_CHUNK, remaining)
        draws = bits.random_raw((size + 1) // 2).astype("<u8", copy=False)
        words = draws.view("<u4")[skip:size]
        bins = (words >> 16).astype(np.intp)  # The high 16 bits pick a bin, and the low ones a place within it.
        within = words & 0xFFFF
        slope = slopes.take(bins, mode="wrap")
        values = within.view(np.int32).astype(np.float32)
        values *= slope
        values += bases.take(bins, mode="wrap")
        for index in np.flatnonzero(slope == 0):  # The two outer bins.
            values[index] = tail[within[index]] if bins[index] == 0 else -tail[within[index]]
        yield values
        skip, remaining = 0, remaining - size
