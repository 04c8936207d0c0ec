"""A small language model, and the comparison that most tests are: stock Lightning against teraio."""

import gc
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from teraio_lightning import TeraIOStrategy, offload
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.planner import planner, relaxation
from teraio_lightning.session import Session
from teraio_lightning.torch_private import storage_of

# Training tests make hundreds of plans whose speed does not matter. `full_effort` undoes this.
FULL_EFFORT = [
    (planner, "_SIMULATED_OPS", planner._SIMULATED_OPS),
    (planner, "_ROUGH_SAMPLES", planner._ROUGH_SAMPLES),
    (relaxation, "_FEWEST_SAMPLES", relaxation._FEWEST_SAMPLES),
]
planner._SIMULATED_OPS, planner._ROUGH_SAMPLES, relaxation._FEWEST_SAMPLES = 1, 24, 48
gc.freeze()  # or every collection walks all of PyTorch

KIB, MIB = 1 << 10, 1 << 20
ROOT = Path(__file__).parent.parent
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")
STANDIN = sys.modules.get("standin_gpu")  # which `import torch` loads
needs_a_real_device = pytest.mark.skipif(bool(STANDIN), reason="the stand-in GPU has no kernels for this")
VOCAB, WIDTH = 256, 96
# The default model has 1.9 MiB of weights and needs about 11 MiB.
TIGHT = {"memory_budget": 1536 * KIB, "min_tensor_size": 4 * KIB}
SLOW = {"ssd_bandwidth": "30MB/s", "max_ssd_writes": "unlimited"}  # a drive that makes recomputing pay
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Net(nn.Module):
    def __init__(self, width=WIDTH, depth=4, tied=False, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, VOCAB, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.run_block = call_block

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)


def call_block(block, x):
    return block(x)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3)


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


class Model(L.LightningModule):
    def __init__(self, net=None, optimizer=adamw, **options):
        super().__init__()
        self.net = Net(**options) if net is None else net
        self.make_optimizer = optimizer

    def training_step(self, tokens, batch_idx):
        return loss_of(self.net(tokens), tokens)

    def validation_step(self, tokens, batch_idx):
        self.log("val_loss", loss_of(self.net(tokens), tokens), batch_size=1)

    def test_step(self, tokens, batch_idx):
        self.log("test_loss", loss_of(self.net(tokens), tokens), batch_size=1)

    def predict_step(self, tokens, batch_idx):
        return self.net(tokens)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])


def batches(count=5, rows=2, length=48, **options):
    lengths = [length] * count if isinstance(length, int) else length
    random = torch.Generator().manual_seed(1)
    return DataLoader(
        [torch.randint(VOCAB, (rows, n), generator=random) for n in lengths], batch_size=None, **options
    )


@dataclass
class Step:
    read: int
    written: int
    unplanned_fetches: int
    planned: bool


class Watch(L.Callback):
    """Keeps the losses and, under teraio, what each step moved."""

    def __init__(self):
        self.losses, self.steps, self.session = [], [], None
        self._before, self._step = (0, 0, 0), 0

    def on_train_start(self, trainer, _):
        self._before, self._step = (0, 0, 0), trainer.global_step
        self.on_test_start(trainer, _)

    def on_test_start(self, trainer, _):
        self.session = getattr(trainer.strategy, "session", None) or self.session

    on_validation_start = on_predict_start = on_test_start

    def on_train_batch_end(self, trainer, _, outputs, *__):
        if outputs and "loss" in outputs:
            self.losses.append(float(outputs["loss"]))
        if self.session and trainer.global_step != self._step:
            self._step, traffic = trainer.global_step, self.session.stats.traffic
            now = (traffic.ssd_read, traffic.ssd_written, self.session.stats.unplanned_fetches)
            moved = (after - before for after, before in zip(now, self._before, strict=True))
            self.steps.append(Step(*moved, planned=self.session.stats.plan is not None))
            self._before = now


@dataclass
class Side:
    """A scenario builds its trainers here, and does not learn which side it is."""

    options: dict | None
    accelerator: str = ACCELERATOR
    watch: Watch = field(default_factory=Watch)

    def trainer(self, *, stock=False, callbacks=(), **settings):
        offload = self.options is not None and not stock
        strategy = TeraIOStrategy(**{"offload_dirs": "ssd"} | self.options) if offload else "auto"
        settings = {"max_epochs": 1, "devices": 1, "accelerator": self.accelerator} | QUIET | settings
        return L.Trainer(strategy=strategy, callbacks=[*callbacks, self.watch], **settings)

    def fit(self, model, *data, ckpt_path=None, **settings):
        trainer = self.trainer(**settings)
        trainer.fit(model, *(data or [batches()]), ckpt_path=ckpt_path)
        return state_of(trainer)


def exported(tensor):
    """A view that another library would get, and whose writes no operator on the tensor shows."""
    return tensor.numpy() if tensor.is_cpu else torch.from_dlpack(tensor)


def state_of(trainer):
    return trainer.lightning_module.state_dict(), [o.state_dict()["state"] for o in trainer.optimizers]


def bits(tree):
    def of(leaf):
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        dense = (leaf.to_local() if hasattr(leaf, "to_local") else leaf).detach().cpu().to_dense()
        flat = dense.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
        return leaf.dtype, tuple(leaf.shape), bytes(flat.view(torch.uint8).numpy())

    return [of(leaf) for leaf in tree_leaves(tree)]


def assert_finite(tree):
    """Two runs that have both turned to NaN have the same bits too."""
    for index, leaf in enumerate(tree_leaves(tree)):
        if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            dense = (leaf.to_local() if hasattr(leaf, "to_local") else leaf).detach().cpu().to_dense()
            leaf = (dense if dense.is_complex() else dense.double()).resolve_conj().resolve_neg().numpy()
        if isinstance(leaf, (float, complex, np.ndarray)):
            assert np.isfinite(leaf).all(), f"result {index} is not finite"


def assert_same_bits(ours, stock):
    assert_finite(stock)
    pairs = list(zip(bits(ours), bits(stock), strict=True))
    different = [index for index, (a, b) in enumerate(pairs) if a != b]
    assert pairs and not different, f"{len(different)} of {len(pairs)} results differ"


def assert_no_file_is_left():
    """Offload files have no name, so only a descriptor can show one."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert not [link for link in links if link.startswith(os.getcwd()) and "teraio-" in link]
    assert not [path for path in Path().glob("ssd*/*") if path.is_file()]


def compare(scenario, *, accelerator=ACCELERATOR, offloads=True, within=1.0, **options):
    """Same bits, real traffic, budget held. Returns teraio's `Watch`."""
    sides = Side(None, accelerator), Side(TIGHT | options, accelerator)
    results = []
    for side in sides:
        L.seed_everything(0, verbose=False)
        results.append((scenario(side), side.watch.losses))
    assert_same_bits(results[1], results[0])
    watch = sides[1].watch
    traffic = watch.session.stats.traffic
    assert (traffic.ssd_read + traffic.host_read > 0) == offloads
    # `torch.tensor` allocates its few bytes before any operator sees them.
    assert watch.session.stats.peak <= watch.session.stats.budget * within + KIB
    assert_no_file_is_left()
    return watch


@contextmanager
def open_session(**options):
    """teraio around plain PyTorch code."""
    config = TeraIOConfig.from_options(**{"offload_dirs": "ssd"} | options)
    with closing(Session(config, torch.device(ACCELERATOR))) as session:
        yield session


def evict_everything(session):
    session.memory.exclusively(session.memory.evict_all)


def record_of(session, tensor):
    return session.memory.exclusively(session.memory.registry.find, storage_of(tensor))


def run_python(*arguments, timeout=800, check=True, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def compare_loop(loop, within=1.0, **options):
    """`compare` for code without a Trainer. Returns the stats and the session."""
    L.seed_everything(0, verbose=False)
    assert_finite(stock := loop(None))
    stock = bits(stock)
    gc.collect()
    L.seed_everything(0, verbose=False)
    with offload(**{"offload_dirs": "ssd"} | TIGHT | options) as run:
        result = loop(run)
        session = Session.current
    assert stock and bits(result) == stock
    stats = run.stats
    assert stats.ssd_read_bytes > stats.budget_bytes >= (stats.peak_bytes - KIB) / within
    assert_no_file_is_left()
    return stats, session
