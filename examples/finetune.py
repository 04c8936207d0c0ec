"""Fully fine-tunes a Hugging Face model on a text file, in a fraction of the memory that it needs."""

import argparse
import os
from pathlib import Path

import lightning as L
from language_model import QUIET, CausalLM, Progress, Text, digest

from teraio_lightning import PlanReport, TeraIOError, TeraIOStrategy


def main(kind: type[CausalLM] = CausalLM, description: str | None = __doc__, budget: str = "768MiB") -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="?", type=Path, help="default: the Python language reference")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default=budget, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in each of a batch's two sequences")
    parser.add_argument("--report", type=Path, help="write the plan's HTML report here")
    parser.add_argument("--save", type=Path, help="write the trained model to this directory")
    parser.add_argument("--stock", action="store_true", help="train without teraio, to compare")
    options = parser.parse_args()

    L.seed_everything(0)
    data, model = Text(options.text, options.model, length=options.length), kind(options.model)
    try:
        # A model this small has many tensors below the default of 1 MiB, which would all stay in memory.
        smallest = os.environ.get("TERAIO_MIN_TENSOR_SIZE", "256KiB")
        strategy = TeraIOStrategy(memory_budget=options.budget, min_tensor_size=smallest)
        trainer = L.Trainer(
            strategy="auto" if options.stock else strategy,
            devices=1,
            max_steps=options.steps,
            callbacks=[Progress(), *([PlanReport(options.report)] if options.report else [])],
            **QUIET,
        )
        trainer.fit(model, data)
    except TeraIOError as error:
        raise SystemExit(error) from None
    print("weights", digest(model))
    if options.save:
        model.net.save_pretrained(options.save)


if __name__ == "__main__":
    main()
