"""The `teraio` command."""

from __future__ import annotations

import argparse
import gc
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

from teraio_lightning import __version__
from teraio_lightning.config import OPTIONS, TeraIOConfig, advice_for, parse_count
from teraio_lightning.errors import ConfigError, TeraIOError

# Each command imports what it needs: PyTorch and Lightning take seconds, which `--help` must not.

_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
# Their defaults are those of `estimate`. For a plan file, the hardware defaults to that of its run.
ESTIMATE_OPTIONS = {
    "batch_size": "sequences in one batch on one GPU (default: 1)",
    "sequence_length": "tokens in one sequence, or patches in one image or video (default: 2048)",
    "accumulate_grad_batches": "batches in one optimizer step (default: 1)",
    "precision": "32-true (the default), bf16-mixed or bf16-true",
    "gradient_clip_val": "clip gradients by norm",
    "optimizer": "adamw (the default), adamw-8bit, adafactor or sgd",
    "lora_rank": "train adapters of this rank on all linear layers",
    "tokens": "give the training time for this many (default: 1B)",
    "gpu": "a preset such as rtx4090, rtx3060 or h100 (the default), or local: this machine",
    "gpu_memory": "in place of the preset's, as the next four are",
    "fp32_tflops": "what training sustains",
    "bf16_tflops": "what training sustains",
    "memory_bandwidth": "of the GPU's own memory, such as 900GB/s",
    "host_link": "in each direction, such as 24GB/s",
    "devices": "GPUs that the model is sharded over (default: 1)",
    "memory_budget": "of each GPU: a size or a share (default: 90%%)",
    "host_memory": "host RAM tier of each GPU (default: none)",
    "ssd_bandwidth": "of each GPU, in each direction (default: one drive of 6GB/s for all)",
    "ssd_write_bandwidth": "what the drive sustains once its cache is full (default: the same)",
    "ssd_endurance": "what the drive is rated to write (default: 1200TB)",
    "max_ssd_writes": "a cap, such as 10TB/day",
}


def main() -> int:
    try:
        if sys.argv[1:2] and sys.argv[1] in _TRAINER_COMMANDS:
            return _run_trainer()
        options = _parse(sys.argv[1:])
        status: int = options.pop("run")(**options)
    except TeraIOError as error:
        print(f"teraio: {error}", file=sys.stderr)
        return 1
    return status


def _parse(words: list[str]) -> dict[str, Any]:
    """An estimate refuses a script with advice, which an error about that script's flags would hide."""
    ends = [at + 1 for at, word in enumerate(words) if word.endswith(".py") and words[0] == "estimate"]
    return vars(_parser().parse_args(words[: ends[0]] if ends else words))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("teraio", description="Train beyond device memory.")
    parser.add_argument("--version", action="version", version=f"teraio {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser(
        "run",
        help="run an unchanged script, module or launcher with offloading",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [arguments]",
        allow_abbrev=False,
    )
    _add_teraios_options(command)
    command.add_argument("--report", metavar="FILE", help="write the HTML page about the plan at the end")
    command.add_argument(
        "--stop-after", "--stop_after", metavar="N", help="end after N steps, and say what would be faster"
    )
    command.add_argument("-m", dest="is_module", action="store_true", help="what follows is a module")
    command.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command.set_defaults(run=_run)

    command = commands.add_parser(
        "doctor", help="measure this machine, and check that training on it has stock's bits"
    )
    command.add_argument(
        "directories", nargs="*", metavar="DIR", help="default: where training would offload"
    )
    command.add_argument(
        "--seconds", type=float, default=10.0, help="of sustained writing to each (default: 10)"
    )
    command.set_defaults(run=_doctor)

    command = commands.add_parser(
        "estimate",
        help="simulate a Hugging Face model, or a run's plan file on other hardware; needs no GPU",
    )
    command.add_argument(
        "model",
        help="a plan file, a config.json, a directory, a hub name, llama3-8b, llama3-70b or granite-code-8b",
    )
    for name, text in ESTIMATE_OPTIONS.items():
        _add_option(command, name, text, float if name == "gradient_clip_val" else str)
    command.add_argument("--chunked-loss", action="store_true", help="make logits for 2,048 tokens at a time")
    command.add_argument("--gradient-checkpointing", action="store_true", help="of every block")
    command.add_argument("--load-in-4bit", action="store_true", help="keep the base under LoRA in 4 bits")
    command.add_argument("--no-advice", dest="advise", action="store_false", help="do not try other set-ups")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument("--no-recompute", dest="recompute", action="store_false", help="only offload")
    command.add_argument(
        "--no-override-checkpointing",
        dest="override_checkpointing",
        action="store_false",
        help="run every checkpointed function twice",
    )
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
        commands.add_parser(name, help=f"LightningCLI's {name}, with teraio's strategy and flags")
    return parser


def _add_teraios_options(command: argparse.ArgumentParser) -> None:
    for name, field in TeraIOConfig.model_fields.items():
        if field.annotation is bool:
            command.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction)
        else:
            _add_option(command, name, str(field.description).replace("%", "%%"))


def _add_option(command: argparse.ArgumentParser, name: str, text: str, kind: type = str) -> None:
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    command.add_argument(*spellings, default=argparse.SUPPRESS, type=kind, metavar="X", help=text)


def _run(command: list[str], stop_after: str | None, **options: Any) -> int:
    from teraio_lightning.tools.run import run

    command = command[command[:1] == ["--"] :]
    if not command:
        raise ConfigError("Name what to run: teraio run [options] script.py [arguments], or -m module.")
    steps = None if stop_after is None else parse_count("--stop-after", stop_after)
    return run(command[0], command[1:], stop_after=steps, **options)


def _run_trainer() -> int:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

    class Parser(LightningArgumentParser):
        """Suggests the option that a misspelt one was meant to be."""

        def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
            refused = re.search(r"TeraIO\w+'.*?'(\w+)' is not", message, re.DOTALL)
            super().error(
                f"{message}\n{advice_for(refused[1], OPTIONS)}" if refused else message, *args, **kwargs
            )

    class Cli(LightningCLI):
        """Trains with one of teraio's strategies, or not at all."""

        def before_instantiate_classes(self) -> None:
            trainer = self.config[str(self.subcommand)].trainer
            if trainer.strategy == "auto":  # as `--print_config` of any LightningCLI writes it
                trainer.strategy = "teraio"

        def after_instantiate_classes(self) -> None:
            if not hasattr(self.trainer.strategy, "session"):
                raise ConfigError(
                    f"The config's strategy, {type(self.trainer.strategy).__name__}, offloads nothing. Set "
                    'trainer.strategy to "teraio", which uses DDP on several devices, or to "teraio_fsdp".'
                )

    ours = argparse.ArgumentParser(f"teraio {sys.argv[1]}", add_help=False, allow_abbrev=False)
    _add_teraios_options(ours)
    flags, arguments = ours.parse_known_args()
    TeraIOConfig.from_flags(vars(flags))
    sys.path.insert(0, os.getcwd())  # where `python main.py` would find the user's classes
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # DDP starts ranks with `sys.argv`
    Cli(trainer_defaults={"strategy": "teraio"}, parser_class=Parser, args=arguments)
    return 0


def _doctor(directories: list[str], seconds: float) -> int:
    from teraio_lightning.tools import doctor

    chosen = TeraIOConfig.from_options(offload_dirs=directories or None).offload_dirs
    chosen = () if chosen == "none" else chosen
    paths = [path for paths in chosen.values() for path in paths] if isinstance(chosen, dict) else chosen
    status = 0
    for line, is_good in doctor.examine(list(dict.fromkeys(paths)), seconds):
        print(line, flush=True)
        status |= not is_good
    return status


def _estimate(save: Path | None, advise: bool, **options: Any) -> int:
    gc.set_threshold(50_000)  # or each collection would walk all that has been imported and traced
    from teraio_lightning.reporting.output import check_writable
    from teraio_lightning.tools.estimation.estimate import estimate
    from teraio_lightning.tools.estimation.result import as_json, describe, describe_advice

    gc.freeze()
    if save:
        check_writable(save.expanduser())
    wants_json, result = options.pop("json"), estimate(**options)
    if save:
        result.save(save)
    print(
        json.dumps(as_json(result, advise=advise), indent=2) if wants_json else describe(result), flush=True
    )
    if advise and not wants_json:
        print(describe_advice(result))
    return 0


def _export(checkpoint: str, destination: str, **options: Any) -> int:
    from teraio_lightning.tools.exporting import export

    export(checkpoint, destination, **options)
    print(f"Wrote {destination}")
    return 0


def _report(plan: Path, output: Path | None) -> int:
    from teraio_lightning.planner.files import load_trace
    from teraio_lightning.reporting.output import perfetto_path, write_report

    stored, page = load_trace(plan.expanduser()), (output or plan.with_suffix(".html")).expanduser()
    if plan.expanduser().resolve() in (page.resolve(), perfetto_path(page).resolve()):
        raise ConfigError(f"The report would overwrite {plan}. Name another file with --output.")
    write_report(stored.planned(), page)
    print(f"Wrote {page} and {perfetto_path(page)}")
    return 0
