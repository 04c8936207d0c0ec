"""Estimates, which are simulated, against a real run and against arithmetic."""

import pytest
import torch
from support import MIB, Model, Net, Side, assert_same_bits, batches
from transformers import LlamaConfig

from teraio_lightning import ConfigError, estimate
from teraio_lightning.estimation.causal_lm import CausalLM

CONFIG = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=4, vocab_size=4096)
PARAMETERS = 4 * (4 * 4096 + 3 * 14336) * 4096 + 2 * 4096 * 4096


def test_demand_agrees_with_a_real_run_and_the_module_is_untouched():
    model, data = Model(Net(width=512, depth=2)), batches(8, rows=4, length=128)
    before, random_state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    result = estimate(model, data.dataset[0], accumulate_grad_batches=4)
    assert_same_bits((list(model.parameters()), torch.get_rng_state()), (before, random_state))
    side = Side({"memory_budget": "4GiB"})
    side.fit(model, data, accumulate_grad_batches=4)
    assert result.demand == pytest.approx(side.watch.offloader.stats.plan.prediction.demand, abs=3 * MIB)
    assert result.fits and result.share_of_ideal == pytest.approx(1) and result.terabytes_written_a_day == 0


def test_a_config_beyond_the_budget():
    result = estimate(CONFIG, memory_budget="8GB", ssd_bandwidth="2GB/s", accumulate_grad_batches=5)
    ideal = result.step_seconds * result.share_of_ideal
    assert ideal == pytest.approx(6 * PARAMETERS * 2048 * 5 / 42e12, rel=0.15)
    assert result.fits and 16 * PARAMETERS < result.demand < 22 * PARAMETERS
    twice, four_times, *_ = result.what_if.values()
    assert result.share_of_ideal < twice < four_times <= 1 and len(result.what_if) == 5
    assert f"{result.terabytes_written_a_day:.0f} TB written a day" in str(result) and "Simulated" in str(
        result
    )


def test_sharding_and_precision():
    whole, sharded = estimate(CONFIG), estimate(CONFIG, devices=8, precision="bf16-mixed")
    assert sharded.demand < whole.demand / 2 and sharded.step_seconds < whole.step_seconds / 5


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(("precision", "state"), [("32-true", 16), ("bf16-mixed", 16), ("bf16-true", 8)])
def test_every_precision_with_and_without_clipping(precision, state, clip):
    config = LlamaConfig(hidden_size=2048, intermediate_size=4096, num_hidden_layers=2, vocab_size=1024)
    parameters = (2 * (4 * 2048 + 3 * 4096) + 2 * 1024) * 2048
    result = estimate(config, sequence_length=16, precision=precision, gradient_clip_val=clip, gpu="rtx4090")
    assert result.fits and state * parameters <= result.demand < 1.15 * state * parameters


def test_what_cannot_fit_says_what_would():
    result = estimate(CONFIG, memory_budget="300MB")
    assert not result.fits and "one operator needs" in str(result)


def test_a_module_on_the_meta_device():
    with torch.device("meta"):
        model = Model(Net(width=8192, depth=2))
    assert estimate(model, batches().dataset[0], gradient_clip_val=1.0).demand > 25e9


@pytest.mark.parametrize(
    ("name", "billions"), [("llama3-8b", 8.03), ("granite-code-8b", 8.05), ("llama3-70b", 70.55)]
)
def test_shipped_models(name, billions):
    assert CausalLM(name).net.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


def test_bad_input(tmp_path):
    class Routed(Model):
        def training_step(self, tokens, batch_idx):
            logits = self.net(tokens)
            return logits[logits > 0].sum()

    (tmp_path / "config.json").write_text("{")
    for arguments, options, message in [
        ((Model(depth=1),), {}, "example batch"),
        ((Routed(depth=1), batches().dataset[0]), {}, "depends on data"),
        ((tmp_path / "config.json",), {}, "Cannot build"),
        ((torch.nn.Linear(2, 2),), {}, "Cannot build"),
        ((CONFIG,), {"gpu": "h10"}, "Did you mean 'h100'"),
        ((CONFIG,), {"devices": 0}, "devices=0"),
    ]:
        with pytest.raises(ConfigError, match=message):
            estimate(*arguments, **options)
