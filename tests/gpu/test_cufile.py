"""The real kvikio and cuda-bindings on the stand-in's cuFile. It shows only that the calls are right."""

import ctypes
import os

import pytest
from cuda_support import DATA, compare_on_gpu, delayed_model
from support import MIB, STANDIN, TIGHT, Model, Side, batches, compare

from teraio_lightning import ConfigError, OffloadError

pytestmark = pytest.mark.skipif(not STANDIN, reason="drives the stand-in's cuFile")

LIBRARY = ctypes.CDLL(None)


def switch(name):
    return ctypes.c_long.in_dll(LIBRARY, f"standin_gds_{name}")


@pytest.fixture(autouse=True)
def _a_machine_with_gds(monkeypatch, tmp_path):
    (tmp_path / "cufile.json").write_text("{}")
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "cufile.json"))
    yield
    switch("present").value, switch("failing").value = 1, 0
    LIBRARY.cuFileDriverClose_v2()
    assert LIBRARY.standin_gds_buffers() == 0


def scenario(side):
    return side.fit(Model(depth=2), batches(3))


def test_every_transfer_is_registered_aligned_and_off_the_default_stream():
    transfers = (ctypes.c_long * 2).in_dll(LIBRARY, "standin_gds_transfers")
    direct, others = transfers
    watch = compare_on_gpu(delayed_model, DATA(4), options={"backend": "gds", "host_memory": 0}, steady=1)
    assert watch.session.store.paths == ["GPUDirect Storage"]
    assert transfers[0] > direct + 200 and transfers[1] == others


@pytest.mark.small_budget
def test_odd_sizes():
    assert compare(lambda side: side.fit(Model(depth=2), batches(3, length=37))).session.store.paths == [
        "GPUDirect Storage"
    ]


@pytest.mark.small_budget
def test_cufiles_own_posix_fallback_is_not_called_gds():
    switch("present").value = 0
    with pytest.raises(ConfigError, match="load nvidia-fs"):
        scenario(Side(TIGHT | {"backend": "gds"}))
    assert compare(scenario).session.store.paths[0].startswith("POSIX")
    assert "CUFILE_ALLOW_COMPAT_MODE" not in os.environ
    LIBRARY.cuFileDriverOpen()  # as another library would, with the fallback allowed
    with pytest.raises(ConfigError, match="CUFILE_ALLOW_COMPAT_MODE=false"):
        scenario(Side(TIGHT | {"backend": "gds"}))


def test_a_missing_configuration_is_named(monkeypatch):
    monkeypatch.setattr(
        os.path, "exists", lambda path, real=os.path.exists: "cufile" not in str(path) and real(path)
    )
    with pytest.raises(ConfigError, match=r"cufile\.json"):
        scenario(Side(TIGHT | {"backend": "gds"}))


@pytest.mark.small_budget(room=256 * MIB)  # for the registered buffers
def test_a_failed_transfer_is_an_offload_error():
    model = Model(depth=2)
    model.on_train_start = lambda: setattr(switch("failing"), "value", 1)
    with pytest.raises(OffloadError):
        Side(TIGHT | {"backend": "gds"}).fit(model)
