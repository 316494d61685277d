"""Importing this adds two networks to MODELS, so that a test's checkpoint takes kilobytes and its step milliseconds."""

from functools import partial

from models import MODELS, DiT, UNet

MODELS["TinyDiT"] = partial(DiT, 16, 2, 2, 2)
MODELS["TinyUNet"] = partial(UNet, (8, 16), 1, (1,), 0.1)
