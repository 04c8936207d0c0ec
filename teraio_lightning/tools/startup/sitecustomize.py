"""Python runs this at start-up in each process below `teraio run`, which has put its folder on PYTHONPATH.

That may be the Python of another environment, of any version, so this file keeps to old syntax.
"""

import atexit
import importlib.util
import os
import sys


def _say_that_teraio_is_missing() -> None:
    """At exit, so that it comes after the traceback of a job that did not fit."""
    if "torch" in sys.modules:
        print(
            f"teraio: nothing was offloaded, because this job ran on {sys.executable}, whose environment "
            "lacks teraio. Install it there, and use that environment's `teraio run`.",
            file=sys.stderr,
        )


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):  # the one that this has hidden
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
try:
    importlib.import_module("teraio_lightning.tools.run").join_run()
except ImportError:
    atexit.register(_say_that_teraio_is_missing)
