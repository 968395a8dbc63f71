"""Statistics over seeds, and ratios of means, with 95% confidence intervals."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from jopprl.utils import validation

_STATISTIC_NAMES = "mean", "median", "iqm"
_RESAMPLE_COUNT = 2000


class Interval(NamedTuple):
    """A `mean`, and the `half_width` of its 95% confidence interval. Both are scalars, or arrays of one shape."""

    mean: Any
    half_width: Any

    @property
    def low(self) -> Any:
        return self.mean - self.half_width

    @property
    def high(self) -> Any:
        return self.mean + self.half_width


def compute_interval(samples: ArrayLike, axis: int = -1) -> Interval:
    """Return the mean along `axis` with its 95% Student's t interval, in float64.

    NaN marks a missing run, and is excluded. A single sample gives a half-width of NaN.

    >>> from jopprl.utils.intervals import compute_interval
    >>> [round(float(x), 2) for x in compute_interval([1, 2, 3])]
    [2.0, 2.48]
    """
    samples = np.asarray(samples, float)
    count = np.sum(~np.isnan(samples), axis)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(samples, axis) / count
        variance = np.nansum((samples - np.expand_dims(mean, axis)) ** 2, axis) / (count - 1)
        return Interval(mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count))


def compute_ratio_interval(numerator: ArrayLike, denominator: ArrayLike) -> tuple[Any, Any, Any]:
    """Return the ratio of the means of paired samples [..., seeds], and the bounds of its 95% interval.

    This is Fieller's interval: the set of r for which the interval of `numerator - r * denominator` contains 0. It
    excludes 1 exactly when the paired difference is significant, and is unbounded when the interval of
    `denominator` contains 0.
    """
    denominator = np.asarray(denominator, float)
    denominator_interval = compute_interval(denominator)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = compute_interval(numerator).mean / denominator_interval.mean
        residuals = numerator - np.expand_dims(ratio, -1) * denominator
        # The polarization identity gives the covariance, in units of a squared half-width.
        sum_variance = compute_interval(residuals + denominator).half_width ** 2
        difference_variance = compute_interval(residuals - denominator).half_width ** 2
        covariance = (sum_variance - difference_variance) / 4
        # The bounds are the roots of a quadratic in `ratio - r`.
        leading_coefficient = denominator_interval.mean**2 - denominator_interval.half_width**2
        discriminant = covariance**2 + leading_coefficient * compute_interval(residuals).half_width ** 2
        low = ratio - (covariance + np.sqrt(discriminant)) / leading_coefficient
        high = ratio - (covariance - np.sqrt(discriminant)) / leading_coefficient
    is_unbounded = leading_coefficient <= 0
    return ratio, np.where(is_unbounded, -np.inf, low), np.where(is_unbounded, np.inf, high)


class Estimate(NamedTuple):
    """A statistic over seeds, and the bounds of its 95% interval. All are scalars, or arrays of one shape."""

    centre: Any
    low: Any
    high: Any


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A reduction of samples [..., seeds] over their last axis. NaN samples are excluded.

    Attributes:
        name: "mean", "median", or "iqm" for the interquartile mean.
        bootstrap: Whether the interval is a bootstrap interval. Only the mean has an alternative, Student's t.
    """

    name: str = "mean"
    bootstrap: bool = False

    def __post_init__(self) -> None:
        if self.name not in _STATISTIC_NAMES:
            raise validation.make_unknown_name_error("statistic", self.name, _STATISTIC_NAMES)
        bootstrap = validation.check_boolean("bootstrap", self.bootstrap)
        object.__setattr__(self, "bootstrap", bootstrap or self.name != "mean")

    def compute_value(self, samples: ArrayLike) -> np.ndarray:
        """Return the statistic [...]. In the interquartile mean, a sample on a quartile has a fractional weight."""
        samples = np.asarray(samples, float)
        count = (~np.isnan(samples)).sum(axis=-1, keepdims=True)
        if self.name == "mean":
            has_nan = count.min(initial=1) < samples.shape[-1]
            return compute_interval(samples).mean if has_nan else samples.mean(axis=-1)

        # Both are trimmed means. A sorted sample's weight is the overlap of [rank, rank + 1] with the kept range.
        trim_count = count / 4 if self.name == "iqm" else (count - 1) / 2
        ranks = np.arange(samples.shape[-1])
        overlaps = np.minimum(ranks + 1, count - trim_count) - np.maximum(ranks, trim_count)
        weights = np.clip(overlaps, 0, None) * (ranks < count)
        with np.errstate(invalid="ignore"):
            return (np.where(weights > 0, np.sort(samples), 0) * weights).sum(axis=-1) / weights.sum(axis=-1)

    def compute_resampled_values(self, samples: ArrayLike) -> np.ndarray:
        """Return the statistic of each bootstrap resample, as [..., resamples].

        Rows with the same seeds use the same resample indices, so paired samples stay paired.
        """
        samples = np.asarray(samples, float)
        statistics = []
        for row in samples.reshape(-1, samples.shape[-1]):
            valid_samples = row[~np.isnan(row)]
            if len(valid_samples) > 1:
                statistics.append(self.compute_value(valid_samples[_draw_resample_indices(len(valid_samples))]))
            else:
                statistics.append(np.full(_RESAMPLE_COUNT, np.nan))
        return np.reshape(statistics, (*samples.shape[:-1], _RESAMPLE_COUNT))

    def compute_estimate(self, samples: ArrayLike) -> Estimate:
        """Return the statistic with its interval. If no sample is negative, neither is the lower bound."""
        if self.bootstrap:
            return compute_percentile_interval(self.compute_value(samples), self.compute_resampled_values(samples))
        interval = compute_interval(samples)
        has_negative_sample = (np.asarray(samples) < 0).any(axis=-1)
        low = np.where(has_negative_sample, interval.low, np.maximum(interval.low, 0))
        return Estimate(interval.mean, low, interval.high)


def compute_percentile_interval(point_estimate: ArrayLike, resampled: np.ndarray) -> Estimate:
    """Return `point_estimate` [...] with the bootstrap percentile interval of `resampled` [..., resamples]."""
    low, high = np.quantile(resampled, [0.025, 0.975], axis=-1, method="nearest")
    return Estimate(point_estimate, low, high)


@functools.lru_cache(maxsize=4)
def _draw_resample_indices(seed_count: int) -> np.ndarray:
    """Return indices [resamples, seed_count], which are the same in every call."""
    return np.random.default_rng(0).integers(seed_count, size=(_RESAMPLE_COUNT, seed_count))
