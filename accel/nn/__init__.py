"""Layers and initialisers that give the same weights on every backend, sharded or not."""

from accel.nn.functional import attention_mask_func, erf_gelu, one_hot, openai_gelu, sharpen
from accel.nn.init import gather_and_init, init_method_normal, scaled_init_method_normal
from accel.nn.layers import get_embedding_layer, get_linear_layer
from accel.nn.mlp import LlamaMLP
from accel.nn.model_init import init_model
from accel.nn.surgery import resize_embedding

__all__ = [
    "LlamaMLP",
    "attention_mask_func",
    "erf_gelu",
    "gather_and_init",
    "get_embedding_layer",
    "get_linear_layer",
    "init_method_normal",
    "init_model",
    "one_hot",
    "openai_gelu",
    "resize_embedding",
    "scaled_init_method_normal",
    "sharpen",
]
