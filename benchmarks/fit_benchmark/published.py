"""Other people's models, from their own packages.

Dropout is off, as each contender draws its own numbers, and they have to reach the same loss.
"""

import torch
from torch import nn

from .workloads import Workload


def build(workload: Workload) -> nn.Module:
    name = workload.network
    if workload.package == "torchvision":
        import torchvision

        if name == "mobilenet_v2":
            return _with_zero_residuals(torchvision.models.mobilenet_v2(dropout=0.0))
        return torchvision.models.get_model(name, zero_init_residual=True)
    if workload.package == "timm":
        import timm

        return timm.create_model(name, **({"img_size": workload.shape[1]} if "vit" in name else {}))
    return _Logits(_small_gpt2(workload))


def _with_zero_residuals(model: nn.Module) -> nn.Module:
    """Or the first steps are so chaotic that even PyTorch's two loops end far apart."""
    for block in model.modules():
        if getattr(block, "use_res_connect", False):
            nn.init.zeros_(block.conv[-1].weight)
    return model


def _small_gpt2(workload: Workload) -> nn.Module:
    import transformers

    sizes = {"n_layer": 4, "n_embd": 384, "n_head": 6, "n_positions": workload.shape[0]}
    tokens = {"vocab_size": workload.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(use_cache=False, **sizes, **tokens, **dropouts)
    return transformers.GPT2LMHeadModel(config)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits
