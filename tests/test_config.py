"""Options as people type them."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

from teraio_lightning import ConfigError, TeraIOFSDPStrategy, TeraIOStrategy
from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.config import Share

A, B = Path("/a"), Path("/b")


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(
            ("memory_budget", text, 20 * 10**9)
            for text in ("20GB", "20 gb", 2e10, "2e10", "20G", " 20GB\r\n", "20_000_000_000")
        ),
        *(("memory_budget", text, 20 << 30) for text in ("20GiB", "20 gib", "20Gi", '"20GiB"', 20 << 30)),
        ("memory_budget", "1.5GiB", 3 << 29),
        ("memory_budget", "80%", Share(0.8)),
        ("memory_budget", "80 %", Share(0.8)),
        *(("host_memory", text, 0) for text in (0, "0", "none", "0%")),
        *(("ssd_bandwidth", text, 3 * 10**9) for text in ("3GB/s", "3 GB", 3e9)),
        *(
            ("offload_dirs", text, (A, B))
            for text in (["/a", B], "/a,/b", "/a:/b", '["/a", "/b"]', "[/a, /b]", '"/a,/b"', "'/a','/b'")
        ),
        ("offload_dirs", "~/ssd", (Path.home() / "ssd",)),
        ("offload_dirs", OmegaConf.create(["/a", "/b"]), (A, B)),
        ("offload_dirs", OmegaConf.create({0: "/a", 1: ["/a", "/b"]}), {0: (A,), 1: (A, B)}),
        ("offload_dirs", '{"0": "/a", "1": ["/b"]}', {0: (A,), 1: (B,)}),
        *(("offload_dirs", text, {0: (A,), 1: (B,)}) for text in ("0:/a,1:/b", "0=/a, 1=/b", "{0:/a,1:/b}")),
        ("backend", "GDS", "gds"),
        ("recompute", "false", False),
        ("profile_steps", "3", 3),
    ],
)
def test_accepted(name, typed, meant, monkeypatch):
    assert getattr(TeraIOStrategy(**{name: typed}).config, name) == meant
    if isinstance(typed, str):
        monkeypatch.setenv(f"TERAIO_{name.upper()}", typed)
        assert getattr(TeraIOFSDPStrategy().config, name) == meant


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(
            ("memory_budget", text)
            for text in ("lots", "20 gigs", -1, 0, 0.8, 20, "120%", True, float("nan"), "20,5GB", "1 GB each")
        ),
        *(("offload_dirs", text) for text in ([], "", 7, {"first": "/a"}, "[/a")),
        ("ssd_bandwidth", 0),
        ("profile_steps", 0),
        ("backend", "nvme"),
        ("checksums", "maybe"),
    ],
)
def test_refused_with_what_would_work(name, typed):
    with pytest.raises(ConfigError, match=f"{name}=.* Give "):
        TeraIOStrategy(**{name: typed})


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        *(("ssd_bandwidth", number, '"7000MB"') for number in (7000, "7000", "7000/s", 7e3)),
        *(
            (name, number, '"32768MB"')
            for name in ("host_memory", "memory_budget")
            for number in (32768, "32768")
        ),
        *(
            (name, text, r"\$NO_SUCH is not set")
            for name in ("offload_dirs", "plan_file")
            for text in ("$NO_SUCH/x", "${NO_SUCH}")
        ),
        *(
            ("offload_dirs", text, "Linux")
            for text in ("D:\\offload", "C:/x", "s3://bucket", "/a;/b", '"/a', "~no_such_user/x", "%TEMP%")
        ),
    ],
)
def test_what_would_be_misread_is_refused_with_the_cause(name, typed, cause):
    with pytest.raises(ConfigError, match=cause):
        TeraIOStrategy(**{name: typed})


@pytest.mark.parametrize("kind", [TeraIOStrategy, TeraIOFSDPStrategy])
def test_a_misspelt_name_suggests_the_right_one(kind, monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'offload_dirs'"):
        kind(offload_dir="/a")
    monkeypatch.setenv("TERAIO_MEMORY_BUGDET", "1GB")
    with pytest.raises(ConfigError, match="Did you mean 'TERAIO_MEMORY_BUDGET'"):
        kind()


def test_a_keyword_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("TERAIO_MEMORY_BUDGET", "1GB")
    assert TeraIOStrategy(memory_budget="2GB").config.memory_budget == 2 * 10**9


def test_a_rank_without_a_directory_is_named():
    with pytest.raises(ConfigError, match="but not 1"):
        TeraIOStrategy(offload_dirs={0: "/a"}).config.directories(1)


def test_free_memory_respects_the_tightest_cgroup(tmp_path):
    (tmp_path / "membership").write_text("0::/job/step\n")
    for group, limit in (("job", "1000000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 400000\nfile 500000\n")
    assert free_host_memory(tmp_path / "membership", tmp_path) == 600_000
