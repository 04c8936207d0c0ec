"""DeepSpeed's ZeRO-Offload and ZeRO-Infinity on one GPU, as peers for gpu_row.py.

Both checkpoint every block, as DeepSpeed's guides advise: neither offloads activations by itself. Bucket
sizes follow the model's width, by the formulas of Transformers' "auto" values.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch


def configuration(job: Any, net: Any, directory: str) -> dict[str, Any]:
    width, largest = net.config.hidden_size, max(parameter.numel() for parameter in net.parameters())
    place = {"device": "cpu", "pin_memory": True}
    zero = {"overlap_comm": True, "contiguous_gradients": True, "reduce_bucket_size": width * width}
    if job.method == "zero-offload":
        zero |= {"stage": 2, "offload_optimizer": place}
    else:
        place |= {"device": "nvme", "nvme_path": directory}
        zero |= {
            "stage": 3,
            "offload_optimizer": place | {"pipeline_read": True, "pipeline_write": True},
            "offload_param": place | {"buffer_size": 2 * largest, "buffer_count": 12},
            "sub_group_size": 10**8,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
        }
    return {
        "train_micro_batch_size_per_gpu": job.rows,
        "gradient_accumulation_steps": job.batches_a_step,
        "gradient_clipping": job.trainer.get("gradient_clip_val", 0),
        "bf16": {"enabled": "bf16" in job.trainer.get("precision", "")},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": zero,
        "aio": {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 4, "overlap_events": True},
    }


def train_with_zero(job: Any, module: Any, probe: Any, batches: torch.Tensor, directory: Path) -> None:
    """`module` and `probe` are gpu_row.py's, which Lightning would otherwise call."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    import deepspeed

    module.configure_model()
    module.net.gradient_checkpointing_enable({"use_reentrant": False})
    torch.distributed.init_process_group("gloo", f"file://{directory}/group", rank=0, world_size=1)
    config = configuration(job, module.net, str(directory))
    engine, *_ = deepspeed.initialize(
        model=module.net, model_parameters=module.net.parameters(), config=config
    )
    probe.on_train_start(None, module)
    for index, tokens in enumerate(batches.cuda()):
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        probe.on_train_batch_end(None, module, {"loss": loss.detach() / job.batches_a_step}, None, index)
    probe.on_train_end(None, module)
