"""The losses, drifts and time distributions against closed forms."""

import inspect
import re
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy import stats

from biflow import TAU, biflow_drift, biflow_loss, predict_both_modes
from mixflow import (
    denoise,
    get_path_coefficients,
    measure_grain,
    measure_lead,
    mixflow_drift,
    mixflow_loss,
    sample_times,
)

SHAPES = [(5,), (5, 3), (5, 2, 7), (5, 3, 4, 4)]


def expand_time(t, x):
    return t.reshape(-1, *[1] * (x.ndim - 1))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("time_weight", [False, True])
def test_biflow_loss_and_gradient(shape, time_weight):
    x0, x1, t = torch.randn(shape), torch.randn(shape), torch.rand(5)
    k = torch.tensor([0.7, -0.4], requires_grad=True)  # the network is k[b] * x
    loss, terms = biflow_loss(lambda x, t, y, b: expand_time(k[b], x) * x, x0, x1, t, None, 2, 3, 0.5, time_weight)
    loss.backward()

    s = expand_time(t, x1).numpy()
    x = (1 - s) * x0.numpy() + s * x1.numpy()
    w = 0.5 + s if time_weight else 1
    v_error, x_error, c_error = 0.7 * x - (x1 - x0).numpy(), -0.4 * x - x1.numpy(), -0.4 * x - x - (1 - s) * 0.7 * x
    expected = {"v": np.mean(v_error**2), "x": np.mean(w * x_error**2), "c": np.mean(c_error**2)}
    assert {key: term.item() for key, term in terms.items()} == pytest.approx(expected, rel=1e-5)
    assert loss.item() == pytest.approx(2 * expected["v"] + 3 * expected["x"] + 0.5 * expected["c"], rel=1e-5)
    gradient = [
        np.mean(4 * v_error * x - c_error * (1 - s) * x),
        np.mean(6 * w * x_error * x + c_error * x),
    ]  # no stop-gradient
    assert k.grad.tolist() == pytest.approx(gradient, rel=1e-4)


@pytest.mark.parametrize(
    "weights, modes", [((1, 1, 0.1), [0, 1]), ((1, 0, 0.1), [0, 1]), ((1, 0, 0), [0]), ((0, 1, 0), [1])]
)
def test_biflow_runs_only_the_modes_it_needs_and_can_double_the_batch(weights, modes):
    calls = []

    def net(x, t, y, b):
        calls.append((y.tolist(), b.tolist()))
        return x * (y + t + b)[:, None]

    batch = torch.randn(2, 3), torch.randn(2, 3), torch.rand(2), torch.tensor([4, 9])
    separate = biflow_loss(net, *batch, *weights)
    torch.testing.assert_close(
        biflow_loss(net, *batch, *weights, both=partial(predict_both_modes, net, False)), separate
    )
    assert calls == [*(([4, 9], [b, b]) for b in modes), ([4, 9] * len(modes), sorted(2 * modes))]


LOSSES = [
    lambda net, x0, x1, t, y, **options: biflow_loss(net, x0, x1, t, y, time_weight=True, **options)[0],
    lambda net, x0, x1, t, y, **options: mixflow_loss(net, x0, x1, t, t / 2, y, **options),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_conditions_may_be_a_dict_or_closed_over(loss):
    x0, x1, text = torch.randn(3, 5, 4)
    t = torch.rand(5)
    expected = loss(lambda x, t, y, b=None: x * y, x0, x1, t, text)
    assert loss(lambda x, t, y, b=None: x * y["text"], x0, x1, t, {"text": text, "name": "a"}) == expected
    assert loss(lambda x, t, y, b=None: x * text, x0, x1, t, None) == expected


@pytest.mark.parametrize("loss", LOSSES)
def test_weight_repeats_samples_or_masks_elements(loss):
    def net(x, t, y, b=0):
        return x.sin() + expand_time(t + b, x)

    x0, x1 = torch.randn(2, 3, 6, 2)
    t = torch.rand(3)
    repeated = [0, 0, 0, 2]
    expected = loss(net, x0[repeated], x1[repeated], t[repeated], None)
    torch.testing.assert_close(loss(net, x0, x1, t, None, weight=torch.tensor([1.5, 0, 0.5])), expected)
    mask = (torch.arange(6) < 4).view(1, 6, 1).expand(3, 6, 1)
    torch.testing.assert_close(loss(net, x0, x1, t, None, weight=mask), loss(net, x0[:, :4], x1[:, :4], t, None))
    assert loss(net, x0, x1, t, None, weight=torch.zeros(3)) == 0


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_network_without_autocast(loss, dtype):
    layer = torch.nn.Linear(4, 4).to(dtype)
    x0, x1 = torch.randn(2, 50, 4).to(dtype)
    t = torch.rand(50)

    def net(x, t, y, b=None):
        assert t.dtype == torch.float32
        return layer(x)

    half_precision_loss = loss(net, x0, x1, t, None, weight=torch.ones(50, dtype=dtype))
    assert half_precision_loss.dtype == torch.float32 and biflow_drift(net, x0, t, None).dtype == dtype
    layer.float()
    assert half_precision_loss.item() == pytest.approx(loss(net, x0.float(), x1.float(), t, None).item(), rel=2e-3)


def load_paste_block(name):
    """Execute the paste block of a method file in an empty namespace, as a user's own file would."""
    source = (ROOT / f"{name}.py").read_text("utf-8")
    namespace = {}
    exec(source.split("# --- paste from here ---")[1].split("# --- to here ---")[0], namespace)
    return namespace


@pytest.mark.parametrize("shape", [(5, 1), (1, 3), (5, 6)])  # the first two would broadcast
@pytest.mark.parametrize(
    "method, tensor_name",
    [("biflow", "x0"), ("biflow", "velocity"), ("biflow", "endpoint"), ("mixflow", "x0"), ("mixflow", "prediction")],
)
def test_pasted_loss_rejects_a_shape_mismatch_and_reports_both_shapes(method, tensor_name, shape):
    def make_tensor(name):
        return torch.zeros(shape if name == tensor_name else (5, 3))

    def net(x, t, y, b=None):
        return make_tensor("prediction" if b is None else "endpoint" if b.any() else "velocity")

    times = [torch.rand(5)] * (2 if method == "mixflow" else 1)
    with pytest.raises(ValueError, match=rf"{tensor_name} .*{re.escape(str(shape))}.*\(5, 3\)"):
        load_paste_block(method)[f"{method}_loss"](net, make_tensor("x0"), make_tensor("x1"), *times, None)


def test_gamma_has_no_default_in_the_paste_block():
    functions = {name: value for name, value in load_paste_block("mixflow").items() if inspect.isfunction(value)}
    parameters = {name: inspect.signature(function).parameters for name, function in functions.items()}
    defaults = {name: by_name["gamma"].default for name, by_name in parameters.items() if "gamma" in by_name}
    assert defaults == dict.fromkeys(["sample_times", "measure_lead"], inspect.Parameter.empty)
    assert "0.8" in functions["sample_times"].__doc__ and "0.2" in functions["sample_times"].__doc__


def test_biflow_drift():
    x, t = torch.randn(4, 3), torch.tensor([0, 0.5, 0.75, 1])

    def net(x, t, y, b):
        return torch.where(b[:, None] == 1, 5.0, -2.0).expand_as(x)

    x_flow = (5 - x) / torch.tensor([[1], [0.5], [0.25], [1e-3]])
    torch.testing.assert_close(biflow_drift(net, x, t, None, TAU["x"]), x_flow)
    assert (biflow_drift(net, x, t, None, TAU["v"]) == -2).all()
    torch.testing.assert_close(biflow_drift(net, x, t, None), torch.cat([x_flow[:2], torch.full((2, 3), -2.0)]))


@pytest.mark.parametrize("gamma", [0.4, 0.8, 1.0])
def test_time_distributions(gamma):
    t, m = sample_times(20000, gamma)
    assert t.dtype == m.dtype == torch.float32
    assert stats.kstest(t, stats.beta(2, 1).cdf).pvalue > 0.01
    assert stats.kstest(m / t, stats.uniform(1 - gamma, gamma).cdf).pvalue > 0.01
    assert abs(np.corrcoef(t, m / t)[0, 1]) < 0.03


def test_ablation_time_distributions():
    t, m = sample_times(20000, 0, t_law="uniform")
    assert torch.equal(t, m) and stats.kstest(t, "uniform").pvalue > 0.01
    t, m = sample_times(20000, 0.8, m_law="uniform")
    assert stats.kstest(m, "uniform").pvalue > 0.01 and abs(np.corrcoef(t, m)[0, 1]) < 0.03


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("path_type, target_at", [("Linear", "m"), ("GVP", "m"), ("GVP", "t")])
def test_mixflow_loss_and_gradient(shape, path_type, target_at):
    x0, x1, (t, m) = torch.randn(shape), torch.randn(shape), sample_times(5, 0.8)
    k = torch.tensor(0.3, requires_grad=True)
    loss = mixflow_loss(lambda x, t, y: k * x + expand_time(t, x), x0, x1, t, m, None, path_type, target_at)
    loss.backward()

    def interpolate(time):
        s = expand_time(time, x1).double()
        return (
            s * x1 + (1 - s) * x0 if path_type == "Linear" else (s * np.pi / 2).sin() * x1 + (s * np.pi / 2).cos() * x0
        )

    target_time = (m if target_at == "m" else t).double()
    error = (
        0.3 * interpolate(m)
        + expand_time(t, x1)
        - (interpolate(target_time + 1e-6) - interpolate(target_time - 1e-6)) / 2e-6
    )
    assert loss.item() == pytest.approx(error.square().mean().item(), rel=1e-4)
    assert k.grad.item() == pytest.approx((2 * error * interpolate(m)).mean().item(), rel=1e-4)


def test_times_and_losses_stay_float32_under_autocast():
    layer, inputs = torch.nn.Linear(3, 3), []

    def net(x, t, y, b=None):
        inputs.append((x.dtype, t[0].item()))
        return layer(x)

    x, t = torch.randn(2, 3), torch.full((2,), 0.999)
    with torch.autocast("cpu", torch.bfloat16):
        results = [
            biflow_loss(net, x, x, t, None)[0],
            mixflow_loss(net, x, x, t, t, None),
            biflow_drift(net, x, t, None),
        ]
    assert {result.dtype for result in results} == {torch.float32}
    assert inputs == [(torch.float32, t[0].item())] * 4


@pytest.mark.parametrize("best_offset, expected", [(0.0, 0.0), (0.1, 0.2), (0.4, 0.6)])
def test_lead_is_twice_the_best_fitting_offset_and_below_gamma(best_offset, expected):
    x0, x1 = torch.zeros(64, 1), torch.ones(64, 1)  # so the input is the true time, and the target is 1
    lead = measure_lead(lambda x, t, y: 1 + t[:, None] - (x / (1 - best_offset)).clamp(max=1), x0, x1, None, 0.8)
    assert lead == pytest.approx(expected)
    labels = mixflow_drift(lambda x, t, y: t, x0, torch.tensor([0, 0.1, 0.2, 0.9]), None, lead=0.8)
    assert labels.tolist() == pytest.approx([0, 0.5, 1, 1])


@pytest.mark.parametrize("path_type", ["Linear", "GVP"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 4, 4)])
def test_denoise_removes_only_noise_above_the_grain(path_type, shape):
    def net(x, t, y):  # the exact velocity for x1 = 5 and x0 = x - 5
        assert t.tolist() == [1] * len(x)
        return x - (x - 5) if path_type == "Linear" else -torch.pi / 2 * (x - 5)

    signs = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).sign()
    assert measure_grain(net, 5 + 0.3 * signs, None, path_type) == pytest.approx(0.3)
    noise_levels = torch.tensor([0, 0.2, 0.5, 1.3]).reshape(4, *[1] * len(shape))
    x = 5 + noise_levels * signs
    expected = (
        5 + torch.tensor([0, 0.2, 0.48, 1.2]).view_as(noise_levels) * signs
    )  # less a tenth of the excess over 0.3
    torch.testing.assert_close(denoise(net, x, None, 0.2, 0.3, path_type), expected)
    assert torch.equal(denoise(net, x, None, 0, 0, path_type), x)


def test_denoise_leaves_clean_samples_unchanged():
    x = 3 * torch.randn(8, 5)
    assert torch.equal(denoise(lambda x, t, y: x, x, None, lead=0.5, grain=0), x)  # at time 1, the exact velocity is x


def test_unknown_path_type_is_rejected():
    with pytest.raises(ValueError, match="Linear or GVP"):
        get_path_coefficients(torch.zeros(1), "gvp")
