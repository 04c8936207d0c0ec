"""Fabric, Hugging Face's Trainer and Accelerate, with their checkpoints."""

import itertools
from pathlib import Path

import lightning as L
import lightning_fabric
import pytest
import torch
from support import ACCELERATOR, MIB, TIGHT, Net, adamw, assert_same_bits, batches, compare_loop, loss_of

from teraio_lightning import TeraIOFabricStrategy, offload
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device
ONE = {"accelerator": ACCELERATOR, "devices": 1}
folders = (f"run{number}" for number in itertools.count())


def with_fabric(fabric):
    """Trains, saves, trains on, goes back to the checkpoint and trains again."""
    with fabric.init_module():
        net = Net(depth=3)
    model, optimizer = fabric.setup(net, adamw(net.parameters()))
    state = {"model": model, "optimizer": optimizer}
    for index, tokens in enumerate(fabric.setup_dataloaders(batches(7))):
        fabric.backward(loss_of(model(tokens), tokens))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        if index in (2, 4):
            (fabric.save if index == 2 else fabric.load)("fabric.ckpt", state)
    return net.state_dict(), optimizer.state_dict()


def test_fabric_inside_offload():
    stats, _ = compare_loop(lambda run: with_fabric(L.Fabric(**ONE, precision="bf16-mixed")))
    assert stats.planned and stats.steps == 7


@pytest.mark.parametrize("kind", [L.Fabric, lightning_fabric.Fabric], ids=["lightning", "lightning_fabric"])
def test_the_fabric_strategy(kind, monkeypatch):
    for name, value in (TIGHT | {"offload_dirs": "ssd"}).items():
        monkeypatch.setenv(f"TERAIO_{name.upper()}", str(value))
    results = []
    for strategy in ("auto", "teraio"):
        L.seed_everything(0, verbose=False)
        results.append(with_fabric(kind(**ONE, strategy=strategy)))
    session = Session.current
    with offload():  # which ends the strategy's
        pass
    assert_same_bits(*results)
    stats = session.stats
    assert stats.plan and stats.traffic.ssd_read > 10 * stats.budget and Session.current is None


def test_fabric_offloads_a_model_as_it_is_built():
    fabric = L.Fabric(**ONE, strategy=TeraIOFabricStrategy(**TIGHT, offload_dirs="ssd"))
    with fabric.init_module():
        net = Net(depth=12)
    stats = Session.current.stats
    assert stats.traffic.ssd_written and stats.peak <= stats.budget < sum(p.nbytes for p in net.parameters())
    fabric.strategy.teardown()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3, "vocab_size": 256}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=False, **sizes))


def test_hugging_faces_trainer():
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    rows = [{"input_ids": tokens[0], "labels": tokens[0]} for tokens in batches(20, rows=1)]
    llama().save_pretrained("base")

    def loop(run):
        folder = next(folders)
        settings = TrainingArguments(
            folder,
            use_cpu=ACCELERATOR == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=3,
            eval_strategy="steps",
            eval_steps=4,
            per_device_eval_batch_size=2,
            report_to="none",
            disable_tqdm=True,
        )
        states = []
        for resume in (None, f"{folder}/checkpoint-3"):
            net = AutoModelForCausalLM.from_pretrained("base")
            Trainer(net, settings, train_dataset=rows, eval_dataset=rows[:4]).train(resume)
            states.append(net.state_dict())
        assert_same_bits(*states)
        return states, Path(folder, "checkpoint-5/model.safetensors").read_bytes()

    stats, session = compare_loop(loop, memory_budget=2.5 * MIB)
    assert stats.planned and len(session.stats.trace.batch_starts) == 2


def test_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def loop(run):
        AcceleratorState._reset_state(True)
        accelerator = Accelerator(cpu=ACCELERATOR == "cpu", gradient_accumulation_steps=2)
        net, folder = Net(depth=3), next(folders)
        net, optimizer, loader = accelerator.prepare(net, adamw(net.parameters()), batches(12))
        for index, tokens in enumerate(loader):
            with accelerator.accumulate(net):
                accelerator.backward(loss_of(net(tokens), tokens))
                optimizer.step()
                optimizer.zero_grad()
            if index in (5, 7):
                (accelerator.save_state if index == 5 else accelerator.load_state)(folder)
        return net.state_dict(), optimizer.state_dict(), torch.rand(1)

    stats, session = compare_loop(loop, memory_budget=2.5 * MIB)
    assert stats.steps == 6 and len(session.stats.trace.batch_starts) == 2
