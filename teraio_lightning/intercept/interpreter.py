"""Keeps finalizers and the display of warnings out of the runtime.

See Note [The user's code] in gate/collector.h.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from teraio_lightning.gate.library import native, postpone
from teraio_lightning.patching import patched


@contextmanager
def keeping_user_code_out() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(patched("show_warning", postpone))
        undo.enter_context(patched("collector", _users_setting))
        gc.callbacks.append(native.around_collection)
        undo.callback(_remove_callback)
        yield


def collect_if_overdue(*, fully: bool) -> None:
    """Between batches. I/O threads that are never all idle would otherwise keep the collector paused.

    After planning a full collection is soon due, and its pause would falsify a step that is measured.
    """
    (young, middle, _), (most_young, most_middle, _) = gc.get_count(), gc.get_threshold()
    if (fully or young > most_young) and most_young and native.wants_collector():
        gc.collect(2 if fully else int(middle > most_middle))


def _remove_callback() -> None:
    gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not native.around_collection]


def _users_setting(original: Callable[[], object]) -> bool | None:
    if original.__name__ == "isenabled":
        return bool(native.wants_collector())
    native.want_collector(original.__name__ == "enable")
    return None
