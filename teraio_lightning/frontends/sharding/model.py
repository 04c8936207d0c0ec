"""Watches over a model that FSDP2 has sharded, whether `automatic` or the user's own code asked for that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.blocks import repeated_blocks
from teraio_lightning.frontends.sharding import automatic, private
from teraio_lightning.frontends.sharding.order import WAY_OUT, order
from teraio_lightning.frontends.sharding.tensor import ShardedTensor, averaged_like
from teraio_lightning.frontends.sharding.unit import UNIT, Unit
from teraio_lightning.runtime.splitting import runs_within
from teraio_lightning.units import MIB

_BUCKET = 16 * MIB


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or any(isinstance(p, DTensor) for p in module.parameters())


class ShardedModel:
    """Owns what DDP would do and FSDP2 does not: buffers, whole parameters, and unused ones."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh) -> None:
        """The module is sharded, on its device, and has its values."""
        self._module, self._group, self._device = module, mesh.get_group(), mesh.device_type
        self._is_automatic, self._used = hasattr(module, automatic.RUN_AS_FORWARD), set[Tensor]()
        self._units: list[Unit] = [
            vars(child).get(UNIT)
            or Unit(name or type(child).__name__, child, is_automatic=self._is_automatic)
            for name, child in module.named_modules()
            if isinstance(child, FSDPModule)
        ]
        blocks = [vars(block)[UNIT] for block in repeated_blocks(module) if UNIT in vars(block)]
        for unit, following in pairwise(blocks if self._device == "cuda" else ()):
            if unit.name.rpartition(".")[0] == following.name.rpartition(".")[0]:
                unit.following = following
        if self._is_automatic:
            private.start_as_root(module)  # or the first unit that a hook calls would take that role
        for parameter in self._gathered():
            parameter.__class__ = ShardedTensor
        whole = self._whole()
        if self._is_automatic and whole:
            private.broadcast_coalesced(list(whole.values()), self._group)
        elif self._group.size() > 1 and (name := next((n for n in whole if whole[n].requires_grad), None)):
            raise ConfigError(
                f"{name} is trainable, but no fully_shard call covers it, so each rank would train its own. "
                f"Pass its module to fully_shard too, or leave sharding to teraio_fsdp. {WAY_OUT}"
            )
        self.broadcast_buffers()

    def run(self, step: Callable[[], Any]) -> Any:
        return getattr(self._module, automatic.RUN_AS_FORWARD)(step) if self._is_automatic else step()

    def broadcast_buffers(self) -> None:
        ignored = private.names_that_ddp_ignores(self._module)
        named = self._module.named_buffers()
        buffers = [
            buffer for name, buffer in named if name not in ignored and not isinstance(buffer, DTensor)
        ]
        if buffers and self._group.size() > 1:
            order().check("the broadcast of buffers")
            private.broadcast_coalesced(buffers, self._group)

    def reshard(self) -> None:
        """FSDP2 leaves a unit gathered after an exception, and its root until a backward pass."""
        for unit in self._units:
            unit.reshard()

    def lend_shards(self) -> None:
        """For a rank that has run out of batches: takes part in the gathers of those that have not."""
        order().follow({f"the gather of {unit.name}": unit.gather_for_others for unit in self._units})

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Surrounds a backward pass, and leaves the gradients as DDP would."""
        sharded = self._gathered()
        had_gradients = {p for p in sharded if p.grad is not None}
        with ExitStack() as hooks:
            for parameter, gathered in sharded.items():
                if not parameter.requires_grad:
                    continue
                if gathered is not None and gathered.requires_grad:
                    hook = partial(self._on_gradient, parameter, private.gradient_hooks(parameter))
                    hooks.enter_context(gathered.register_hook(hook))
                laid_out = partial(averaged_like, parameter=parameter)
                hooks.enter_context(
                    parameter.register_hook(partial(self._on_gradient, parameter, [laid_out]))
                )
            yield
        whole = [p for p in self._whole().values() if p.requires_grad and self._is_automatic]
        # A unit that does not reduce in this pass has no gradient yet, and is judged when it has.
        reduced = [p for p in sharded if p.grad is not None]
        used = [p in self._used or p in had_gradients for p in reduced] + [p.grad is not None for p in whole]
        self._used.difference_update(reduced)
        order().check("the end of the backward pass")
        users = torch.tensor(used, dtype=torch.int32).to(self._device, non_blocking=True)
        dist.all_reduce(users, group=self._group)
        # Reading the sum waits for the GPU. A rank that has used every parameter itself can do without it.
        for parameter, count in zip(reduced + whole, used if all(used) else users.tolist(), strict=True):
            if not count:  # FSDP2 has reduced zeros, on which AdamW would still move the parameter
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._average([parameter for parameter in whole if parameter.grad is not None])

    def _on_gradient(self, parameter: Tensor, hooks: list[Callable[..., Any]], gradient: Tensor) -> Tensor:
        """FSDP2 ignores the hooks of a sharded parameter, so they are called for the gathered one."""
        self._used.add(parameter)
        for hook in hooks:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    @torch.no_grad()
    def _average(self, parameters: list[Any]) -> None:
        for _, alike in groupby(sorted(parameters, key=lambda p: str(p.dtype)), lambda p: p.dtype):
            gradients = []
            for parameter in alike:
                parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
            for run in runs_within([gradient.nbytes for gradient in gradients], _BUCKET):
                some = gradients[run]
                bucket = torch.cat([gradient.flatten() for gradient in some]).div_(self._group.size())
                dist.all_reduce(bucket, group=self._group)
                for gradient, part in zip(some, bucket.split([g.numel() for g in some]), strict=True):
                    gradient.copy_(part.view(gradient.shape))

    def _gathered(self) -> dict[Any, Tensor | None]:
        return {
            p: whole for unit in self._units for p, whole in private.gathered_by_shard(unit.module).items()
        }

    def _whole(self) -> dict[str, Any]:
        gathered, ignored = self._gathered(), private.names_that_ddp_ignores(self._module)
        managed = {*gathered, *gathered.values()}
        return {n: p for n, p in self._module.named_parameters() if p not in managed and n not in ignored}
