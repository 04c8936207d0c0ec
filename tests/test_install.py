"""A wheel and a git URL give the same package, which trains outside the checkout."""

import shutil
import subprocess
from pathlib import Path

from support import ROOT, run_python


def files_in(directory):
    return {path.relative_to(directory) for path in Path(directory).glob("teraio_lightning/**/*.*")}


def test_wheel_and_git_url(tmp_path):
    Path("source").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    for name in ("teraio_lightning", "callbacks", "configs"):
        shutil.copytree(
            ROOT / name, Path("source", name), symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init"],
        ["add", "."],
        [*identity, "commit", "--no-verify", "--no-gpg-sign", "-m", "source"],
    ):
        subprocess.run(["git", "-C", "source", *command], check=True, capture_output=True)
    # The wheel is built from the sdist.
    run_python("-m", "build", "--no-isolation", "--outdir=dist", "source")
    install = [
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
        "--target",
    ]
    run_python(*install, "wheel", *Path("dist").glob("*.whl"))
    run_python(*install, "git", f"git+file://{tmp_path}/source")

    assert files_in("wheel") == files_in("git")
    shipped = {str(path).removeprefix("teraio_lightning/") for path in files_in("wheel")}
    assert {
        "py.typed",
        "callbacks/monitor.py",
        "configs/teraio/strategy/ssd.yaml",
        "reporting/page.html",
    } <= shipped
    assert {path.name for path in Path("wheel").iterdir() if "dist-info" not in path.name} == {
        "teraio_lightning",
        "bin",
    }
    script = "import runpy, sys; print(runpy.run_path(sys.argv[1], run_name='__main__')['teraio_lightning'])"
    variables = {
        "PYTHONPATH": "wheel",
        "TERAIO_MEMORY_BUDGET": "64MiB",
        "TERAIO_OFFLOAD_DIRS": "ssd",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = run_python("-c", script, ROOT / "examples/minimal.py", **variables)
    assert "wheel/teraio_lightning" in done.stdout and "SSD reads per step" in done.stderr
