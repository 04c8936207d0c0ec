"""Python runs this at start-up in each process below `teraio run`, which has put its folder on PYTHONPATH."""

import importlib.util
import os
import sys
from contextlib import suppress

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):  # the one that this has hidden
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
with suppress(ImportError):  # a Python of another environment
    importlib.import_module("teraio_lightning.tools.run").join_run()
