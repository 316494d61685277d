"""The floating-point type that a network computes in."""

import torch

PRECISIONS = ("auto", "fp32", "tf32", "bf16", "fp16")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HALF_NAMES = {dtype: name for name, dtype in HALF_DTYPES.items()}


def resolve_precision(flag: str, device: torch.device, training: bool, allow_bf16: bool = False) -> str:
    """Resolve `auto` to a 16-bit type that the hardware supports, or else to fp32.

    Training needs bf16's range. Inference prefers fp16's three extra mantissa bits, and takes bf16 only with
    `allow_bf16`, since its rounding noise doubles the work of an adaptive solver.
    """
    if flag != "auto":
        return flag
    if device.type == "cuda":
        return "bf16" if training and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # $ATEN_CPU_CAPABILITY can restrict torch to an older instruction set than the CPU's.
    features = torch.cpu.get_capabilities() if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
    if not training and features.get("amx_fp16"):
        return "fp16"
    has_bf16 = features.get("avx512_bf16") or features.get("amx_bf16")
    return "bf16" if has_bf16 and (training or allow_bf16) else "fp32"


def configure_tf32(flag: str) -> None:
    """Allow TF32 unless --precision is fp32. The setting is process-wide, so only a script's main() calls this."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = flag != "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, HALF_DTYPES.get(precision), enabled=precision in HALF_DTYPES)
