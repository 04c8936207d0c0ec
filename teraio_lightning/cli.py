"""The `teraio` command."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

from teraio_lightning.errors import ConfigError, TeraIOError

# Each command imports what it needs: PyTorch and Lightning take seconds, which `--help` must not.

_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
ESTIMATE_OPTIONS = {
    "batch_size": ("sequences in one batch on one GPU", 1),
    "sequence_length": ("tokens in one sequence", 2048),
    "accumulate_grad_batches": ("batches in one optimizer step", 1),
    "precision": ("32-true, bf16-mixed or bf16-true", "32-true"),
    "gradient_clip_val": ("clip gradients by norm", None),
    "gpu": ("a100, h100, h100-nvl or rtx4090", "h100"),
    "devices": ("GPUs that the model is sharded over", 1),
    "memory_budget": ("of each GPU: a size or a share", "90%"),
    "ssd_bandwidth": ("of each GPU, in each direction", "6GB/s"),
    "host_memory": ("host RAM tier of each GPU", 0),
}


def main() -> int:
    try:
        if sys.argv[1:2] and sys.argv[1] in _TRAINER_COMMANDS:
            return _run_trainer()
        options = vars(_parser().parse_args())
        status: int = options.pop("run")(**options)
    except TeraIOError as error:
        print(f"teraio: {error}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("teraio", description="Train beyond device memory with Lightning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("doctor", help="show the device, the drives and whether GDS works")
    command.add_argument(
        "directories", nargs="*", metavar="DIR", help="default: where training would offload"
    )
    command.set_defaults(run=_doctor)

    command = commands.add_parser("estimate", help="simulate training a Hugging Face model; needs no GPU")
    command.add_argument(
        "model", help="a config.json, a directory, a hub name, llama3-8b, llama3-70b or granite-code-8b"
    )
    for name, (text, default) in ESTIMATE_OPTIONS.items():
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        kind = float if name == "gradient_clip_val" else str
        command.add_argument(
            *spellings, default=default, type=kind, metavar="X", help=f"{text} (default: %(default)s)"
        )
    command.add_argument("--no-recompute", dest="recompute", action="store_false", help="only offload")
    command.add_argument("--save", type=Path, metavar="FILE", help="keep the plan for `teraio report`")
    command.set_defaults(run=_estimate)

    command = commands.add_parser("report", help="turn a stored plan into an HTML page and a Perfetto trace")
    command.add_argument(
        "plan", type=Path, help="written by the plan_file option or `teraio estimate --save`"
    )
    command.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: the plan's name with .html"
    )
    command.set_defaults(run=_report)

    command = commands.add_parser("export", help="turn a checkpoint into one file or a Hugging Face folder")
    command.add_argument("checkpoint", help="sharded or not")
    command.add_argument("destination", help="the file to write, or with --model the folder")
    command.add_argument("--model", metavar="NAME", help="the hub name or directory that the model came from")
    command.add_argument(
        "--attribute", metavar="X", help="where the LightningModule keeps it, if it has several"
    )
    command.add_argument(
        "--no-weights-only", dest="weights_only", action="store_false", help="let the checkpoint run code"
    )
    command.set_defaults(run=_export)

    for name in _TRAINER_COMMANDS:
        commands.add_parser(name, help=f"LightningCLI's {name}, with the teraio strategy")
    return parser


def _run_trainer() -> int:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

    from teraio_lightning.config import OPTIONS, advice_for

    class Parser(LightningArgumentParser):
        """Suggests the option that a misspelt one was meant to be."""

        def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
            refused = re.search(r"TeraIO\w+'.*?'(\w+)' is not", message, re.DOTALL)
            super().error(
                f"{message}\n{advice_for(refused[1], OPTIONS)}" if refused else message, *args, **kwargs
            )

    sys.path.insert(0, os.getcwd())  # where `python main.py` would find the user's classes
    LightningCLI(trainer_defaults={"strategy": "teraio"}, parser_class=Parser)
    return 0


def _doctor(directories: list[str]) -> int:
    from teraio_lightning import doctor
    from teraio_lightning.config import TeraIOConfig

    chosen = TeraIOConfig.from_options(offload_dirs=directories or None).offload_dirs
    paths = [path for paths in chosen.values() for path in paths] if isinstance(chosen, dict) else chosen
    device, status = doctor.default_device(), 0
    print(*doctor.describe_machine(device), sep="\n")
    for path in dict.fromkeys(paths):
        try:
            for line in doctor.describe_directory(path, device):
                print(line, flush=True)
        except (ConfigError, OSError) as error:
            print(f"{path}: {error}")
            status = 1
    return status


def _estimate(save: Path | None, **options: Any) -> int:
    from teraio_lightning.estimation.estimate import estimate
    from teraio_lightning.reporting.output import check_writable

    if save:
        check_writable(save.expanduser())
    print("Tracing on fake tensors and planning...", file=sys.stderr)
    result = estimate(**options)
    print(result)
    if save:
        result.save(save)
    return 0


def _export(checkpoint: str, destination: str, **options: Any) -> int:
    from teraio_lightning.integrations.exporting import export

    export(checkpoint, destination, **options)
    print(f"Wrote {destination}")
    return 0


def _report(plan: Path, output: Path | None) -> int:
    from teraio_lightning.planning.files import load_plan
    from teraio_lightning.reporting.output import perfetto_path, write_report

    stored, page = load_plan(plan.expanduser()), (output or plan.with_suffix(".html")).expanduser()
    if plan.expanduser().resolve() in (page.resolve(), perfetto_path(page).resolve()):
        raise ConfigError(f"The report would overwrite {plan}. Name another file with --output.")
    write_report(stored, page)
    print(f"Wrote {page} and {perfetto_path(page)}")
    return 0
