"""One tracked storage. Tracking storages, not tensors, makes views and tied weights no special case."""

from __future__ import annotations

from math import inf

from torch import Tensor

from teraio_lightning.backends.copies import Copy
from teraio_lightning.backends.transfer import Transfer
from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import Record
from teraio_lightning.memory.names import Name
from teraio_lightning.planner.trace import Kind
from teraio_lightning.torch_private import Storage, storage_if_alive


class StorageRecord(Record):
    """The gate's record of a storage, with what only Python needs. It does not keep the storage alive."""

    __hash__ = object.__hash__

    key: int  # the record's own address, by which the gate knows it
    owner: object  # keeps the gate's part allocated

    label: tuple[Kind, str] | None = None
    exposures = 0  # the part of `version` that counts pointers and arrays handed out, and not writes
    stays_resizable = False  # its owner resizes it, as FSDP2 does, so it must not end as a mapping
    name: Name | None = None  # once it has been adopted, or its address has been taken
    skew = 0  # of the original address from PyTorch's alignment, since kernels may round by it
    due: float = inf  # when the plan next uses it

    # `Residency` alone changes these, and the state.
    ssd_copy: Copy | None = None  # kept until the storage changes
    host_copy: Copy | None = None  # likewise, or until its room is wanted while the storage is resident
    checksum: Tensor | None = None  # of those copies, once a weight has been exposed
    exposed = False  # to code that may have written unseen, since the copies were last known to be right
    transfer: Transfer | None = None
    buffer: Storage | None = None  # memory that a transfer uses, which must not be freed before that ends

    def __call__(self) -> Storage | None:
        return storage_if_alive(self.storage)

    def set_label(self, label: tuple[Kind, str]) -> None:
        self.label, self.is_weight = label, label[0] == "weights"

    def watch(self) -> None:
        """From now on, a write to it or a pointer to it wakes Python first."""
        self.watched = True
        native.arm(self.key)
