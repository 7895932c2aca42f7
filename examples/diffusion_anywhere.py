"""A tiny Stable Diffusion pipeline with random weights. It knows nothing of lastbit, and prints a hash of each image.

    lastbit run examples/diffusion_anywhere.py

Its schedulers compute with NumPy, and UniPC solves a linear system at each step. It needs `pip install diffusers`.
"""

import hashlib
import sys

import diffusers
import torch

STEPS = 30
SCHEDULERS = {
    "Euler": diffusers.EulerDiscreteScheduler,
    "DEIS": diffusers.DEISMultistepScheduler,
    "KDPM2": diffusers.KDPM2DiscreteScheduler,
    "UniPC": diffusers.UniPCMultistepScheduler,
}

torch.manual_seed(0)
unet = diffusers.UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
    norm_num_groups=4,
)
vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
prompt, no_prompt = torch.randn(2, 1, 7, 16)

for name in sys.argv[1:] or SCHEDULERS:
    scheduler = SCHEDULERS[name](
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, use_karras_sigmas=True
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(
        prompt_embeds=prompt,
        negative_prompt_embeds=no_prompt,
        num_inference_steps=STEPS,
        generator=torch.Generator().manual_seed(0),
        output_type="np",
    ).images
    assert images.std() > 0, "the image is blank, or has NaN"
    print(name, hashlib.sha256(images.tobytes()).hexdigest()[:16])
