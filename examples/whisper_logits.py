"""Takes Whisper from audio to logits, and prints a hash of each stage. It is an ordinary script: lastbit is not in it.

Under `lastbit run`, the hashes are the same on any machine. With plain `python`, they vary with the processor.

    pip install transformers
    lastbit run examples/whisper_logits.py
"""

import argparse
from hashlib import sha256

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

RATE = 16000
START_OF_ENGLISH = [50258, 50259, 50359, 50363]


def digest(x: torch.Tensor) -> str:
    return sha256(x.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="openai/whisper-tiny")
    name = parser.parse_args().model

    seconds = np.arange(5 * RATE, dtype=np.float32) / RATE
    audio = np.sin(2 * np.pi * 220 * seconds**1.5) * np.exp(-seconds / 2)  # a whistle that rises and fades
    extractor = WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(audio, sampling_rate=RATE, return_tensors="pt").input_features

    model = WhisperForConditionalGeneration.from_pretrained(name)
    with torch.inference_mode():
        logits = model(features, decoder_input_ids=torch.tensor([START_OF_ENGLISH])).logits
    print(f"features: {digest(features)}  logits: {digest(logits)}")


if __name__ == "__main__":
    main()
