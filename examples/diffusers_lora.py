"""Trains a LoRA for Flux on a folder of images, and draws samples on the way. Nothing here knows of teraio.

teraio run examples/diffusers_lora.py photos "a photo of my dog"
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("prompt")
parser.add_argument("--model", default="black-forest-labs/FLUX.1-dev")
parser.add_argument("--size", type=int, default=1024, help="pixels along each side")
parser.add_argument("--prompt-length", type=int, default=512, help="in tokens")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--sample-every", type=int, default=100)
parser.add_argument("--sample-steps", type=int, default=28)
parser.add_argument("--output", type=Path, default=Path("flux-lora"))
options = parser.parse_args()

set_seed(0)
accelerator = Accelerator(mixed_precision="bf16")
# The whole pipeline goes to the card, although it takes 34 GB.
pipeline = FluxPipeline.from_pretrained(options.model, torch_dtype=torch.bfloat16).to(accelerator.device)
vae, transformer = pipeline.vae, pipeline.transformer


def patches_of(path: Path) -> torch.Tensor:
    """An image's latents, as a sequence of patches of 2 x 2."""
    image = ImageOps.fit(Image.open(path).convert("RGB"), (options.size, options.size))
    pixels = pipeline.image_processor.preprocess(image).to(accelerator.device, vae.dtype)
    latents = (vae.encode(pixels).latent_dist.sample() - vae.config.shift_factor) * vae.config.scaling_factor
    return torch.nn.functional.pixel_unshuffle(latents, 2).flatten(2).mT


with torch.no_grad():
    text, pooled, text_places = pipeline.encode_prompt(
        options.prompt, max_sequence_length=options.prompt_length
    )
    images = [patches_of(path) for path in sorted(options.images.iterdir())]
side = torch.arange(options.size // pipeline.vae_scale_factor // 2, device=accelerator.device)
places = {"txt_ids": text_places, "img_ids": torch.cartesian_prod(side[:1], side, side).float()}

transformer.requires_grad_(False)
transformer.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
adapters = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
for adapter in adapters:
    adapter.data = adapter.data.float()
model, optimizer = accelerator.prepare(transformer, torch.optim.AdamW(adapters, lr=1e-4))
options.output.mkdir(exist_ok=True)

for step in range(1, options.steps + 1):
    clean = images[step % len(images)]
    noise, time = torch.randn_like(clean), torch.randn(1, device=clean.device).sigmoid()
    guidance = torch.ones_like(time) if transformer.config.guidance_embeds else None
    noisy = clean.lerp(noise, time.to(clean.dtype))
    velocity = model(noisy, text, pooled, time, guidance=guidance, **places).sample
    loss = torch.nn.functional.mse_loss(velocity.float(), (noise - clean).float())
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(adapters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f}")
    if step % options.sample_every == 0:
        sizes = {"height": options.size, "width": options.size, "num_inference_steps": options.sample_steps}
        with accelerator.autocast():
            sample = pipeline(prompt_embeds=text, pooled_prompt_embeds=pooled, **sizes).images[0]
        sample.save(options.output / f"step{step}.png")

FluxPipeline.save_lora_weights(options.output, get_peft_model_state_dict(transformer))
