"""RAE's network, DiT-DH, under the released parameter names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models import compute_grid_angles, get_2d_sincos_pos_embed
from support.model_spec import ModelSpec, Weights
from support.pretrained import LABEL_KEY

Pair = tuple[int, int]  # the encoder's value, then the head's
HEAD_DEPTH = 2


class RotaryEmbedding(nn.Module):
    """Rotates each pair of adjacent channels by an angle of the token's row (first half) or column (second half)."""

    def __init__(self, grid_size: int, head_size: int) -> None:
        super().__init__()
        column, row = compute_grid_angles(grid_size, grid_size, head_size // 4)
        angles = torch.cat([row, column], dim=1).repeat_interleave(2, dim=1)
        self.freqs_cos, self.freqs_sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        orthogonal = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
        return (x * self.freqs_cos + orthogonal * self.freqs_sin).to(x.dtype)


class Block(nn.Module):
    def __init__(self, size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        mlp_size = 8 * size // 3
        self.norm1, self.norm2 = nn.RMSNorm(size, 1e-6), nn.RMSNorm(size, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(size, 3 * size), "proj": nn.Linear(size, size)})
        self.mlp = nn.ModuleDict({"w12": nn.Linear(size, 2 * mlp_size), "w3": nn.Linear(mlp_size, size)})
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(size, 6 * size))

    def forward(self, h: Tensor, c: Tensor, rotary_embedding: RotaryEmbedding) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c).chunk(6, dim=-1)
        qkv = self.attn["qkv"](self.norm1(h) * (1 + scale1.float()) + shift1)
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        branch = F.scaled_dot_product_attention(rotary_embedding(q), rotary_embedding(k), v)
        h = h + gate1 * self.attn["proj"](branch.transpose(1, 2).flatten(2))
        gate, value = self.mlp["w12"](self.norm2(h) * (1 + scale2.float()) + shift2).chunk(2, dim=-1)
        return h + gate2 * self.mlp["w3"](F.silu(gate) * value)


class FourierEmbedder(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.W = nn.Buffer(torch.randn(256))
        self.mlp = nn.Sequential(nn.Linear(512, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size))

    def forward(self, sigma: Tensor) -> Tensor:
        angles = 2 * torch.pi * sigma[:, None] * self.W
        return self.mlp(torch.cat([angles.sin(), angles.cos()], dim=1))


class DiTDH(nn.Module):
    """A deep encoder, whose tokens condition a wide, shallow head. It takes our t and returns our velocity."""

    def __init__(self, size: int, channels: int, num_classes: int, widths: Pair, depths: Pair, heads: Pair) -> None:
        super().__init__()
        encoder_size, head_size = widths
        self.encoder_depth = depths[0]
        self.s_embedder = nn.ModuleDict({"proj": nn.Conv2d(channels, encoder_size, 1)})
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(channels, head_size, 1)})
        self.pos_embed = nn.Buffer(get_2d_sincos_pos_embed(size, size, encoder_size))
        self.t_embedder = FourierEmbedder(encoder_size)
        self.y_embedder = nn.ModuleDict({"embedding_table": nn.Embedding(num_classes + 1, encoder_size)})
        self.s_projector = nn.Identity() if encoder_size == head_size else nn.Linear(encoder_size, head_size)
        self.enc_feat_rope = RotaryEmbedding(size, encoder_size // heads[0])
        self.dec_feat_rope = RotaryEmbedding(size, head_size // heads[1])
        self.blocks = nn.ModuleList(Block(widths[part], heads[part]) for part in (0, 1) for _ in range(depths[part]))
        output_layers = {"norm_final": nn.RMSNorm(head_size, 1e-6), "linear": nn.Linear(head_size, channels)}
        self.final_layer = nn.ModuleDict(output_layers)
        self.final_layer["adaLN_modulation"] = nn.Sequential(nn.SiLU(), nn.Linear(head_size, 2 * head_size))

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        time_embedding = self.t_embedder(1 - t)[:, None]  # RAE's time runs from data to noise
        c = F.silu(time_embedding + self.y_embedder["embedding_table"](y)[:, None])
        s = self.s_embedder["proj"](x).flatten(2).mT + self.pos_embed
        for block in self.blocks[: self.encoder_depth]:
            s = block(s, c, self.enc_feat_rope)
        s = self.s_projector(F.silu(s + time_embedding))
        h = self.x_embedder["proj"](x).flatten(2).mT.to(x.dtype)
        for block in self.blocks[self.encoder_depth :]:
            h = block(h, s, self.dec_feat_rope)
        shift, scale = self.final_layer["adaLN_modulation"](s).chunk(2, dim=-1)
        output = self.final_layer["linear"](self.final_layer["norm_final"](h) * (1 + scale.float()) + shift)
        return -output.mT.reshape(x.shape).to(x.dtype)

    def adapt_weights(self, weights: Weights, class_indices: list[int]) -> Weights:
        """For --init-from: class i starts as the parent's class_indices[i], and the last row is the null class."""
        return weights | {LABEL_KEY: weights[LABEL_KEY][[*class_indices, -1]]}


def build_network(weights: Weights, spec: ModelSpec) -> DiTDH:
    """Return a network for `spec`, with the widths, depths and head counts that `weights` has."""
    widths = len(weights["s_embedder.proj.weight"]), len(weights["x_embedder.proj.weight"])
    depths = sum(key.endswith("norm1.weight") for key in weights) - HEAD_DEPTH, HEAD_DEPTH
    rotary_sizes = [weights[f"{part}_feat_rope.freqs_cos"].shape[1] for part in ("enc", "dec")]
    heads = widths[0] // rotary_sizes[0], widths[1] // rotary_sizes[1]
    return DiTDH(spec.space.shape[1], spec.space.in_channels, spec.num_classes, widths, depths, heads)
