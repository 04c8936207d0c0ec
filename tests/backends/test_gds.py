"""Where GDS is refused. tests/gpu/test_cufile.py drives it."""

import pytest
from support import TIGHT, Model, Side

from teraio_lightning import ConfigError


def test_insisting_on_gds_fails_with_the_reason():
    with pytest.raises(ConfigError, match="not on a GPU"):
        Side(TIGHT | {"backend": "gds"}).fit(Model(depth=1))
