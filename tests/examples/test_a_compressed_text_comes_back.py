"""examples/compress_text.py. Never write short.lbz again to make a test pass: it stands for users' files."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import LONG

from lastbit.torch import reproducible

EXAMPLE = Path(__file__).parents[2] / "examples" / "compress_text.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
SHORT = Path(__file__).with_name("short.lbz")
SHORT_TEXT = b"The last bit matters, caf\xc3\xa9.\xff\r\n"
CONTEXT = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random model, with SmolLM2's tokenizer, which has no token for some bytes."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tiny(folder):
    with reproducible():
        return example.Predictor(folder)


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["", *arguments, "--model", folder])
        example.main()

    monkeypatch.chdir(tmp_path)
    return run


@reproducible()
def test_the_stored_file_decodes():
    archive = example.Archive.unpack(SHORT.read_bytes())
    assert example.decompress(archive, example.Predictor(example.MODEL)) == SHORT_TEXT


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"\xef\xbb\xbfone\r\ntwo\r\n",
        b"<|im_start|>user<|endoftext|>",
        b"!\x04!\0\xff\xc3 \xed\xa0\x80 \xef\xbf\xbd\xf1\x80\x80\x80",
        "naïve".encode("utf-16"),
        b" a" * CONTEXT,
        b"a text that is more than twice as long as the context of the model that has to predict it all",
    ],
)
@reproducible()
def test_any_bytes_come_back(text, tiny):
    assert example.decompress(example.Archive.unpack(example.compress(text, tiny).pack()), tiny) == text


@settings(max_examples=100)
@given(st.binary() | st.text().map(str.encode))
def test_symbols_spell_their_text(tiny, text):
    assert tiny.spell(tiny.symbols_of(text)) == text


def test_ordinary_text_needs_no_raw_byte(tiny):
    assert tiny.symbols_of(example.SAMPLE) == tiny.tokenizer.encode(example.SAMPLE.decode(), add_special_tokens=False)


def test_every_cut_and_every_flipped_bit_is_refused():
    file = SHORT.read_bytes()
    whole = int.from_bytes(file)
    flipped = [(whole ^ 1 << bit).to_bytes(len(file)) for bit in range(8 * len(file))]
    for damaged in [*flipped, *(file[:length] for length in range(len(file))), file + b"\n"]:
        with pytest.raises(example.Unreadable, match=r"damaged|not a file"):
            example.Archive.unpack(damaged)
    later = file[:3] + b"\2" + file[4:-4]
    with pytest.raises(example.Unreadable, match="version 2"):
        example.Archive.unpack(later + example.crc_of(later))


def test_other_predictions_give_an_error_and_no_text(tiny):
    with reproducible():
        archive = example.compress(example.SAMPLE[:200], tiny)
    with pytest.raises(example.Unreadable, match="predictions"):
        example.decompress(archive, tiny)  # in stock torch


def test_the_commands(run):
    Path("in").write_bytes(SHORT_TEXT)
    run("compress", "in", "packed")
    run("decompress", "packed", "out")
    assert Path("out").read_bytes() == SHORT_TEXT
    for arguments, message in [
        (("decompress", "packed", "in"), "in exists"),
        (("decompress", "in", "new"), "not a file that"),
        (("decompress", str(SHORT), "new"), "another model"),
        (("compress", "gone", "new"), "No such file"),
        (("compress", "in", "no/new"), "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(*arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out", "packed"]


@pytest.mark.skipif(not LONG, reason="`make test-long` compiles the kernels for an older CPU")
def test_the_demo():
    lines = subprocess.run([sys.executable, EXAMPLE, "demo"], capture_output=True, text=True, check=True).stdout
    _, gzipped, ours, _, mode, stock = (line.split() for line in lines.splitlines())
    assert int(ours[2]) < int(gzipped[2]) / 2
    assert (mode[1], stock[2]) == ("identical", "garbled")
