"""The checks and corrections around each module that was passed to `fully_shard`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.sharding import backward, private
from teraio_lightning.frontends.sharding.escapes import Escapes, Replacement, put_back
from teraio_lightning.frontends.sharding.order import WAY_OUT, order
from teraio_lightning.frontends.sharding.overlap import reductions
from teraio_lightning.session import Session
from teraio_lightning.torch_private import base_of, in_backward, tree_leaves, tree_map

UNIT = "teraio_unit"  # the attribute in which a module keeps its `Unit`, which outlasts a Trainer


class Unit:
    """Owns the hooks of one such module."""

    def __init__(self, name: str, module: Any, *, is_automatic: bool) -> None:
        """A model that shards itself keeps FSDP2's own backward pass, and so its bits."""
        self.name, self.module, self._writes = name, module, list[object]()
        self._has_weights, self._starts = bool(private.gathered_by_shard(module)), list[int]()
        self._copied_attributes: list[Replacement] = []
        self._in_graph: backward.Reachable | None = None
        setattr(module, UNIT, self)
        private.use_the_training_stream(module)
        private.gather_outside_inference_mode(module)
        private.announce_collectives(module, lambda collective: order().check(f"the {collective} of {name}"))
        self.following: Unit | None = None  # the next block of its list, whose gather it starts
        self._gathered_from: list[object] = []  # the shards' counts of writes, as such a gather started
        reductions.attach_to(module)
        if is_automatic and self._has_weights:
            private.leave_the_graph_alone(module)
            self._in_graph = backward.Reachable(_weakly(self._gather), _weakly(self._reduce))
        module.register_forward_pre_hook(self._before_gathering, prepend=True)
        module.register_forward_pre_hook(self._before_forward)
        module.register_forward_hook(self._after_forward, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_freeing, always_call=True)

    def gather_for_others(self) -> None:
        self.reshard()
        self.module.unshard()
        self.module.reshard()

    def reshard(self) -> None:
        """Also drops a gather that was started for a call that never came."""
        if private.is_being_gathered(self.module):
            self.module.unshard()
        self.module.reshard()

    def _gather_early(self) -> None:
        if not private.is_being_gathered(self.module):
            self._gathered_from = self._count_writes(self._shards())
            self.module.unshard(async_op=True)

    def enter_backward(self) -> None:
        """For a hook that needs the weights, and may run before the one that would gather them."""
        if self._in_graph:
            backward.enter(self._in_graph)

    def _gather(self) -> None:
        self._refuse_second_order()
        private.pre_backward(self.module)

    def _reduce(self) -> None:
        private.post_backward(self.module)

    @private.not_compiled
    def _before_gathering(self, *_: Any) -> None:
        self._starts.append(private.next_node_number())
        is_early = self._gathered_from and private.is_being_gathered(self.module) and not in_backward()
        if is_early and self._gathered_from != self._count_writes(self._shards()):
            self.reshard()
        self._gathered_from = []
        if name := private.replaced_parameter(self.module):
            raise ConfigError(
                f"{self.name} is called with another tensor in the place of its {name}, as by "
                f"torch.func.functional_call. FSDP2 would ignore that, and use the stored weight. {WAY_OUT}"
            )

    @private.not_compiled
    def _before_forward(self, *_: Any) -> None:
        put_back(self._copied_attributes)
        self._writes, self._copied_attributes = self._count_writes(self._gathered()), []
        if self.following and self._writes and not in_backward():  # only a session would see later writes
            self.following._gather_early()

    @private.not_compiled
    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self._writes != self._count_writes(self._gathered()):
            raise ConfigError(
                f"{self.name} changes a parameter in its forward, where FSDP2 gives it a copy that is then "
                f"thrown away. Change it in a hook such as on_train_batch_end. {WAY_OUT}"
            )
        if self._has_weights:
            escapes = Escapes(self._gathered())
            self._copied_attributes = escapes.copy_from_attributes(module)
            escapes.copy_from([*args, *kwargs.values()])
            output = escapes.copy_from(output)
        return output if self._in_graph else self._guard_hooks_of_fsdp2(output)

    @private.not_compiled
    def _after_freeing(self, *_: Any) -> None:
        start = self._starts.pop() if self._starts else None  # an earlier hook may have raised
        if self._in_graph and start is not None:
            backward.note_call(self._in_graph, start)

    def _guard_hooks_of_fsdp2(self, output: Any) -> Any:
        results = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if results and self._has_weights:
            results[0].register_hook(self._refuse_second_order)
        # An in-place operator on a view would drop the hook by which FSDP2 gathers for backward.
        copies = {id(result): result.clone() for result in results if base_of(result) is not None}
        return tree_map(lambda leaf: copies.get(id(leaf), leaf), output) if copies else output

    def _refuse_second_order(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            raise ConfigError(
                f"A backward pass with create_graph=True goes through {self.name}, whose gathered weights "
                f"FSDP2 frees too early for that. Leave out the gradient penalty. {WAY_OUT}"
            )

    def _gathered(self) -> list[Tensor]:
        return [whole for whole in private.gathered_by_shard(self.module).values() if whole is not None]

    def _shards(self) -> list[Tensor]:
        return [private.local_of(shard) for shard in private.gathered_by_shard(self.module)]

    def _count_writes(self, tensors: list[Tensor]) -> list[object]:
        """The gate's counts also show a write through `.data`, which PyTorch's own do not."""
        if not (session := Session.current) or not session.is_open:
            return []
        records = session.memory.exclusively(session.memory.registry.gather, tensors)
        return [(record, record.version - record.exposures) for record in records]


def _weakly(method: Callable[[], None]) -> Callable[[], object]:
    """Calls are remembered for long, and must not keep a model alive."""
    return partial(lambda reference: (alive := reference()) and alive(), weakref.WeakMethod(method))
