"""The networks: the DiT/SiT transformer, a U-Net and an MLP. Only torch is required.

    net = MODELS["SiT-S/2"](input_size=32, in_channels=4, num_classes=1000)
    out = net(x, t, y, b)

x is (B, C, *input_size), where `input_size` is the side of a square, (H, W), (L,) or (). t is (B,), from noise at 0
to data at 1. y is (B,) class indices, where `num_classes` (or y=None) means no class; with a `condition_size`, it is
(B, condition_size). b is (B,), BiFlow's mode: 0 (or b=None) selects the velocity, 1 the endpoint. `modes=False` omits
the mode embedding; a transformer then has exactly SiT's parameters, under SiT's names.

Labels are never dropped in here: BiFlow's two modes must see the same label, so the training loop drops them.
Any nn.Module with this interface can be added to MODELS (docs/changing.md).
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

InputSize = int | tuple[int, ...]

# ---------------------------------------------------------------------------------------------------------------------
# Layers and conditioning that the networks share


def compute_sinusoid_angles(position: Tensor, count: int, base: int = 10000) -> Tensor:
    """(B,) -> (B, count): each position times frequencies that fall from 1 towards 1/base."""
    return position[:, None] * base ** (-torch.arange(count, device=position.device) / count)


def zero_module[T: nn.Module](module: T) -> T:
    """A residual branch that ends in this module starts as the identity."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def is_cpu_bf16(x: Tensor) -> bool:
    """In bf16 on a CPU, some of torch's fused kernels are slower than their explicit formulas (docs/results.md)."""
    return x.is_cpu and x.dtype == torch.bfloat16


def get_height_and_width(input_size: InputSize) -> tuple[int, ...]:
    """A sequence is treated as an image of height 1."""
    if input_size == ():
        raise ValueError("flat data has no spatial dimensions: use --model MLP")
    return (input_size, input_size) if isinstance(input_size, int) else (1, *input_size)[-2:]


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(h, h.shape[-1:], eps=1e-6), 1 + scale.to(h.dtype))


def apply_rotary_emb(x: Tensor, rotary_embedding: Tensor) -> Tensor:
    """Rotate each pair of a token's channels by an angle that depends on the token's position."""
    cos, sin = rotary_embedding
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


def apply_attention(qkv: Tensor, num_heads: int, rotary_embedding: Tensor | None = None) -> Tensor:
    """Self-attention, (B, N, 3D) -> (B, N, D)."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, (3, num_heads, -1)).unbind(2))  # (B, heads, N, d)
    if rotary_embedding is not None:
        q, k = apply_rotary_emb(q, rotary_embedding), apply_rotary_emb(k, rotary_embedding)
    if is_cpu_bf16(qkv) and qkv.shape[1] <= 1024:  # faster, but stores N² scores
        out = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(dim=-1) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).flatten(2)


class TimestepEmbedder(nn.Module):
    def __init__(self, hidden_size: int, feature_count: int = 256) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.mlp = nn.Sequential(nn.Linear(feature_count, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size))

    def forward(self, t: Tensor) -> Tensor:
        with torch.autocast(t.device.type, enabled=False):  # bf16 rounds 0.999 to 1
            angles = compute_sinusoid_angles(t, self.feature_count // 2)
            return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(next(self.parameters()).dtype))


def fold_mode_embedding(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a network that is always in mode 0. That embedding is a constant, so it joins a bias."""
    weights = dict(weights)
    if "b_embedder.weight" in weights:
        weights["t_embedder.mlp.2.bias"] = weights["t_embedder.mlp.2.bias"] + weights.pop("b_embedder.weight")[0]
    return weights


class ConditionedNetwork(nn.Module):
    """The base class of the three networks: c = E_t(t) + E_y(y) + E_b(b)."""

    def __init__(
        self, hidden_size: int, time_features: int, num_classes: int, modes: bool, condition_size: int
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.t_embedder = TimestepEmbedder(hidden_size, time_features)
        self.y_embedder = nn.ModuleDict({"embedding_table": nn.Embedding(num_classes + 1, hidden_size)})
        self.b_embedder = nn.Embedding(2, hidden_size) if modes else None
        self.y_projection = nn.Linear(condition_size, hidden_size, bias=False) if condition_size else None

    def embed_conditions(self, t: Tensor, y: Tensor | None, b: Tensor | None) -> Tensor:
        c = self.t_embedder(t)
        if self.y_projection is not None and y is not None:  # a vector is added to the null class
            c, y = c + self.y_projection(y), None
        if y is None:
            y = torch.full_like(t, self.num_classes, dtype=torch.long)
        c = c + self.y_embedder["embedding_table"](y)
        if self.b_embedder is not None:
            return c + self.b_embedder(torch.zeros_like(y) if b is None else b)
        if b is not None:
            raise ValueError("this network was built with modes=False, so b must be None")
        return c

    def adapt_weights(self, weights: dict[str, Tensor], class_indices: list[int]) -> dict[str, Tensor]:
        """Prepare another run's weights for --init-from. Class i starts as that run's class_indices[i]."""
        weights = {key: value for key, value in weights.items() if key not in ("pos_embed", "turns")}  # size-dependent
        if (key := "y_embedder.embedding_table.weight") in weights:
            weights[key] = weights[key][[*class_indices, -1]]  # the last row is the null class
        if not isinstance(self.b_embedder, nn.Embedding):
            weights = fold_mode_embedding(weights)
        elif "b_embedder.weight" not in weights:
            nn.init.zeros_(self.b_embedder.weight[0])  # so that mode 0 starts as that run's velocity
        if self.y_projection is not None and "y_projection.weight" not in weights:
            zero_module(self.y_projection)
        return weights


class ConcatenatedCondition(nn.Module):
    """Gives any network a continuous condition as extra input channels. A vector is repeated at every position."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, t: Tensor, y: Tensor, b: Tensor | None = None) -> Tensor:
        channels = y.reshape(*y.shape, *[1] * (x.ndim - y.ndim)).expand(-1, -1, *x.shape[2:])
        null_class = torch.zeros_like(t, dtype=torch.long)
        return self.network(torch.cat([x, channels.to(x.dtype)], dim=1), t, null_class, b)[:, : x.shape[1]]

    def adapt_weights(self, weights: dict[str, Tensor], class_indices: list[int]) -> dict[str, Tensor]:
        weights = {key.removeprefix("network."): value for key, value in weights.items()}
        if isinstance(self.network, ConditionedNetwork):
            weights = self.network.adapt_weights(weights, class_indices)
        return {f"network.{key}": value for key, value in weights.items()}


# ---------------------------------------------------------------------------------------------------------------------
# DiT (Peebles and Xie, 2023). SiT (Ma et al., 2024) is the same network.


def compute_grid_angles(height: int, width: int, count: int, base: int = 10000) -> tuple[Tensor, Tensor]:
    """The angles of each token's column, and those of its row: (height·width, count) each."""
    index = torch.arange(height * width)
    return compute_sinusoid_angles(index % width, count, base), compute_sinusoid_angles(index // width, count, base)


def get_2d_sincos_pos_embed(height: int, width: int, hidden_size: int) -> Tensor:
    """(1, height·width, hidden_size)"""
    column, row = compute_grid_angles(height, width, hidden_size // 4)
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)[None]


def get_2d_rotary_pos_embed(height: int, width: int, head_size: int) -> Tensor:
    """(2, height·width, head_size/2): the cosines and the sines."""
    angles = torch.cat(compute_grid_angles(height, width, head_size // 4, base=100), dim=1)
    return torch.stack([angles.cos(), angles.sin()])


def gelu(x: Tensor) -> Tensor:
    if is_cpu_bf16(x) and torch.compiler.is_compiling():  # equal, since (1 + tanh u) / 2 = sigmoid(2u)
        return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    return F.gelu(x, approximate="tanh")


class DiTBlock(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the condition (adaLN-Zero)."""

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        expand = partial(nn.Linear, hidden_size)
        self.attn = nn.ModuleDict({"qkv": expand(3 * hidden_size), "proj": nn.Linear(hidden_size, hidden_size)})
        self.mlp = nn.ModuleDict({"fc1": expand(4 * hidden_size), "fc2": nn.Linear(4 * hidden_size, hidden_size)})
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), expand(6 * hidden_size))

    def forward(self, h: Tensor, c: Tensor, rotary_embedding: Tensor | None = None) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c)[:, None].chunk(6, dim=-1)  # (B, 1, D)
        branch = apply_attention(self.attn["qkv"](modulate(h, shift1, scale1)), self.num_heads, rotary_embedding)
        h = torch.addcmul(h, gate1, self.attn["proj"](branch))
        branch = gelu(self.mlp["fc1"](modulate(h, shift2, scale2)))
        return torch.addcmul(h, gate2, self.mlp["fc2"](branch))


class FinalLayer(nn.Module):
    def __init__(self, hidden_size: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden_size, out_features)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(hidden_size, 2 * hidden_size))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        return self.linear(modulate(h, *self.adaLN_modulation(c)[:, None].chunk(2, dim=-1)))


class DiT(ConditionedNetwork):
    pos_embed: Tensor
    turns: Tensor | None  # the rotary embedding, under its checkpoint key

    def __init__(
        self,
        hidden_size: int,
        depth: int,
        num_heads: int,
        patch_size: int,
        input_size: InputSize = 32,
        in_channels: int = 4,
        num_classes: int = 1000,
        modes: bool = True,
        out_channels: int | None = None,
        shared_trunk: bool = False,
        rotary: bool = False,
        condition_size: int = 0,
    ) -> None:
        super().__init__(hidden_size, 256, num_classes, modes, condition_size)
        height, width = get_height_and_width(input_size)
        self.patch_shape = (1 if height == 1 else patch_size, patch_size)
        if height % self.patch_shape[0] or width % patch_size:
            raise ValueError(f"each side must be a multiple of the patch size {patch_size}")
        self.grid_size = (height // self.patch_shape[0], width // patch_size)
        self.max_velocity_channels = hidden_size // math.prod(self.patch_shape)  # a token must hold its patch
        self.trunk_depth = 3 * depth // 4 if shared_trunk else 0  # blocks that run in mode 0 for any b (ours)
        self.x_embedder = nn.ModuleDict(
            {"proj": nn.Conv2d(in_channels, hidden_size, self.patch_shape, self.patch_shape)}
        )
        self.register_buffer("pos_embed", get_2d_sincos_pos_embed(*self.grid_size, hidden_size))
        head_size = hidden_size // num_heads
        self.register_buffer("turns", get_2d_rotary_pos_embed(*self.grid_size, head_size) if rotary else None)
        self.blocks = nn.ModuleList(DiTBlock(hidden_size, num_heads) for _ in range(depth))
        self.final_layer = FinalLayer(hidden_size, math.prod(self.patch_shape) * (out_channels or in_channels))

        for name, parameter in self.named_parameters():  # DiT's initialization: every block starts as the identity
            if name.endswith("bias") or "adaLN" in name or name.startswith("final_layer"):
                nn.init.zeros_(parameter)
            elif name.startswith(("t_embedder", "y_embedder", "b_embedder")):
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.xavier_uniform_(parameter.view(len(parameter), -1))

    def forward(self, x: Tensor, t: Tensor, y: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        c = self.embed_conditions(t, y, None if self.trunk_depth else b)  # (B, D)
        image = x if x.ndim == 4 else x[:, :, None]
        h = self.x_embedder["proj"](image).flatten(2).mT.contiguous() + self.pos_embed  # (B, N, D)
        for index, block in enumerate(self.blocks):
            if index == self.trunk_depth > 0 and b is not None:  # with b of (2B,), both modes share one trunk pass
                copies = len(b) // len(h)
                h = h.repeat(copies, 1, 1)
                c = self.embed_conditions(t.repeat(copies), None if y is None else torch.cat([y] * copies), b)
            h = block(h, c, self.turns)
        patches = self.final_layer(h, c).view(len(h), *self.grid_size, *self.patch_shape, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(h), -1, *x.shape[2:]).to(x.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# U-Net, after Nichol and Dhariwal (2021)


class GroupNorm(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(min(32, channels // 4), channels)

    def forward(self, h: Tensor) -> Tensor:
        if not (is_cpu_bf16(h) and torch.compiler.is_compiling()):
            return super().forward(h)
        # The same result from per-channel moments. Every pass is contiguous in channels-last, which compiles better.
        group = torch.arange(self.num_channels) * self.num_groups // self.num_channels
        average = (group[:, None] == group).float() * self.num_groups / self.num_channels  # (C, C), within each group
        x = h.float()
        with torch.autocast("cpu", enabled=False):
            mean = x.mean((2, 3)) @ average  # (B, C)
            variance = x.square().mean((2, 3)) @ average - mean.square()
        scale = self.weight * (variance.clamp(min=0) + self.eps).rsqrt()
        return (x * scale[:, :, None, None] + (self.bias - mean * scale)[:, :, None, None]).to(h.dtype)


conv3x3 = partial(nn.Conv2d, kernel_size=3, padding=1)


class UNetBlock(nn.Module):
    """A residual block that receives the condition, followed by optional self-attention."""

    def __init__(self, in_channels: int, channels: int, embedding_size: int, dropout: float, attention: bool) -> None:
        super().__init__()
        self.first = nn.Sequential(GroupNorm(in_channels), nn.SiLU(), conv3x3(in_channels, channels))
        self.bias = nn.Sequential(nn.SiLU(), nn.Linear(embedding_size, channels))
        last_conv = zero_module(conv3x3(channels, channels))
        self.second = nn.Sequential(GroupNorm(channels), nn.SiLU(), nn.Dropout(dropout), last_conv)
        self.skip = nn.Identity() if in_channels == channels else nn.Conv2d(in_channels, channels, 1)
        self.num_heads = max(1, channels // 64) if attention else 0
        if attention:
            self.norm = GroupNorm(channels)
            self.qkv = nn.Linear(channels, 3 * channels)
            self.proj = zero_module(nn.Linear(channels, channels))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        h = self.skip(h) + self.second(self.first(h) + self.bias(c)[:, :, None, None].to(h.dtype))
        if self.num_heads:
            tokens = self.norm(h).flatten(2).mT  # (B, HW, C)
            h = h + self.proj(apply_attention(self.qkv(tokens), self.num_heads)).mT.unflatten(2, h.shape[2:])
        return h


class Resample(nn.Module):
    """Halve the resolution, or double it."""

    def __init__(self, channels: int, up: bool) -> None:
        super().__init__()
        self.up = up
        self.conv = conv3x3(channels, channels, stride=1 if up else 2)

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        if not self.up:
            return self.conv(h)
        # Equal to conv(nearest-neighbour upsampling). Summing the taps that read one pixel leaves 4/9 of the work.
        taps = 4 * F.avg_pool2d(self.conv.weight, 2, stride=1, padding=1)  # (out, in, 4, 4)
        return F.conv_transpose2d(h, taps.flip(2, 3).transpose(0, 1), self.conv.bias, stride=2, padding=1)


class UNet(ConditionedNetwork):
    """One resolution level for each of `level_channels`, with `depth` blocks a level. It takes any height and width."""

    def __init__(
        self,
        level_channels: tuple[int, ...],
        depth: int,
        attention_levels: tuple[int, ...],
        dropout: float,
        input_size: InputSize = 32,
        in_channels: int = 3,
        num_classes: int = 0,
        modes: bool = True,
        out_channels: int | None = None,
        condition_size: int = 0,
    ) -> None:
        channels = level_channels[0]
        super().__init__(4 * channels, channels, num_classes, modes, condition_size)
        get_height_and_width(input_size)  # rejects flat data
        self.max_velocity_channels = channels
        make_block = partial(UNetBlock, embedding_size=4 * channels, dropout=dropout)
        self.stem = conv3x3(in_channels, channels)
        self.down, self.middle, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()

        skip_channels = [channels]  # of every activation that the decoder concatenates
        for level, channels in enumerate(level_channels):
            if level:
                self.down.append(Resample(skip_channels[-1], up=False))
                skip_channels.append(skip_channels[-1])
            for _ in range(depth):
                self.down.append(make_block(skip_channels[-1], channels, attention=level in attention_levels))
                skip_channels.append(channels)
        self.middle.extend(make_block(channels, channels, attention=attention) for attention in (True, False))
        for level, next_channels in reversed(list(enumerate(level_channels))):
            for _ in range(depth + 1):
                attention = level in attention_levels
                self.up.append(make_block(channels + skip_channels.pop(), next_channels, attention=attention))
                channels = next_channels
            if level:
                self.up.append(Resample(channels, up=True))
        last_conv = zero_module(conv3x3(channels, out_channels or in_channels))
        self.head = nn.Sequential(GroupNorm(channels), nn.SiLU(), last_conv)

    def forward(self, x: Tensor, t: Tensor, y: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        c = self.embed_conditions(t, y, b)
        image = x if x.ndim == 4 else x[:, :, None]
        h = self.stem(image).contiguous(memory_format=torch.channels_last)  # the fastest layout for convolutions
        skips = [h]
        for block in self.down:
            h = block(h, c)
            skips.append(h)
        for block in self.middle:
            h = block(h, c)
        for block in self.up:
            if not isinstance(block, Resample):
                height, width = skips[-1].shape[2:]  # halving an odd side rounds up, so h may be one larger
                h = torch.cat([h[:, :, :height, :width], skips.pop()], dim=1)
            h = block(h, c)
        return self.head(h).to(x.dtype).contiguous().view(len(x), -1, *x.shape[2:])


# ---------------------------------------------------------------------------------------------------------------------
# MLP, for vectors, trajectories and actions


class MLPBlock(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(hidden_size, hidden_size)
        self.fc2 = zero_module(nn.Linear(hidden_size, hidden_size))

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        return h + self.fc2(F.silu(self.fc1(F.silu(h + c))))


class MLP(ConditionedNetwork):
    """A residual MLP on the flattened sample."""

    def __init__(
        self,
        hidden_size: int,
        depth: int,
        input_size: InputSize = (),
        in_channels: int = 2,
        num_classes: int = 0,
        modes: bool = True,
        out_channels: int | None = None,
        condition_size: int = 0,
    ) -> None:
        super().__init__(hidden_size, 64, num_classes, modes, condition_size)
        position_count = input_size**2 if isinstance(input_size, int) else math.prod(input_size)
        self.stem = nn.Linear(in_channels * position_count, hidden_size)
        self.blocks = nn.ModuleList(MLPBlock(hidden_size) for _ in range(depth))
        self.head = zero_module(nn.Linear(hidden_size, (out_channels or in_channels) * position_count))
        # The velocity contains every value of x, which the hidden layers cannot carry if x is wider than they are.
        self.skip_gate = zero_module(nn.Linear(hidden_size, 1))

    def forward(self, x: Tensor, t: Tensor, y: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        c = self.embed_conditions(10 * t, y, b)  # the highest frequency is 10 radians over the path
        h = self.stem(x.flatten(1))
        for block in self.blocks:
            h = block(h, c)
        out = self.head(h)
        skip = F.pad(self.skip_gate(c) * x.flatten(1), (0, out.shape[1] - x[0].numel()))
        return (out + skip).view(len(x), -1, *x.shape[2:]).to(x.dtype)


# ---------------------------------------------------------------------------------------------------------------------

# Hidden size, depth and heads. T is ours, for experiments on a CPU: 0.3M parameters.
SIZES = {"T": (64, 4, 2), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}

MODELS: dict[str, Callable[..., nn.Module]] = {
    f"{family}-{size}/{patch_size}": partial(DiT, *dimensions, patch_size)
    for family in ("DiT", "SiT")
    for size, dimensions in SIZES.items()
    for patch_size in (1, 2, 4, 8, 16)
}
MODELS |= {f"{name}-rotary": partial(build, rotary=True) for name, build in MODELS.items()}  # in neither paper
MODELS["UNet"] = partial(UNet, (128, 256, 256, 256), 2, (1,), 0.1)  # the CIFAR-10 network, 35.7M parameters
MODELS["UNet-S"] = partial(UNet, (32, 64, 64), 1, (), 0.0)  # small enough for a CPU
MODELS["MLP"] = partial(MLP, 256, 3)
