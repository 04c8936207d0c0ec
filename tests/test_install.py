"""A wheel and a git URL give the same package, which trains outside the checkout."""

import os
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
    for name in ("callbacks", "configs"):  # as in a clone without symbolic links
        (link := Path("source/teraio_lightning", name)).unlink()
        link.write_text(f"../{name}")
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
    sources = (
        path
        for folder, _, names in os.walk(ROOT / "teraio_lightning", followlinks=True)
        for path in map(Path(folder).joinpath, names)
    )
    assert shipped == {
        str(path.relative_to(ROOT / "teraio_lightning")) for path in sources if path.suffix != ".pyc"
    }
    assert {path.name for path in Path("wheel").iterdir() if "dist-info" not in path.name} == {
        "teraio_lightning",
        "bin",
    }
    shutil.copytree(ROOT / "examples", "examples")
    variables = {"CUDA_VISIBLE_DEVICES": "", "TERAIO_OFFLOAD_DIRS": "ssd"}
    script = "import runpy, sys; del sys.argv[0]; sys.path.append('examples'); "
    script += "runpy.run_path(sys.argv[0], run_name='__main__'); "
    script += "print(sys.modules['teraio_lightning.callbacks'])"
    for place, *command in (
        ("wheel", "examples/hydra_app.py", "trainer.max_steps=2", "data.length=64"),
        (
            "git",
            "examples/cli.py",
            "fit",
            "--config=examples/cli.yaml",
            "--trainer.max_steps=2",
            "--data.length=64",
        ),
    ):
        done = run_python("-c", script, *command, PYTHONPATH=str(tmp_path / place), **variables)
        assert (
            f"{place}/teraio_lightning/callbacks" in done.stdout
            and "SSD reads per step" in done.stdout + done.stderr
        )
