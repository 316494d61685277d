"""How a method describes its sampler, and the fixed-step solvers, which sample.py and the previews share."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from support.cli import UserError

Drift = Callable[[Tensor, Tensor, Any], Tensor]  # (x, t, y) -> dx/dt
Field = Callable[[float, Tensor], Tensor]  # (t, x) -> dx/dt, with the condition and the guidance inside
Noise = Callable[[], Tensor]  # each call returns the batch's next standard normal sample

RUNGE_KUTTA: dict[str, list[list[float]]] = {  # each stage's weights on the earlier slopes, then those of the step
    "euler": [[1]],
    "midpoint": [[1 / 2], [0, 1]],
    "heun": [[1], [1 / 2, 1 / 2]],
    "heun2": [[1], [1 / 2, 1 / 2]],
    "heun3": [[1 / 3], [0, 2 / 3], [1 / 4, 0, 3 / 4]],
    "rk4": [[1 / 3], [-1 / 3, 1], [1, -1, 1], [1 / 8, 3 / 8, 3 / 8, 1 / 8]],
}


@dataclass(frozen=True)
class Sampler:
    """What a method's build_sampler(net, config, **its sampling flags) returns."""

    drift: Drift
    settings: dict[str, Any] = field(default_factory=dict)  # the options that took effect, for the protocol
    jump_times: Sequence[float] = ()  # where the drift is discontinuous
    is_singular_at_end: bool = False  # the drift must not be evaluated at t = 1
    final_step: Callable[[Field, Tensor], Tensor] | None = None  # applied to the solver's result
    solve: Callable[[Field, Tensor, Noise], Tensor] | None = None  # replaces the solver


def resolve_sampler(method: Mapping[str, Any], net: Any, config: Mapping[str, Any], /, **options: Any) -> Sampler:
    """Return the sampler of a method file, given as its namespace: its compute_drift, or else its build_sampler."""
    if "compute_drift" in method:  # it may divide by 1 - t, as endpoint prediction does
        return Sampler(partial(method["compute_drift"], net), is_singular_at_end=True)
    if "build_sampler" not in method:
        raise UserError("--method must define compute_drift(net, x, t, y)")
    keys = list(inspect.signature(method["build_sampler"]).parameters)[2:]
    return method["build_sampler"](net, config, **{key: options[key] for key in keys if key in options})


def shift_time(t: Any, shift: float) -> Any:
    """SD3's time shift, with noise at 0. A `shift` above 1 moves times towards the noise."""
    return t / (shift - (shift - 1) * t)


def make_time_grid(step_count: int, shift: float = 1.0, start: float = 0.0, end: float = 1.0) -> list[float]:
    return [start + (end - start) * shift_time(index / step_count, shift) for index in range(step_count)] + [end]


def integrate_runge_kutta(field: Field, x: Tensor, grid: Sequence[float], method: str) -> Tensor:
    """Times are Python floats, so the host never synchronizes with the device."""
    *stages, step_weights = RUNGE_KUTTA[method]

    def advance(weights: list[float]) -> Tensor:
        return x + dt * sum(weight * slope for weight, slope in zip(weights, slopes, strict=True))

    for t, next_t in pairwise(grid):
        dt = next_t - t
        slopes = [field(t, x)]
        for weights in stages:
            slopes.append(field(next_t if sum(weights) == 1 else t + dt * sum(weights), advance(weights)))
        x = advance(step_weights)
    return x


# ---------------------------------------------------------------------------------------------------------------------
# The Adams solver. To paste it, take the rest of this file: it needs only torch and the standard library.


def compute_adams_weights(times: Sequence[float], start: float, end: float) -> list[float]:
    """Return the weight of each time's slope in the mean, over [start, end], of the polynomial through the slopes."""
    # Two-point Gauss-Legendre quadrature of each Lagrange basis polynomial, which is exact up to a cubic.
    nodes = [(start + end) / 2 + sign * (end - start) / 12**0.5 for sign in (-1, 1)]
    return [sum(math.prod((node - s) / (t - s) for s in times if s != t) for node in nodes) / 2 for t in times]


def take_adams_step(x: Tensor, history: list[tuple[float, Tensor]], start: float, end: float, order: int) -> Tensor:
    """Step x from `start` to `end` by the newest `order` slopes. A step shorter than 1/6 blends in one more."""
    times, slopes = zip(*history, strict=True)
    low_order = [*compute_adams_weights(times[:order], start, end), 0.0]
    high_order = compute_adams_weights(times[: order + 1], start, end)
    blend = max(0.0, 1 - 6 * abs(end - start))
    for slope, low, high in zip(slopes, low_order, high_order, strict=False):
        x = x.add(slope, alpha=((1 - blend) * low + blend * high) * (end - start))
    return x


def integrate_adams(
    field: Callable[[float, Tensor], Tensor], x: Tensor, grid: Sequence[float], jump_times: Sequence[float] = ()
) -> Tensor:
    """Integrate dx/dt = field(t, x) over `grid`, ascending or descending, in len(grid) - 1 evaluations.

    Adams-Bashforth predicts each step, and the next slope corrects it by Adams-Moulton at no extra evaluation.
    `x` is float32 or float64 with the shape (B, ...), and its samples are independent. `jump_times` are the
    discontinuities of `field`, where the slope history is discarded. `field` is never evaluated at t = 1.
    """
    history: list[tuple[float, Tensor]] = []  # (time, slope), newest first
    corrected, time = x, grid[0]  # `time` is where the last slope was evaluated
    for t, next_t in pairwise(grid):
        is_at_jump = any(abs(t - jump) < 1e-6 for jump in jump_times)
        has_crossed_jump = any((time - jump) * (t - jump) < 0 for jump in jump_times)
        time = t + math.copysign(2e-6, next_t - t) if is_at_jump else t  # past the jump, in float32 too
        slope = field(min(time if t < 1 else (t + next_t) / 2, 1 - 1e-6), x).to(x.dtype)

        if not history or is_at_jump or has_crossed_jump:  # start, or start again, with an Euler step
            history, corrected = [(t, slope)], x
            x = take_adams_step(x, history, t, next_t, order=1)
            continue
        previous_t, previous_slope = history[0]
        history = [(t, slope), *history[:3]]
        corrected = take_adams_step(corrected, history, previous_t, t, order=3)  # the previous step, again
        predicted = take_adams_step(corrected, history, t, next_t, order=2)

        # The limiter: a sample whose slope changes abruptly, as under strong guidance, tends to Euler's step.
        size, change = (v.reshape(len(x), -1).square().sum(1) for v in (slope, slope - previous_slope))
        euler_weight = (change / (size + change + 1e-30)).reshape(-1, *[1] * (x.ndim - 1))
        x = predicted.lerp(corrected.add(slope, alpha=next_t - t), euler_weight)
    return x


def make_adams_grid(
    step_count: int,
    start_time: float = 0.0,
    end_time: float = 1.0,
    shift: float = 1.0,
    jump_times: Sequence[float] = (),
) -> list[float]:
    """Return `step_count` + 1 times from `start_time` to `end_time`, which are in [0, 1] and in either order.

    On [0, 1] without jumps, the times are a sine warp of a uniform grid: the steps at both ends are about a fifth as
    long as those at t = 0.5. The `jump_times` inside the range are grid points, with shorter steps on both sides,
    unless `step_count` is less than the number of segments. SD3's `shift`, if above 1, moves times towards t = 0.
    """

    def warp_time(u: float) -> float:
        return (1 + math.sin(1.4 * (2 * u - 1)) / math.sin(1.4)) / 2

    def unwarp_time(t: float) -> float:
        return (1 + math.asin((2 * t - 1) * math.sin(1.4)) / 1.4) / 2

    jumps = sorted({t for t in jump_times if (t - start_time) * (t - end_time) < 0}, reverse=end_time < start_time)
    segment_ends = [*jumps, end_time] if len(jumps) < step_count else [end_time]
    grid = [start_time]
    for index, segment_end in enumerate(segment_ends, 1):
        start, end, final = (shift * t / (1 + (shift - 1) * t) for t in (grid[-1], segment_end, end_time))  # unshifted
        offset, span = unwarp_time(start), unwarp_time(end) - unwarp_time(start)
        remaining = step_count + 1 - len(grid)
        count = remaining if end == final else round(remaining * span / (unwarp_time(final) - offset))
        count = min(max(count, 1), remaining - (len(segment_ends) - index))  # at least one step per segment
        for step in range(1, count):  # the mean of the warp of [0, 1] and the warp of this segment
            t = (warp_time(offset + span * step / count) + start + (end - start) * warp_time(step / count)) / 2
            grid.append(t / (shift - (shift - 1) * t))
        grid.append(segment_end)
    return grid
