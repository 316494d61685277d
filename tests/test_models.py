import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, build_tiny_run_argv, make_seeded_tensor, make_seeded_weights, run_expecting_error, train

import biflow
import models
import sample
from models import MODELS, ConcatenatedCondition, DiT

# What the official SiT, REPA and RAE networks returned for the weights and inputs below: see official_outputs.md.
OFFICIAL = json.loads((ROOT / "tests/data/official_outputs.json").read_text())
X = make_seeded_tensor("x", (2, 4, 8, 8), 2)
T = torch.tensor([0.25, 0.9])
Y = torch.tensor([3, 10])


def make_official_state_dict(learn_sigma=True):
    net = MODELS["SiT-S/2"](8, 4, 10, modes=False, out_channels=8 if learn_sigma else 4)
    return net.state_dict()


def assert_official_output(name, out):
    torch.testing.assert_close(out.flatten()[:: out.numel() // 64], torch.tensor(OFFICIAL[name]), atol=1e-4, rtol=0)


def test_sit_gives_the_official_output():
    torch.save(make_seeded_weights(make_official_state_dict()), "sit.pt")
    assert_official_output("SiT", sample.load_model("sit.pt", "SiT-S/2")(X, T, Y))


def test_repa_gives_the_official_output_in_our_direction_of_time():
    torch.save(
        make_seeded_weights(make_official_state_dict(False)) | {"projectors.0.0.bias": torch.zeros(1)}, "repa.pt"
    )
    assert_official_output("REPA", -sample.load_model("repa.pt")(X, 1 - T, Y))


def test_dit_dh_gives_the_official_output():
    from experiments.rae.network import DiTDH

    net = DiTDH(8, 4, 10, widths=(32, 48), depths=(2, 2), heads=(2, 3))
    net.load_state_dict(make_seeded_weights(net.state_dict()))
    assert_official_output("DiT-DH", -net(X, 1 - T, Y))


@pytest.mark.parametrize(
    "name, millions", [("DiT-S/2", 33), ("SiT-B/4", 130), ("DiT-L/8", 458), ("SiT-XL/2", 675), ("UNet", 36)]
)
def test_published_parameter_counts(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in MODELS[name]().parameters()) / 1e6) == millions


@pytest.mark.parametrize("name", ["SiT-T/4", "UNet-S", "MLP"])
def test_conditioning(name):
    net = MODELS[name](input_size=8, in_channels=4, num_classes=10).eval()
    assert not net(X, T, Y).any()  # a new network predicts zero
    net.load_state_dict(make_seeded_weights(net.state_dict()))
    out = net(X, T, Y)
    zeros = torch.zeros_like(Y)
    assert out.shape == X.shape and torch.equal(out, net(X, T, Y, zeros))
    assert torch.equal(net(X, T), net(X, T, zeros + 10))
    for other in net(X, T, Y, zeros + 1), net(X, T, zeros), net(X, T / 2, Y):
        assert (other - out).abs().amax((1, 2, 3)).min() > 1e-4
    assert torch.equal(net.train()(X, T, Y), out)  # labels are not dropped inside
    with torch.autocast("cpu", torch.bfloat16):
        near_end, end = net.t_embedder(torch.tensor([0.999, 1.0]))
    assert near_end.dtype == torch.float32 and not torch.equal(near_end, end)


def build_seeded_model(name, *args, **options):
    net = MODELS[name](*args, **options).eval()
    net.load_state_dict(make_seeded_weights(net.state_dict()) | dict(net.named_buffers()))
    return net


@pytest.mark.parametrize(
    "name, input_size",
    [
        *((name, size) for name in ("DiT-T/2", "DiT-T/2-rotary") for size in ((4, 10), (10, 4), (6,))),
        *((name, size) for name in ("DiT-T/1", "UNet-S", "MLP") for size in ((5, 7), (7,), (1, 1))),
        ("UNet-S", (16, 4)),
        ("DiT-T/16", (16, 32)),
        ("DiT-T/16", (32,)),
        ("MLP", ()),
    ],
    ids=str,
)
def test_any_input_shape_is_preserved_and_samples_are_independent(name, input_size):
    x = torch.randn(2, 3, *input_size, requires_grad=True)
    out = build_seeded_model(name, input_size, 3, 10)(x, T, Y)
    assert out.shape == x.shape
    (gradient,) = torch.autograd.grad(out[0].square().sum(), x)
    assert gradient[0].all() and not gradient[1].any()  # no input element is cropped


@pytest.mark.parametrize("patch_size, input_size", [(1, (3, 5)), (2, (4, 6)), (2, (6,)), (16, (32, 48))])
def test_each_dit_token_writes_the_patch_that_it_read(patch_size, input_size):
    net = build_seeded_model(f"DiT-T/{patch_size}", input_size, 2, 10)
    net.blocks = torch.nn.ModuleList()  # without attention, tokens do not interact
    x = torch.randn(2, 2, *input_size)
    perturbed = x.clone()
    perturbed[(..., *[patch_size] * len(input_size))] += 1
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[(..., *[slice(patch_size, 2 * patch_size)] * len(input_size))] = True
    assert torch.equal(net(perturbed, T, Y) != net(x, T, Y), expected)


def test_non_square_position_embeddings_are_crops_of_the_square_ones():
    square, cropped = (MODELS["DiT-T/2-rotary"](size, 3, 10) for size in (10, (4, 10)))
    assert torch.equal(cropped.pos_embed, square.pos_embed[:, :10]) and torch.equal(cropped.turns, square.turns[:, :10])
    assert torch.equal(
        MODELS["DiT-T/2"]((10, 4), 3, 10).pos_embed.view(5, 2, -1), square.pos_embed.view(5, 5, -1)[:, :2]
    )


@pytest.mark.parametrize(
    "name, input_size, message",
    [
        ("DiT-T/2", (4, 7), "patch size 2"),
        ("DiT-T/2", (7,), "patch size 2"),
        ("DiT-T/16", 8, "patch size 16"),
        ("DiT-T/1", (), "MLP"),
        ("UNet-S", (), "MLP"),
    ],
)
def test_unsupported_input_shape_is_rejected(name, input_size, message):
    with pytest.raises(ValueError, match=message):
        MODELS[name](input_size, 3, 10)


def test_mlp_learns_the_velocity_of_data_wider_than_its_hidden_size():
    net = models.MLP(8, 1, in_channels=64, modes=False)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(60):
        x0 = torch.randn(32, 64)
        loss = F.mse_loss(net(x0, torch.zeros(32)), -x0)  # the velocity at t = 0 towards x1 = 0
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1  # a map of rank 8 cannot get under 7/8


@pytest.mark.parametrize("name", ["DiT-T/2", "UNet-S", "MLP"])
def test_vector_condition_affects_its_own_sample_and_zeros_are_the_null_condition(name):
    net = build_seeded_model(name, 8, 4, 0, condition_size=3)
    y = torch.randn(2, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(net(X, T, y)[0].square().sum(), y)
    assert gradient[0].all() and not gradient[1].any()
    assert torch.equal(net(X, T, torch.zeros(2, 3)), net(X, T))


@pytest.mark.parametrize("condition_shape", [(2,), (2, 8, 8)])
def test_concatenated_condition_adds_input_channels_only(condition_shape):
    net = build_seeded_model("DiT-T/2", 8, 6, 0)
    y = torch.randn(2, *condition_shape)
    channels = y if y.ndim == 4 else y[:, :, None, None].repeat(1, 1, 8, 8)
    assert torch.equal(ConcatenatedCondition(net)(X, T, y), net(torch.cat([X, channels], dim=1), T)[:, :4])


def test_rotary_scores_depend_on_the_offset_between_tokens_alone():
    embedding = models.get_2d_rotary_pos_embed(5, 5, 8)
    q, k = (models.apply_rotary_emb(make_seeded_tensor(name, (8,)).expand(25, 8), embedding) for name in "qk")
    scores = (q @ k.T).view(5, 5, 5, 5)  # the query's row and column, then the key's
    torch.testing.assert_close(scores[1:, :, 1:], scores[:-1, :, :-1])
    torch.testing.assert_close(scores[:, 1:, :, 1:], scores[:, :-1, :, :-1])
    assert len(scores[2, 2].round(decimals=4).unique()) == 25
    torch.testing.assert_close(scores[2, 2, 2, 2], make_seeded_tensor("q", (8,)) @ make_seeded_tensor("k", (8,)))

    plain, rotary = (MODELS[name](8, 4, 10) for name in ("DiT-T/2", "DiT-T/2-rotary"))
    plain.load_state_dict(weights := make_seeded_weights(plain.state_dict()))
    rotary.load_state_dict(weights | {"turns": rotary.turns})
    assert (rotary(X, T, Y) - plain(X, T, Y)).abs().max() > 1e-4
    rotary.turns.copy_(rotary.turns[:, 5:6].clone())  # if all tokens have the same rotation, no score changes
    torch.testing.assert_close(rotary(X, T, Y), plain(X, T, Y))


def test_shared_trunk_runs_once_for_both_modes(data):
    net = DiT(16, 4, 2, 4, 8, 3, 3, shared_trunk=True)
    for p in net.parameters():
        torch.nn.init.normal_(p, std=0.3)
    batch = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.rand(2), torch.tensor([0, 2])
    plain = biflow.biflow_loss(net, *batch)
    batch_sizes = []
    for block in net.blocks:
        block.register_forward_hook(lambda _, __, h: batch_sizes.append(len(h)))
    torch.testing.assert_close(
        biflow.biflow_loss(net, *batch, both=partial(biflow.predict_both_modes, net, True)), plain
    )
    assert batch_sizes == [2, 2, 2, 4]

    train(biflow, data, "out", "--model DiT-T/4 --shared-trunk --max-steps 1")
    assert sample.load_model("out").trunk_depth == 3
    assert "transformers" in run_expecting_error(
        biflow.main, build_tiny_run_argv(data, "unet", "--model TinyUNet --shared-trunk")
    )


def compute_output_and_gradients(layer, forward, x):
    x = x.clone().requires_grad_()
    out = forward(x).float()
    return [out, *torch.autograd.grad((out * make_seeded_tensor("g", out.shape)).sum(), [x, *layer.parameters()])]


def test_upsampling_is_a_convolution_of_repeated_pixels():
    layer = models.Resample(3, up=True)
    x = torch.randn(2, 3, 4, 5)
    actual = compute_output_and_gradients(layer, lambda x: layer(x, None), x)
    expected = compute_output_and_gradients(layer, lambda x: layer.conv(F.interpolate(x, scale_factor=2.0)), x)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_cpu_bf16_formulas_match_the_fused_kernels(monkeypatch):
    def assert_close(actual, expected):
        for a, b in zip(actual, expected, strict=True):
            assert (a.float() - b).norm() < 0.01 * b.norm()

    norm = models.GroupNorm(24)
    norm.load_state_dict(make_seeded_weights(norm.state_dict()))
    x = (torch.randn(2, 24, 4, 4) + 3 * torch.randn(24, 1, 1)).bfloat16()
    qkv = torch.randn(2, 9, 3 * 16).bfloat16()
    run_attention = partial(
        compute_output_and_gradients, torch.nn.Identity(), partial(models.apply_attention, num_heads=2)
    )
    fused = compute_output_and_gradients(norm, norm, x.float()), run_attention(qkv.float())
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.delattr(F, "group_norm")
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    assert_close(compute_output_and_gradients(norm, norm, x), fused[0])
    assert_close(run_attention(qkv), fused[1])
    monkeypatch.setattr(models, "is_cpu_bf16", lambda x: True)  # compiled, it is computed in float32
    torch.testing.assert_close(models.gelu(4 * X), F.gelu(4 * X, approximate="tanh"))
