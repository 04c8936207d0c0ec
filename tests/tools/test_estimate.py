"""Estimates, which are simulated, against a real run and against arithmetic."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
from support import MIB, Model, Net, Side, assert_same_bits, batches
from transformers import LlamaConfig, LlavaConfig, MixtralConfig

from teraio_lightning import ConfigError, estimate
from teraio_lightning.tools.estimation.models import OPTIMIZERS, from_config
from teraio_lightning.tools.estimation.result import as_json, describe

CONFIG = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=4, vocab_size=4096)
PARAMETERS = 4 * (4 * 4096 + 3 * 14336) * 4096 + 2 * 4096 * 4096


def test_demand_agrees_with_a_real_run_and_the_module_is_untouched():
    model, data = Model(Net(width=512, depth=2)), batches(8, rows=4, length=128)
    before, random_state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    result = estimate(model, data.dataset[0], accumulate_grad_batches=4)
    assert_same_bits((list(model.parameters()), torch.get_rng_state()), (before, random_state))
    side = Side({"memory_budget": "4GiB"})
    side.fit(model, data, accumulate_grad_batches=4)
    assert result.demand == pytest.approx(side.watch.session.stats.plan.prediction.demand, abs=3 * MIB)
    assert result.fits and result.share_of_ideal == pytest.approx(1) and result.terabytes_written_a_day == 0


def test_a_config_beyond_the_budget():
    result = estimate(CONFIG, memory_budget="8GB", ssd_bandwidth="2GB/s", accumulate_grad_batches=5)
    ideal = result.step_seconds * result.share_of_ideal
    assert ideal == pytest.approx(6 * PARAMETERS * 2048 * 5 / 42e12, rel=0.15)
    assert result.fits and 16 * PARAMETERS < result.demand < 22 * PARAMETERS
    twice, four_times, *_ = result.what_if.values()
    assert result.share_of_ideal < twice < four_times <= 1 and len(result.what_if) == 5
    assert result.tokens_per_second == pytest.approx(5 * 2048 / result.step_seconds)
    first, second, cap, remedies, third, *_ = describe(result).splitlines()
    assert f": {result.tokens_per_second:,.0f} tokens/s, so 1,000,000,000 tokens take" in first
    assert f"lasts {1200 / result.terabytes_written_a_day:.0f} days" in second and "Simulated" in third
    assert f"{result.terabytes_written_a_day:.0f} TB written a day" in second
    assert f"reaches that after {240 / (result.terabytes_written_a_day - 3):.1f} hours" in cap
    assert "with pure bf16" in remedies and "with an 8-bit optimizer" in remedies


def test_sharding_and_precision():
    whole, sharded = estimate(CONFIG), estimate(CONFIG, devices=8, precision="bf16-mixed")
    assert sharded.demand < whole.demand / 2 and sharded.tokens_per_second > 8 * whole.tokens_per_second


def test_several_cards_are_told_whether_to_shard():
    pc = {"gpu": "rtx4090", "devices": 2, "precision": "bf16-mixed", "accumulate_grad_batches": 8}
    tight, roomy = estimate(CONFIG, memory_budget="9GB", **pc), estimate(CONFIG, **pc)
    assert 'strategy="teraio_fsdp" is the faster' in describe(tight)
    assert 'strategy="teraio" is the faster' in describe(roomy)
    traffic = 8 * 3 * 4 * PARAMETERS / 2 / 24e9  # two gathers and a reduction of the other card's half
    assert roomy.step_seconds * (1 - roomy.share_of_ideal) == pytest.approx(traffic, rel=0.05)


def test_any_module_with_a_step_function():
    with torch.device("meta"):
        net = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(4)))
    result = estimate(net, torch.ones(4, 8192), step=lambda model, x: model(x).sum(), optimizer="sgd")
    assert result.demand == pytest.approx(3 * 4 * 8192**2 * 4, rel=0.02)


def test_checkpointing_and_a_4_bit_base():
    job = {"lora_rank": 16, "precision": "bf16-mixed", "batch_size": 4}
    plain, kept = estimate(CONFIG, **job), estimate(CONFIG, gradient_checkpointing=True, **job)
    assert (kept.demand, kept.step_seconds) == pytest.approx((plain.demand, plain.step_seconds), rel=0.1)
    assert "run once instead of twice" in str(kept)
    job["override_checkpointing"] = False
    checkpointed = estimate(CONFIG, gradient_checkpointing=True, **job)
    packed = estimate(CONFIG, gradient_checkpointing=True, load_in_4bit=True, **job)
    assert (
        checkpointed.demand < 0.6 * plain.demand
        and 1.3 < checkpointed.step_seconds / plain.step_seconds < 1.6
    )
    assert checkpointed.demand - packed.demand == pytest.approx(1.5 * PARAMETERS, rel=0.2)


@pytest.mark.parametrize(("precision", "rate"), [("bf16-true", 155e12), ("32-true", 50e12)])
def test_experts_cost_their_arithmetic(precision, rate):
    config = MixtralConfig(num_hidden_layers=1, vocab_size=512)
    result = estimate(config, gpu="rtx4090", gpu_memory="200GB", precision=precision, batch_size=8)
    assert 1 < result.step_seconds / (6 * 2 * 3 * 4096 * 14336 * 8 * 2048 / rate) < 1.6


@pytest.mark.parametrize(
    "config",
    [
        {"_class_name": "FluxTransformer2DModel", "num_single_layers": 1, "guidance_embeds": True},
        {"_class_name": "SD3Transformer2DModel"},
        {"_class_name": "WanTransformer3DModel"},
        LlavaConfig(text_config={"num_hidden_layers": 2}).to_dict(),
    ],
    ids=["flux", "sd3", "wan", "llava"],
)
def test_configs_of_diffusion_and_vision_language_models(config):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config | {"num_layers": 2}))
    short, long = (
        estimate("model", lora_rank=4, precision="bf16-mixed", sequence_length=n) for n in (1024, 4096)
    )
    assert short.fits and short.step_seconds * 1.5 < long.step_seconds


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_every_combination_of_flags_that_shape_the_trace(precision, optimizer):
    config = LlamaConfig(hidden_size=2048, intermediate_size=4096, num_hidden_layers=1, vocab_size=1024)
    parameters, word = (4 * 2048 + 3 * 4096 + 2 * 1024) * 2048, 2 if precision == "bf16-true" else 4
    state = {"adamw": 2 * word, "adamw-8bit": 2, "adafactor": 0, "sgd": word}[optimizer]
    for clip, lora_rank, chunked_loss in itertools.product([None, 1.0], [None, 4], [False, True]):
        result = estimate(
            config,
            sequence_length=16,
            precision=precision,
            gradient_clip_val=clip,
            optimizer=optimizer,
            lora_rank=lora_rank,
            chunked_loss=chunked_loss,
        )
        least = (4 if precision == "32-true" else 2) if lora_rank else 2 * word + state
        most = 1.15 if optimizer == "adamw" and not lora_rank else 1.5
        assert result.fits and least * parameters <= result.demand < most * least * parameters


def test_a_hopeless_job_is_called_so_and_told_what_to_change():
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=3, vocab_size=4096)
    machine = {"gpu": "rtx4090", "memory_budget": "1GB", "ssd_bandwidth": "3GB/s", "precision": "bf16-mixed"}
    result = estimate(config, sequence_length=512, accumulate_grad_batches=8, **machine)
    found, text = as_json(result, advise=True), str(result)
    assert found["hopeless"] and "hopeless" in text and "changes the numerics" in text
    gains, numerics = (
        {c["change"]: c[key] for c in found["changes"]} for key in ("speedup", "changes_numerics")
    )
    assert list(gains.values()) == sorted(gains.values(), reverse=True) and min(gains.values()) > 1
    assert numerics["LoRA of rank 16"] and numerics["pure bf16"] and numerics["an 8-bit optimizer"]
    assert not numerics["2x the SSDs (5.6 GiB/s)"] and any("host RAM" in change for change in gains)
    assert found["best_split"]["change"] == "batches of 8, accumulating 1"
    split = estimate(config, sequence_length=512, batch_size=8, **machine)
    assert split.tokens_per_second == pytest.approx(found["best_split"]["tokens_per_second"], rel=0.25)


def test_rates_of_ones_own_and_a_cap_on_writes():
    preset = estimate(CONFIG, gpu="rtx5090", memory_budget="8GB")
    rates = {"gpu_memory": "32GB", "fp32_tflops": 63, "memory_bandwidth": "1.5TB/s", "host_link": "50GB/s"}
    assert estimate(CONFIG, gpu="l40s", memory_budget="25%", **rates).step_seconds == preset.step_seconds
    capped = estimate(CONFIG, gpu="rtx5090", memory_budget="8GB", max_ssd_writes="20TB/day")
    assert capped.terabytes_written_a_day <= 20.001 < preset.terabytes_written_a_day
    assert "max_ssd_writes costs" in describe(capped)


def test_a_long_accumulation_is_extrapolated(monkeypatch, full_effort):
    options = {"memory_budget": "8GB", "accumulate_grad_batches": 16, "precision": "bf16-mixed"}
    whole = estimate(CONFIG, **options)
    monkeypatch.setattr(sys.modules["teraio_lightning.tools.estimation.estimate"], "_MOST_OPERATORS", 1)
    short = estimate(CONFIG, **options)
    assert "a step of 8 batches" in describe(short)
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.05)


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
    assert from_config(name).net.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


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
        ((torch.nn.Linear(2, 2), torch.ones(2)), {}, "step=lambda"),
        ((CONFIG,), {"load_in_4bit": True}, "Give lora_rank"),
        ((CONFIG,), {"tokens": "lots"}, "tokens='lots'"),
        ((CONFIG,), {"gpu_memory": 24}, "with its unit"),
        ((Model(depth=1), batches().dataset[0]), {"lora_rank": 8}, "Change them there"),
        ((CONFIG,), {"gpu": "rtx2070"}, "'rtx2070'. Describe it with --gpu-memory"),
        ((CONFIG,), {"devices": 0}, "devices=0"),
    ]:
        with pytest.raises(ConfigError, match=message):
            estimate(*arguments, **options)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"num_hidden_layers": 10**7}, {}, "num_hidden_layers=10,000,000"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, {}, "layers can be estimated"),
        ({"_class_name": "FluxTransformer2DModel", "num_single_layers": 10**7}, {}, "num_single_layers"),
        ({"vocab_size": 10**12}, {}, "too large to estimate"),
        ({}, {"sequence_length": 10**9}, "Lower batch_size or sequence_length"),
        ({}, {"batch_size": 10**6}, "Lower batch_size or sequence_length"),
        ({}, {"accumulate_grad_batches": 10**9}, "Lower accumulate_grad_batches"),
        ({}, {"devices": 10**9}, "Give at most"),
    ],
    ids=str,
)
def test_a_slip_of_a_few_zeros_is_refused_at_once(config, options, message):
    Path("config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1} | config))
    with pytest.raises(ConfigError, match=message):
        estimate("config.json", **options)
