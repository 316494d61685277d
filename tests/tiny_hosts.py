"""Tiny models of the hosts' real classes, and data for them."""

import string
from pathlib import Path

import torch
import torch.nn.functional as F
from helpers import make_seeded_weights
from PIL import Image

from experiments.rae.network import DiTDH

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def make_swatches(size=16):
    return torch.tensor(list(COLOURS.values())).view(2, 3, 1, 1).expand(2, 3, size, size) / 127.5 - 1


def fit_vae(vae, x):
    """Train a random VAE on the two colours, so that its decoder inverts its encoder."""
    opt = torch.optim.Adam(vae.parameters(), 5e-3)
    for _ in range(60):
        posterior = vae.encode(x).latent_dist
        code = x.new_tensor([1, -1]).view(2, *[1] * (x.ndim - 1)).expand_as(posterior.mean)
        loss = F.mse_loss(posterior.mean, code) + 0.01 * (posterior.logvar + 5).square().mean()
        (loss + F.mse_loss(vae.decode(code + 0.3 * torch.randn_like(code)).sample, x)).backward()
        opt.step()
        opt.zero_grad()
    return vae


def build_sd3_pipeline():
    import diffusers
    import transformers

    letters = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
    vocab = {token: i for i, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=8)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "projection_dim": 8,
    }
    config = transformers.CLIPTextConfig(vocab_size=len(vocab), bos_token_id=0, eos_token_id=1, pad_token_id=1, **sizes)
    clips = [transformers.CLIPTextModelWithProjection(config) for _ in range(2)]
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=len(vocab), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    pieces = [
        ("<pad>", 0.0),
        ("</s>", 0.0),
        ("<unk>", 0.0),
        *((letter, -1.0) for letter in "▁" + string.ascii_lowercase),
    ]
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=[8] * 3, norm_num_groups=2, scaling_factor=1.5, shift_factor=0.06
    )
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=4, patch_size=2, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=32, caption_projection_dim=32, pooled_projection_dim=16, pos_embed_max_size=8, dual_attention_layers=(0,), qk_norm="rms_norm",
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(
        transformer,
        scheduler,
        fit_vae(vae, make_swatches()),
        clips[0],
        tokenizer,
        clips[1],
        tokenizer,
        t5,
        transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
    )


def build_qwen_pipeline():
    import diffusers
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate(sorted(ByteLevel.alphabet()))}, merges=[]
    )
    tokenizer.add_tokens(
        [
            "by detailing the color, shape, size, texture, quantity, text, spatial relationships of the objects and background:",
            "<|im_start|>",
            "<|im_end|>",
            "assistant",
        ]
    )
    tokenizer.add_tokens(list(COLOURS))
    text = {
        "vocab_size": 300,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    text |= {
        "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6},
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[0.1, -0.1, 0.2, 0],
        latents_std=[0.5, 1, 2, 1],
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        patch_size=2,
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=0.5, max_shift=0.9, max_image_seq_len=8192
    )
    return diffusers.QwenImagePipeline(
        scheduler, fit_vae(vae, make_swatches()[:, :, None]), encoder, tokenizer, transformer
    )


def write_captioned_images():
    Path("in").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (20, 16), colour).save(f"in/{name}.png")
        Path(f"in/{name}.txt").write_text(name)
    return "--data-path in --image-size 16 --global-batch-size 16 --text-tokens 24"


def save_rae_files():
    """Write an autoencoder to ae/, and two networks for it to strong.pt and weak.pt."""
    from diffusers import AutoencoderRAE

    sizes = {
        "decoder_hidden_size": 16,
        "decoder_num_hidden_layers": 1,
        "decoder_num_attention_heads": 2,
        "decoder_intermediate_size": 16,
    }
    AutoencoderRAE(
        encoder_hidden_size=64, encoder_num_hidden_layers=1, encoder_input_size=28, patch_size=4, **sizes
    ).save_pretrained("ae")
    for name, depth in ("strong.pt", 2), ("weak.pt", 1):
        torch.save({"ema": make_seeded_weights(DiTDH(2, 64, 3, (16, 32), (depth, 2), (2, 2)).state_dict())}, name)
