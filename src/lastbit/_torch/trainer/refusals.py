"""The settings of a trainer under which a step would still depend on how it is split."""

from typing import Any

from ..._frameworks.torch.memory import is_dtensor
from .split import Split

# TRL's ways to sample that no seed for each text reaches.
_OTHER_SAMPLERS = "use_vllm", "use_transformers_continuous_batching", "tools", "environment_factories"


def check(trainer: Any, any_split: bool) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2):
        raise ValueError("DeepSpeed and the older FSDP round each rank's gradients; use DDP or FSDP2")
    if args.n_gpu > 1:
        raise ValueError("DataParallel rounds each GPU's gradients; start one process for each, with torchrun")
    if trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError("context parallelism rounds each rank's part of attention; set cp_size and sp_size to 1")
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size changes a step's size to suit the machine; set it to False")
    if args.world_size > 1 and not args.average_tokens_across_devices:
        raise ValueError("each rank would count only its own tokens; set average_tokens_across_devices=True")
    if _averages_by_itself(trainer):
        raise ValueError(
            "Trainer would round the gradients of the parameters that were added after the model was sharded; "
            "load the model whole, and pass fsdp=True to its TrainingArguments"
        )
    if trainer.accelerator.split_batches:
        raise ValueError("with split_batches a micro-batch's size depends on the number of ranks; set it to False")
    if args.dataloader_num_workers and not args.dataloader_in_order:
        raise ValueError("the workers' timing would choose each step's examples; set dataloader_in_order=True")
    if Split.of(trainer, any_split).ranks > 1:
        _check_sampling(trainer)
    if any_split:
        _check_loss(trainer)


def _check_sampling(trainer: Any) -> None:
    for name in _OTHER_SAMPLERS:
        if getattr(trainer, name, None):
            raise ValueError(f"with {name}, the sampled texts depend on the ranks; leave it out, or use one rank")


def _check_loss(trainer: Any) -> None:
    if getattr(trainer, "calculate_KL", False):
        raise ValueError(
            "KTO estimates a divergence from the examples of a micro-batch, so it depends on the split; "
            'set loss_type="apo_zero_unpaired", or pass split="fixed"'
        )
    if _balances_experts(trainer):
        raise ValueError(
            "the loss that balances the experts compares the tokens within a micro-batch, so it depends on the split; "
            'set router_aux_loss_coef to 0, or pass split="fixed"'
        )


def _averages_by_itself(trainer: Any) -> bool:
    is_sharded = getattr(trainer.model, "is_distributed_loading_by_transformers", False)
    has_other_data = trainer.accelerator.num_processes > trainer.get_tp_size()
    whole = (x.requires_grad and not is_dtensor(x) for x in trainer.model.parameters())
    return bool(is_sharded and has_other_data and any(whole))


def _balances_experts(trainer: Any) -> bool:
    """TRL's trainers decide that for themselves."""
    config = getattr(trainer.model, "config", None)
    if hasattr(config, "get_text_config"):
        config = trainer.model.config.get_text_config()
    by_model = getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0)
    return bool(getattr(trainer, "aux_loss_enabled", by_model))
