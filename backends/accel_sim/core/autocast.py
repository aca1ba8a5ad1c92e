"""Giving ops their autocast policies."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch


class Policies(NamedTuple):
    """Names of aten ops, separated by spaces. The fields are in the order of Policy in native/autocast.h."""

    lower: str = ""
    lower_first_argument: str = ""
    float32: str = ""
    widest: str = ""
    refused: str = ""


# The commonest ops of torch's own lists for accelerators (aten/src/ATen/autocast_mode.h).
DEFAULT = Policies(
    lower="""addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution einsum gru_cell linear lstm_cell matmul mm mv prelu scaled_dot_product_attention""",
    float32="""binary_cross_entropy_with_logits cdist cosine_similarity cumprod cumsum expm1 huber_loss kl_div
    l1_loss linalg_vector_norm log log10 log1p log2 logsumexp mse_loss nll_loss nll_loss2d norm pow prod reciprocal
    rsqrt smooth_l1_loss softplus sum""",
    widest="addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot",
)
# The ops that kinds of limit decide, first without the limits and then with them. A limit beats a vendor's lists.
_WITHOUT_LIMITS = Policies(float32="binary_cross_entropy exp group_norm layer_norm log_softmax softmax")
_WITH_LIMIT = {
    "autocast-softmax": Policies(lower="log_softmax softmax"),
    "autocast-exp": Policies(lower="exp"),
    "autocast-norm": Policies(lower_first_argument="batch_norm group_norm instance_norm layer_norm"),
    "autocast-product": Policies(lower="mul"),
    "autocast-embedding": Policies(float32="embedding"),
    "autocast-bce": Policies(refused="binary_cross_entropy"),
}


def register(policies: Policies, limits: Container[str]) -> None:
    layers = [_WITHOUT_LIMITS, policies, *(layer for limit, layer in _WITH_LIMIT.items() if limit in limits)]
    chosen = {name: policy for layer in layers for policy, names in enumerate(layer) for name in names.split()}
    known = set(torch._C._dispatch_get_all_op_names())
    for name, policy in chosen.items():
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            overload = f"{schema.name}.{schema.overload_name}".rstrip(".")
            if overload in known and not schema.is_mutable:
                torch.ops.accel_sim.set_autocast_policy(overload, policy)
