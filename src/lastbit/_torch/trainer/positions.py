"""Numbers a left-padded text's tokens from its first real one, as `generate` does and a plain forward pass does not."""

import inspect
from typing import Any

import torch
from torch import Tensor


def number_from_first_token(model: Any) -> None:
    """For a model of transformers, perhaps inside PEFT's. Any other is left alone."""
    if not hasattr(model, "get_decoder") or model.config.is_encoder_decoder:
        return
    backbone = model.get_decoder()
    if not isinstance(backbone, torch.nn.Module) or not hasattr(backbone, "config"):  # some call their head "decoder"
        backbone = model.base_model
    # RoBERTa and its like skip the padding themselves, and do not count from 0.
    skips_padding = any(hasattr(module, "create_position_ids_from_input_ids") for module in backbone.modules())
    if "position_ids" in inspect.signature(backbone.forward).parameters and not skips_padding:
        backbone.register_forward_pre_hook(_add_positions, with_kwargs=True)


def _add_positions(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mask = kwargs.get("attention_mask")
    given = kwargs.get("position_ids") is not None
    if given or not isinstance(mask, Tensor) or mask.ndim != 2 or mask[:, 0].all():
        return
    tokens = next(x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
    padding = (mask != 0).int().argmax(1, keepdim=True)
    positions = (torch.arange(mask.shape[1], device=mask.device) - padding).clamp(min=0)
    kwargs["position_ids"] = positions[:, -tokens.shape[1] :]  # the mask also covers any tokens in the cache
