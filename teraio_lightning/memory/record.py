"""One tracked storage. Tracking storages, not tensors, makes views and tied weights no special case."""

from __future__ import annotations

from torch import Tensor

from teraio_lightning.backends.copies import Copy
from teraio_lightning.backends.io_threads import Transfer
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

    # `Residency` alone changes these.
    ssd_copy: Copy | None = None  # kept until the storage changes
    checksum: Tensor | None = None  # of its copies, once a weight has been exposed
    transfer: Transfer | None = None  # to or from a drive
    buffer: Storage | None = None  # the memory that such a transfer reads into

    def __index__(self) -> int:
        """So that the gate's functions take the record itself."""
        return self.key

    def __call__(self) -> Storage | None:
        return storage_if_alive(self.storage)

    @property
    def is_pinned(self) -> bool:
        """Whether code that the gate cannot see may be using its memory."""
        return bool(self.pins or self.loans)

    def set_label(self, label: tuple[Kind, str]) -> None:
        self.label, self.is_weight = label, label[0] == "weights"
