"""Where GDS is refused. tests/gpu/test_cufile.py drives it."""

import pytest
from support import TIGHT, Model, Side

from teraio_lightning import ConfigError


@pytest.mark.parametrize(("options", "reason"), [({}, "not on a GPU"), ({"checksums": True}, "checksums")])
def test_insisting_on_gds_fails_with_the_reason(options, reason):
    with pytest.raises(ConfigError, match=reason):
        Side(TIGHT | options | {"backend": "gds"}).fit(Model(depth=1))
