"""The solvers and guidance, against closed forms."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from gaussian_network import CLASS_MEANS, DEVIATION, SHAPE, build_gaussian_network, compute_path_deviation
from helpers import compute_mixture_velocity
from scipy import optimize, stats

import biflow
import mixflow
import sample
from sample import VelocityField, guided, solve_ode, solve_sde
from support.cli import UserError
from support.solvers import RUNGE_KUTTA, make_adams_grid, make_time_grid

X0 = torch.linspace(-2, 2, 8, dtype=torch.float64)
# In one dimension a flow is monotonic, so it maps each quantile of the noise to the same quantile of the data.
X1 = torch.tensor(
    [
        optimize.brentq(lambda x, q=q: stats.norm.cdf(x, [-1, 2], 0.5).mean() - q, -9, 9, xtol=1e-14)
        for q in stats.norm.cdf(X0)
    ],
    dtype=torch.float64,
)
CLASSES = [0, 7]
MEANS = CLASS_MEANS[CLASSES].view(-1, 1, 1, 1)
NOISE = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))


def compute_error(x):
    return float((x - X1).abs().mean())


def build_recording_field(function=compute_mixture_velocity, jump_times=(), is_singular_at_end=False):
    """Return a field, and the list that it appends the time of each evaluation to."""
    times = []

    def record_time(t, x):
        times.append(t)
        return function(t, x)

    return VelocityField(record_time, jump_times, is_singular_at_end), times


def sample_latents(net, **options):
    return sample.draw(net, CLASSES, noise=NOISE, output_type="latent", **options)


@pytest.mark.parametrize(
    "method, order", [("euler", 1), ("midpoint", 2), ("heun", 2), ("heun3", 3), ("rk4", 4), ("adams", 3)]
)
@pytest.mark.parametrize("shift", [1, 3])
def test_fixed_step_solvers_converge_at_their_order(method, order, shift):
    coarse, fine = (compute_error(solve_ode(compute_mixture_velocity, X0, method, n, shift)) for n in (100, 200))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.3)


@pytest.mark.parametrize("method", sample.ADAPTIVE)
def test_adaptive_solvers_meet_their_tolerance_and_evaluate_within_the_time_range(method):
    field, times = build_recording_field(jump_times=[0.5])
    loose, tight = (compute_error(solve_ode(field, X0, method, atol=tol, rtol=tol)) for tol in (1e-3, 1e-6))
    assert tight < min(loose, 1e-3) and min(times) == 0 and max(times) <= 1 and 0.5 in np.round(times, 12)
    assert times.count(1) <= 1  # a step past the end would be clamped to 1


@pytest.mark.parametrize("method", [*sample.ADAPTIVE, "adams", *RUNGE_KUTTA])
def test_every_ode_solver_gives_the_models_samples_at_its_defaults(method):
    samples = sample_latents(build_gaussian_network(), sampling_method=method)
    assert (samples - MEANS - DEVIATION * NOISE).square().mean().sqrt() < 2 / 127.5  # two levels of 255


@pytest.mark.parametrize("method", ["dopri5", "heun", "rk4", "adams"])
@pytest.mark.parametrize("flow", ["v", "x", "mix"])
def test_every_flow_reaches_the_data_despite_a_biased_endpoint(method, flow):
    def net(x, t, y, b):
        velocity = compute_mixture_velocity(float(t[0]), x)
        return torch.where(b == 1, x + (1 - t) * velocity + 1e-3, velocity)

    sampler = biflow.build_sampler(net, {"flows": ["mix", "v", "x"]}, flow)
    field = VelocityField(guided(sampler.drift, None), sampler.jump_times, sampler.is_singular_at_end)
    assert compute_error(solve_ode(field, X0, method, 50, rtol=1e-4)) < 0.012  # the bias adds 1e-3·log(1e3)


@pytest.mark.parametrize("method", ["dopri5", "heun", "adams"])
@pytest.mark.parametrize("is_singular_at_end", [False, True])
def test_backwards_recovers_the_noise(method, is_singular_at_end):
    field, times = build_recording_field(jump_times=[0.5], is_singular_at_end=is_singular_at_end)
    torch.testing.assert_close(solve_ode(field, X1, method, 300, 2, rtol=1e-6, backwards=True), X0, atol=2e-3, rtol=0)
    assert times[0] > 0.99 and 0 <= min(times) < 0.01
    assert (max(times) < 1) == (is_singular_at_end or method == "adams")


@pytest.mark.parametrize("method", ["dopri5", "heun", "adams"])
@pytest.mark.parametrize("flow", ["x", "mix"])
@pytest.mark.parametrize("start_time", [0.3, 0.5, 1.0])  # before, at and after tau
def test_start_time_connects_the_path_and_the_data_in_both_directions(method, flow, start_time):
    field = sample.build_velocity_field(build_gaussian_network(), CLASSES, flow=flow)
    x_t, x1 = (t * MEANS + compute_path_deviation(t) * NOISE for t in (start_time, 1))
    for start, expected, backwards in (x_t, x1, False), (x1, x_t, True):
        actual = solve_ode(field, start, method, 60, shift=0.5, rtol=1e-4, start_time=start_time, backwards=backwards)
        torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("options", [{"method": "sde"}, {"steps": 0}, {"start_time": 300}, {"shift": 0}, {"shift": -1}])
def test_solve_ode_rejects_invalid_arguments(options):
    with pytest.raises(UserError):
        solve_ode(compute_mixture_velocity, X0, **{"method": "euler"} | options)


@pytest.mark.parametrize("field", [lambda t, x: x * np.nan, lambda t, x: 1e6 * torch.randn_like(x)])
def test_adaptive_solver_reports_a_non_finite_or_noisy_field(field, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ADAPTIVE_STEPS", 50)
    with pytest.raises(UserError, match="dopri5 failed"):
        solve_ode(field, torch.ones(4))


@pytest.mark.parametrize("method", ["heun", "adams"])
def test_memory_does_not_grow_with_the_step_count(method):
    references = []

    def field(t, x):
        slope = -x
        references.extend(map(weakref.ref, (x, slope)))
        assert sum(reference() is not None for reference in references) < 10
        return slope

    assert solve_ode(field, torch.ones(3), method, 100)[0] == pytest.approx(np.exp(-1), abs=1e-4)


def test_time_shift_is_that_of_sd3():
    sigma = np.linspace(1, 0, 5)
    assert make_time_grid(4, shift=3) == pytest.approx(1 - 3 * sigma / (1 + 2 * sigma))
    sigma = 1 - np.array(make_adams_grid(12))
    assert make_adams_grid(12, shift=3) == pytest.approx(1 - 3 * sigma / (1 + 2 * sigma))


@pytest.mark.parametrize("path_type", ["Linear", "GVP"])
def test_sde_preserves_the_mixtures_moments_with_one_evaluation_per_step(path_type):
    field, times = build_recording_field(lambda t, x: compute_mixture_velocity(t, x, path_type=path_type))
    x0 = torch.randn(20000)
    x = solve_sde(field, x0, lambda: torch.randn(20000), 250, path_type=path_type)
    assert len(times) == 250 and times[-1] == 0.96
    assert [x.mean(), x.var(), x[x > 0.5].mean(), x[x > 0.5].std()] == pytest.approx([0.5, 2.5, 2, 0.5], abs=0.04)
    assert np.corrcoef(x0, x)[0, 1] < 0.7  # an ODE's result would be monotonic in x0


# ---------------------------------------------------------------------------------------------------------------------
# The Adams solver


@pytest.mark.parametrize("jump_times", [(), (-1, 0, 1), (0.5, 0.3, 0.7), (0.5, 0.5, 0.501), (0.001, 0.999)])
def test_adams_takes_n_evaluations_and_integrates_a_piecewise_constant_field_exactly(jump_times):
    inner_jumps = [jump for jump in jump_times if 0 < jump < 1]

    def count_later_jumps(t, x):  # compared in float32, as biflow_drift compares t with tau
        return torch.full_like(x, 1 + sum(np.float32(t) <= np.float32(jump) for jump in inner_jumps))

    for case in itertools.product((1, 2, 3, 5, 12), (0, 0.5, 0.999), (0.01, 1, 3, 100), (False, True)):
        step_count, start_time, shift, backwards = case
        field, times = build_recording_field(count_later_jumps, jump_times)
        x = solve_ode(field, 0 * X0, "adams", step_count, shift, start_time=start_time, backwards=backwards)
        assert len(times) == step_count and start_time <= min(times) and max(times) < 1, case
        if step_count > len({jump for jump in inner_jumps if jump > start_time}):  # one step for each segment
            integral = 1 - start_time + sum(max(0, jump - start_time) for jump in inner_jumps)
            assert x[0] == pytest.approx(-integral if backwards else integral, abs=1e-5), case


def test_adams_retains_its_order_across_a_jump():
    field, _ = build_recording_field(lambda t, x: x if t <= 0.4 else -2 * x, jump_times=[0.4])
    expected = np.exp(0.4 - 2 * 0.6)
    errors = [abs(float(solve_ode(field, X0, "adams", n)[-1] / X0[-1]) - expected) for n in (50, 100)]
    assert errors[1] < min(1e-5, errors[0] / 6)


def test_adams_is_more_accurate_than_euler_and_heun_at_equal_cost():
    step_counts = {"adams": 24, "euler": 24, "heun": 12}
    errors = [compute_error(solve_ode(compute_mixture_velocity, X0, *item)) for item in step_counts.items()]
    assert errors[0] < min(errors[1:]) / 2


@pytest.mark.parametrize("flow", ["v", "x", "mix"])
@pytest.mark.parametrize("time_shift", [0.5, 1, 3])
def test_adams_is_within_one_level_in_24_evaluations_for_every_flow(flow, time_shift):
    net, evaluations = build_gaussian_network(), []
    net.register_forward_hook(lambda *_: evaluations.append(None))
    samples = sample_latents(net, sampling_method="adams", num_sampling_steps=24, flow=flow, time_shift=time_shift)
    assert len(evaluations) == 24 and (samples - MEANS - DEVIATION * NOISE).square().mean().sqrt() < 1 / 127.5


def test_adams_follows_the_lead_of_mixflow():
    def net(x, t, y):
        return t * x

    sampler = mixflow.build_sampler(net, {"lead": 0.4}, catch_up=True)
    field = VelocityField(guided(sampler.drift, None), sampler.jump_times, final_step=sampler.final_step)
    expected = X0 * np.exp(0.6 / 2 + 0.4)  # the time label rises to 1 at t = 0.6, and stays there
    torch.testing.assert_close(solve_ode(field, X0, "adams", 24), expected, atol=0, rtol=2e-3)


def test_adams_solves_each_sample_independently_of_its_batch():
    batch = solve_ode(compute_mixture_velocity, X0, "adams", 6)
    torch.testing.assert_close(
        batch, torch.cat([solve_ode(compute_mixture_velocity, x, "adams", 6) for x in X0[:, None]])
    )


def test_adams_keeps_a_float32_state_with_bf16_slopes():
    x = solve_ode(lambda t, x: compute_mixture_velocity(t, x).bfloat16(), X0.float(), "adams", 250)
    assert x.dtype == torch.float32 and compute_error(x) < 1e-3  # bf16's spacing at 2 is 0.016


@pytest.mark.parametrize("method", ["adams", "heun", "sde"])
def test_fixed_step_solvers_never_synchronize_with_the_device(method):
    """A meta tensor has no values, so reading one on the host raises an exception."""
    x, y = NOISE.to("meta"), torch.tensor(CLASSES, device="meta")
    net = build_gaussian_network().to("meta")
    lag = {"lead": 0.2, "grain": 0.1, "path_type": "Linear"}
    for sampler in biflow.build_sampler(net, net.flags), mixflow.build_sampler(net, lag, catch_up=True):
        function = guided(sampler.drift, y, 2, null=10, channels=2, interval=(0.3, 0.8))
        field = VelocityField(function, [*sampler.jump_times, 0.3, 0.8], sampler.is_singular_at_end, sampler.final_step)
        result = solve_sde(field, x, lambda: x, 4) if method == "sde" else solve_ode(field, x, method, 6)
        assert result.is_meta and result.shape == x.shape


# ---------------------------------------------------------------------------------------------------------------------
# Guidance


def test_guidance_extrapolates_and_doubles_the_batch_only_where_it_applies():
    batch_sizes, x, y = [], torch.zeros(2, 4), torch.tensor([1, 2])

    def drift(x, t, y):
        batch_sizes.append(len(x))
        return y[:, None].float().expand_as(x)

    assert guided(drift, y, 3, null=7)(0.5, x).tolist() == [[7 + 3 * -6] * 4, [7 + 3 * -5] * 4]
    assert guided(drift, y, 3, null=7, channels=3)(0.5, x)[0].tolist() == [-11, -11, -11, 1]
    assert guided(drift, y, 1, null=7)(0.5, x)[0].tolist() == [1] * 4
    assert [guided(drift, y, 3, 7, interval=(0.3, 1))(t, x)[0, 0] for t in (0.2, 0.3)] == [1, -11]
    assert guided(drift, y, 3, weak=lambda x, t, y: x + 0.5)(0.5, x)[0, 0] == 0.5 + 3 * 0.5
    assert batch_sizes == [4, 4, 2, 2, 4, 2]
    with pytest.raises(ValueError, match="null"):
        guided(drift, y, 3)


@pytest.mark.parametrize(
    "options", [{"rtol": 1e-5}, {"sampling_method": "adams", "num_sampling_steps": 40}], ids=["dopri5", "adams"]
)
@pytest.mark.parametrize("interval", [(0, 1), (0.3, 0.7), (0.5, 1)])
def test_guidance_in_an_interval_has_its_closed_form(options, interval):
    """With s(t) the path's deviation, d(x / s) = mean·d(t / s), and guidance multiplies the mean by its scale."""
    start, end = (t / compute_path_deviation(t) for t in interval)
    expected = MEANS + DEVIATION * (NOISE + (3 - 1) * MEANS * (end - start))
    actual = sample_latents(build_gaussian_network(), cfg_scale=3, cfg_interval=interval, **options)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("guide_flows", [["mix", "v", "x"], ["v"]])
def test_autoguidance_has_its_closed_form(guide_flows):
    guide = build_gaussian_network(guide_flows)
    guide.means.data /= 2
    actual = sample_latents(build_gaussian_network(), guide=guide, cfg_scale=3, rtol=1e-5)
    torch.testing.assert_close(actual, MEANS / 2 + 3 * MEANS / 2 + DEVIATION * NOISE, atol=1e-3, rtol=0)


def test_a_guide_of_x_flow_alone_can_guide_only_x_flow():
    net, guide = build_gaussian_network(), build_gaussian_network(["x"])
    with pytest.raises(UserError, match="only guide X-flow"):
        sample_latents(net, guide=guide, cfg_scale=3)
    torch.testing.assert_close(sample_latents(net, guide=guide, cfg_scale=3, flow="x"), sample_latents(net, flow="x"))


def test_an_option_that_has_no_effect_on_the_network_has_none_on_its_guide():
    net, guide = build_gaussian_network(["v"]), build_gaussian_network()
    guide.register_forward_hook(lambda _, inputs, output: output + inputs[3].view(-1, 1, 1, 1))  # its modes disagree
    options = {"guide": guide, "cfg_scale": 3, "sampling_method": "euler", "num_sampling_steps": 8}
    assert torch.equal(sample_latents(net, tau=0.1, **options), sample_latents(net, **options))
