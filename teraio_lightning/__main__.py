"""`python -m teraio_lightning` is the `teraio` command, for launchers such as torchrun."""

import sys

from teraio_lightning.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
