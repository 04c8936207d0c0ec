"""The gate is built once, without warnings, and Python and C++ agree on what they share."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from teraio_lightning import ConfigError
from teraio_lightning.gate import build, shared
from teraio_lightning.runtime import table


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_without_a_compiler_the_error_says_how_to_get_one(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ConfigError, match=r"no no-such-compiler.*apt install g\+\+"):
        build.find_or_build()


@pytest.fixture
def quick_compiler(monkeypatch, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f"#!/bin/sh\necho >>{tmp_path}/calls\nsleep 0.3\n"
        'for a; do case $a in -o*) seq 999 >"${a#-o}";; esac; done\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


def test_ranks_that_start_together_build_it_once(empty_cache, quick_compiler, tmp_path, capsys):
    with ThreadPoolExecutor() as pool:
        (path,) = set(pool.map(lambda _: build.find_or_build(), range(3)))
    assert (
        path.exists()
        and (tmp_path / "calls").read_text() == "\n"
        and capsys.readouterr().err.count("\n") == 1
    )


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-99], lambda data: data[:9] + bytes(99) + data[108:]],
    ids=["empty", "short", "zeroed"],
)
def test_a_damaged_binary_is_built_again(empty_cache, quick_compiler, damage):
    whole = (path := build.find_or_build()).read_bytes()
    path.write_bytes(damage(whole))
    assert build.find_or_build().read_bytes() == whole


def test_another_pytorch_or_source_gets_another_binary(monkeypatch, tmp_path):
    names = {build.file_name()}
    monkeypatch.setattr("torch.version.__version__", "9.9")
    names.add(build.file_name())
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    assert len(names | {build.file_name()}) == 3


def test_a_binary_in_the_package_needs_no_compiler(empty_cache, quick_compiler, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    build.build(tmp_path / build.file_name())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.find_or_build().parent == tmp_path


@pytest.mark.any_device  # for both of CI's PyTorch releases
def test_it_compiles_without_warnings(tmp_path):
    (tmp_path / "gate.partial").touch()
    build.build(
        tmp_path / "gate.so", ["-fsyntax-only", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]
    )


@pytest.mark.parametrize("structure", [shared.Record, shared.Facts, shared.Orders, shared.Status])
def test_python_declares_the_fields_of_shared_h(structure):
    body = re.search(
        rf"struct {structure.__name__} {{(.*?)}};",
        re.sub("//.*", "", (build.SOURCES / "shared.h").read_text()),
        re.S,
    )[1]
    declared = [
        (name, 1 if line.startswith("bool") else 8)
        for line in map(str.strip, body.split(";"))
        for name in re.findall(r"(\w+)(?:,|$)", line)
    ]
    assert declared == [(name, getattr(structure, name).size) for name, _ in structure._fields_]


@pytest.mark.parametrize("row", [table.Expected, table.Eviction])
def test_python_declares_the_rows_of_plan_h(row):
    body = re.search(
        rf"struct {row.__name__} {{\s*int64_t (.*?);", (build.SOURCES / "plan.h").read_text(), re.S
    )[1]
    assert tuple(map(str.strip, body.split(","))) == row._fields


def test_an_allocator_with_another_interface_is_refused(monkeypatch, tmp_path):
    path = "include/c10/cuda/CUDACachingAllocator.h"
    (tmp_path / path).parent.mkdir(parents=True)
    header = (build._TORCH / path).read_text()
    (tmp_path / path).write_text(
        header.replace("virtual void* raw_alloc(", "virtual void first(); virtual void* raw_alloc(", 1)
    )
    monkeypatch.setattr(build, "_TORCH", tmp_path)
    with pytest.raises(ConfigError, match="interface that teraio does not know"):
        build.build(tmp_path / "gate.so")
