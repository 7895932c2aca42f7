"""Trains a tiny GPT-2 with `Trainer`. It knows nothing of lastbit, and prints a hash of the weights.

    lastbit run examples/train_anywhere.py
    lastbit run torchrun --nproc-per-node 2 examples/train_anywhere.py

Its DataLoader's workers are spawned, and compute with both NumPy and torch.
"""

import hashlib
import multiprocessing
import tempfile

import numpy as np
import torch

WIDTH = 32
LENGTH = 16


class Signals(torch.utils.data.Dataset):
    """Noisy chirps, as the model's embeddings."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        times = np.arange(LENGTH * WIDTH, dtype=np.float32).reshape(LENGTH, WIDTH) / 256
        chirp = torch.from_numpy(np.sin(np.exp(times) * (index + 1)))
        generator = torch.Generator().manual_seed(index)
        noisy = torch.tanh(chirp + torch.randn(chirp.shape, generator=generator))
        return {"inputs_embeds": noisy, "labels": torch.randint(64, (LENGTH,), generator=generator)}


def main():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    multiprocessing.set_start_method("spawn")
    set_seed(0)
    config = GPT2Config(vocab_size=64, n_embd=WIDTH, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            dataloader_num_workers=2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=Signals()).train()
    if arguments.process_index == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print("weights", hashlib.sha256(weights.tobytes()).hexdigest()[:16])


if __name__ == "__main__":
    main()
