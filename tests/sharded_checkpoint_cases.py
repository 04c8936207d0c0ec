"""Checkpoints of sharded models. Every rank runs these, through run_sharding_cases.py."""

import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import save_file
from sharding_support import DEVICES, RANK, WIDTH, Model, Side, assert_equal, compare, data, whole
from support import ROOT
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from teraio_lightning import ConfigError, export

FILE = {"save_distributed_checkpoint": False}


class Counted(nn.BatchNorm1d):
    def get_extra_state(self):
        return {1: [], "calls": int(self.num_batches_tracked)}

    def set_extra_state(self, state):
        assert state == self.get_extra_state()


class Varied(Model):
    """Has ties, a scalar, buffers, extra state, an unused block, and groups out of the model's order."""

    def __init__(self):
        super().__init__()
        self.head.weight, self.statistics = self.embed.weight, Counted(24)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def body(self, x):
        return self.statistics(self.blocks[0](x)) * self.gain

    def configure_optimizers(self):
        parameters = list(self.parameters())[::-1]
        optimizer = torch.optim.AdamW([{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 3e-3}])
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def resuming_and_exporting():
    """With averaged weights, which put a second model in the checkpoint."""

    def averaging():
        return {"callbacks": [EMAWeightAveraging(decay=0.5)]}

    def scenario(side):
        results = []
        for name, options in (("directory", {}), ("file", FILE)):
            saver = ModelCheckpoint(side.path(name), save_last="link", enable_version_counter=False)
            callbacks = [EMAWeightAveraging(decay=0.5), saver]
            side.fit(Varied(), callbacks=callbacks, options=options, enable_checkpointing=True)
            assert Path(saver.best_model_path).is_dir() == (side.sharded and not options)
            results.append(side.fit(Varied(), saver.last_model_path, max_epochs=2, **averaging()))
            export(saver.best_model_path, side.path(f"{name}.ckpt"))
            dist.barrier()
            saved = torch.load(side.path(f"{name}.ckpt"))
            assert saved["state_dict"]["head.weight"].is_set_to(saved["state_dict"]["embed.weight"])
            results += [
                saved["state_dict"],
                saved["current_model_state"],
                saved["optimizer_states"][0]["state"],
            ]
            results.append(Varied.load_from_checkpoint(side.path(f"{name}.ckpt"), "cpu").state_dict())
        return results

    compare(scenario)
    assert not [*Path("sharded-directory").glob(".*"), *Path("sharded-file").glob(".*")]


def weights_only_and_partial_checkpoints():
    class Adapter(Model):
        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.blocks[:1].requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            kept = {name for name, p in self.named_parameters() if p.requires_grad}
            checkpoint["state_dict"] = {
                f"old.{k}": v for k, v in checkpoint["state_dict"].items() if k in kept
            }
            checkpoint["rows"] = self.head.weight[30:].detach()

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {
                k.removeprefix("old."): v for k, v in checkpoint["state_dict"].items()
            }
            self.seen.append(checkpoint["rows"])

    def scenario(side):
        saver = ModelCheckpoint(side.path("best"), monitor="val_loss", mode="max", save_weights_only=True)
        first = side.fit(
            model := Adapter(), callbacks=[saver], enable_checkpointing=True, max_epochs=2, validate=True
        )
        side.last.save_checkpoint(side.path("partial"))
        side.last.validate(model, data(), ckpt_path="best", verbose=False)
        assert not model.head.weight.cpu().equal(first[0]["head.weight"])
        with pytest.raises(KeyError, match="save_weights_only"):
            side.fit(Adapter(), saver.best_model_path, max_epochs=3)
        with pytest.raises(RuntimeError, match="Missing key"):
            side.fit(Model(), side.path("partial"))
        return whole([model.state_dict(), model.seen]), side.fit(
            Adapter(), side.path("partial"), max_epochs=3
        )

    compare(scenario)


class Bucket(LocalFileSystem):
    """A remote store that both ranks can reach."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return os.path.abspath(path.replace("bucket://", "remote/"))

    def unstrip_protocol(self, name):
        return f"bucket://{os.path.relpath(name, 'remote')}"


def urls_and_paths_in_use():
    fsspec.register_implementation("bucket", Bucket)
    side = Side(sharded=True)
    saved, _, _ = side.fit(Model(depth=1))
    trainer, urls = side.last, ["bucket://runs/one.ckpt", f"file://{Path.cwd()}/two.ckpt"]
    for url in urls * 2:
        trainer.save_checkpoint(url)
    if trainer.is_global_zero:
        shutil.copytree("two.ckpt", "remote/uploaded")
        Path("notes").mkdir()
        Path("notes/mine").write_text("kept")
    dist.barrier()
    assert Path("remote/runs/one.ckpt").is_file() and not list(Path().glob("*:"))
    for url in (*urls, "bucket://uploaded"):
        side.trainer(limit_val_batches=0).validate(model := Model(depth=1), data(), ckpt_path=url)
        assert_equal(whole(model.state_dict()), saved)
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        trainer.save_checkpoint("notes")
    with pytest.raises(OSError):  # on every rank
        trainer.save_checkpoint("notes/mine/below")
    assert Path("notes/mine").read_text() == "kept"


class Reversed(Model):
    def __init__(self):
        super().__init__(depth=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(list(self.parameters())[::-1])


class ByHand(Reversed):
    def configure_model(self):
        for module in (*self.blocks, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])
        for step in ("training_step", "validation_step"):
            register_fsdp_forward_method(self, step)


def save_for_other_sizes():
    for name, options in (("directory", {}), ("file", FILE)):
        stock = ModelParallelStrategy(DEVICES, 1, **options)
        for sharded, model, settings in (
            (False, Reversed, {}),
            (True, Reversed, {"options": options}),
            (True, ByHand, {"strategy": stock}),
        ):
            torch.manual_seed(0)
            (side := Side(sharded)).fit(model(), **settings)
            side.last.save_checkpoint(side.path(f"{model.__name__}-{name}"))


def resume_from_any_size_and_format():
    def scenario(side):
        names = [
            f"sharded-{model}-{kind}" for model in ("Reversed", "ByHand") for kind in ("directory", "file")
        ]
        if not side.sharded:
            return [side.fit(Reversed(), "ddp-Reversed-file", max_epochs=2)] * 5
        return [side.fit(Reversed(), name, max_epochs=2) for name in (*names, "ddp-Reversed-file")]

    compare(scenario)


def hugging_face_folders():
    from transformers import LlamaConfig, LlamaForCausalLM

    class Language(Model):
        def __init__(self):
            super().__init__(depth=0)
            sizes = {
                "hidden_size": WIDTH,
                "intermediate_size": 128,
                "num_attention_heads": 2,
                "vocab_size": 61,
            }
            self.net = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))

        def forward(self, tokens):
            return self.net(tokens).logits

    def scenario(side):
        side.fit(model := Language())
        side.last.save_checkpoint(side.path("language"))
        export(side.path("language"), side.path("exported"), model=model.net)
        if side.sharded and side.last.is_global_zero:
            with pytest.raises(ConfigError, match="export to save"):
                save_file(model.net.model.norm.state_dict(), "saved")
        prompt = torch.arange(1, 4, device=model.device)[None]
        text = model.net.generate(prompt, max_new_tokens=3)
        dist.barrier()
        loaded = LlamaForCausalLM.from_pretrained(side.path("exported")).state_dict()
        assert_equal(loaded, whole(model.net.state_dict()))
        return text, loaded

    compare(scenario)


def a_checkpoint_of_the_first_release_with_sharding():
    """It holds one epoch of `Reversed`, from release d4277f9 on two ranks."""
    shutil.unpack_archive(ROOT / "tests/data/sharded-d4277f9.tar.xz", f"released{RANK}", filter="data")
    dist.barrier()

    def scenario(side):
        path = "released0/" + ("directory" if side.sharded else "ddp.ckpt")
        return side.fit(Reversed(), path, max_epochs=2)

    compare(scenario)
