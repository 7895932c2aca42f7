import sys
from pathlib import Path

import pytest
from programs.running import OLDER_CPU, RUN, printed
from sampling import LONG

EXAMPLE = Path(__file__).parents[2] / "examples" / "whisper_logits.py"


def here_and_as_an_older_cpu(*command):
    return [printed(*command, variables=variables) for variables in ({}, OLDER_CPU)]


def test_a_small_random_model(tmp_path):
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=8, max_source_positions=150, **both)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor(chunk_length=3).save_pretrained(tmp_path)
    here, there = here_and_as_an_older_cpu(*RUN, EXAMPLE, "--model", tmp_path)
    assert here == there
    assert here[:3] == ["features:", "9dbbf623744c242d", "logits:"]


@pytest.mark.skipif(not LONG, reason="`make test-long` downloads the weights")
def test_whisper_tiny():
    expected = ["features:", "4b56161ee901a252", "logits:", "e8a894f43a54b626"]
    assert here_and_as_an_older_cpu(*RUN, EXAMPLE) == [expected, expected]
    here, there = here_and_as_an_older_cpu(sys.executable, EXAMPLE)
    assert here != there
