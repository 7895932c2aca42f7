"""Compresses a text with a language model, where one different bit in a prediction would ruin all that follows.

    pip install 'transformers>=5.27' constriction   # on ARM Linux, build constriction from its repository
    python examples/compress_text.py demo [TEXT]
    python examples/compress_text.py compress TEXT PACKED
    python examples/compress_text.py decompress PACKED TEXT

A range coder spends few bits on a token that the model expects. To read them back, it needs the very same
probabilities. But compressing scores a whole text in one pass, while decompressing must go token by token from the KV
cache, perhaps on another machine. In stock torch those give different numbers. In the reproducible mode they do not.

A file is a `HEADER`, the coder's little-endian words, and a CRC-32 of both.
"""

import argparse
import gzip
import multiprocessing
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
from transformers.convert_slow_tokenizer import bytes_to_unicode

import lastbit as lb
from lastbit.torch import reproducible

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAGIC = b"LBZ"
VERSION = 1  # of the layout, and of all that decides a symbol's weight: the constants below, and `Predictor`
HEADER = struct.Struct("<3sB4sI8s")  # the magic, the version, and the first three fields of an `Archive`
CRC_SIZE = 4
WINDOW = 1024  # the model starts afresh after this many symbols, which bounds the memory of a pass
TOTAL = 1 << 24  # the coder's probabilities are multiples of 1 / TOTAL
RAW_WEIGHT = 255  # so a byte that no token spells costs 16 bits
# With these, torch and lastbit's own kernels act as on a processor with no AVX and no FMA.
OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "NUMBA_CPU_NAME": "generic",
}
SHOWN_SYMBOLS = 24  # of the text that stock torch gives back
SAMPLE = b"""\
The ferry to the island leaves twice a day, unless the wind is from the north. In that case the captain stays in the
harbour cafe, and the passengers have to find something else to do. Most of them walk up to the old church, which has a
fine view of the sea and a small museum about the history of fishing. By the time they come back down, the weather has
usually changed, and the boat has left without them. The people who run the only hotel in town say that this is a
coincidence.
"""


class Unreadable(Exception):
    """A file does not give back its text."""


class Archive(NamedTuple):
    model: bytes
    count: int  # of symbols
    checksum: bytes  # of the text
    words: bytes

    def pack(self) -> bytes:
        body = HEADER.pack(MAGIC, VERSION, self.model, self.count, self.checksum) + self.words
        return body + crc_of(body)

    @classmethod
    def unpack(cls, file: bytes) -> "Archive":
        if not file.startswith(MAGIC):
            raise Unreadable("it is not a file that `compress` wrote")
        body = file[:-CRC_SIZE]
        if len(body) < HEADER.size or crc_of(body) != file[-CRC_SIZE:]:
            raise Unreadable("it is damaged or cut short; get another copy")
        _, version, *fields = HEADER.unpack_from(body)
        if version != VERSION:
            raise Unreadable(f"it has version {version}, and this script reads {VERSION}; use the one that wrote it")
        return cls(*fields, body[HEADER.size :])


def crc_of(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(CRC_SIZE, "little")


def checksum_of(text: bytes) -> bytes:
    return sha256(text).digest()[:8]


class Predictor:
    """A model's alphabet, and its weights for the next symbol. The symbols are its tokens, then the 256 raw bytes.

    Make it inside the mode, since a model's set-up does arithmetic too.
    """

    def __init__(self, name: str, device: str = "cpu") -> None:
        logging.disable_progress_bar()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
        self.tokens = self.model.config.vocab_size
        self.window = min(WINDOW, self.model.config.max_position_embeddings)
        byte_of = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
        names = self.tokenizer.convert_ids_to_tokens(list(range(self.tokens)))
        self.spellings = [b"".join(byte_of.get(letter, b"") for letter in name or "") for name in names]
        self.spellings += [bytes([byte]) for byte in range(256)]
        self.identity = bytes.fromhex(lb.fingerprint([self.model, b"\0".join(self.spellings)]))[:4]

    def spell(self, symbols: Iterable[int]) -> bytes:
        return b"".join(self.spellings[symbol] for symbol in symbols)

    def symbols_of(self, text: bytes) -> list[int]:
        """A tokenizer drops or alters some bytes. Halving finds them, and they become raw."""
        tokens = self.tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False, verbose=False)
        if self.spell(tokens) == text:
            return tokens
        letters = text.decode(errors="surrogateescape")
        if len(letters) == 1:
            return [self.tokens + byte for byte in text]
        middle = len(letters[: len(letters) // 2].encode(errors="surrogateescape"))
        return self.symbols_of(text[:middle]) + self.symbols_of(text[middle:])

    def in_one_pass(self, symbols: list[int]) -> Iterator[np.ndarray]:
        """The weights from which each symbol is chosen."""
        for start in range(0, len(symbols), self.window):
            before = [None, *symbols[start : start + self.window][:-1]]
            yield from map(self._weights, self._run(before, use_cache=False).logits[0])

    def one_by_one(self, count: int, choose: Callable[[np.ndarray], int]) -> Iterator[int]:
        """The symbols that are chosen from the same weights."""
        for position in range(count):
            if position % self.window == 0:
                symbol = cache = None
            output = self._run([symbol], cache=cache, use_cache=True)
            cache = output.cache
            symbol = choose(self._weights(output.logits[0, 0]))
            yield symbol

    @torch.no_grad()
    def _run(self, symbols: list[int | None], **options):
        """The model sees its first token at the start of a window, which is None, and in the place of a raw byte."""
        ids = [symbol if symbol is not None and symbol < self.tokens else 0 for symbol in symbols]
        return self.model(torch.tensor([ids], device=self.model.device), **options)

    def _weights(self, logits: torch.Tensor) -> np.ndarray:
        """Whole numbers. With the 1 that the coder adds to each, they sum to TOTAL, so it has nothing to round."""
        free = TOTAL - len(self.spellings)
        probabilities = logits.float().softmax(0).cpu().numpy().astype(np.float64)
        weights = np.append(np.floor(probabilities * (free - 256 * RAW_WEIGHT)), [RAW_WEIGHT] * 256)
        weights[weights.argmax()] += free - weights.sum()
        return weights


def write_symbols(symbols: Iterable[int], weights: Iterable[np.ndarray]) -> bytes:
    from constriction import stream

    encoder = stream.queue.RangeEncoder()
    for symbol, row in zip(symbols, weights, strict=True):
        encoder.encode(symbol, stream.model.Categorical(row, perfect=False))
    return encoder.get_compressed().astype("<u4").tobytes()


def symbol_reader(words: bytes) -> Callable[[np.ndarray], int]:
    """A function from the next symbol's weights to that symbol."""
    from constriction import stream

    decoder = stream.queue.RangeDecoder(np.frombuffer(words, "<u4").astype(np.uint32))

    def read(weights: np.ndarray) -> int:
        try:
            return int(decoder.decode(stream.model.Categorical(weights, perfect=False)))
        except AssertionError:  # constriction's word for bits that no symbol would have given
            raise Unreadable("the model's predictions are not those that wrote it") from None

    return read


def compress(text: bytes, predictor: Predictor) -> Archive:
    symbols = predictor.symbols_of(text)
    words = write_symbols(symbols, predictor.in_one_pass(symbols))
    return Archive(predictor.identity, len(symbols), checksum_of(text), words)


def decompress(archive: Archive, predictor: Predictor, reader: Callable = symbol_reader) -> bytes:
    if archive.model != predictor.identity:
        raise Unreadable("another model wrote it; name that one with --model")
    text = predictor.spell(predictor.one_by_one(archive.count, reader(archive.words)))
    if checksum_of(text) != archive.checksum:
        raise Unreadable("the model's predictions are not those that wrote it; check `lastbit audit --section mode`")
    return text


def read_both(model: str, ours: Archive, stock: Archive) -> tuple[bytes, bytes]:
    """The whole text in the mode, and the start of whatever stock torch makes of its own file."""
    with reproducible():
        text = decompress(ours, Predictor(model))
    predictor, symbols = Predictor(model), []
    try:
        symbols += islice(predictor.one_by_one(stock.count, symbol_reader(stock.words)), SHOWN_SYMBOLS)
    except Unreadable:
        return text, predictor.spell(symbols) + b" [the coder gave up]"
    return text, predictor.spell(symbols)


def demo(text: bytes, model: str, device: str) -> None:
    with reproducible():
        ours = compress(text, Predictor(model, device))
    stock = compress(text, Predictor(model, device))
    print(f"the text    {len(text):7,} bytes")
    print(f"gzip -9     {len(gzip.compress(text)):7,} bytes")
    print(f"the model   {len(ours.pack()):7,} bytes, in one pass")
    print("Decompressing token by token, as a CPU with no AVX and no FMA:", flush=True)
    os.environ.update(OLDER_CPU)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_cpu:
        whole, start = other_cpu.submit(read_both, model, ours, stock).result()
    print(f"reproducible()  {'identical' if whole == text else 'garbled':9}  {whole[:70].decode(errors='replace')!a}")
    verdict = "right so far" if text.startswith(start) else "garbled"
    print(f"stock torch     {verdict:9}  {start[:70].decode(errors='replace')!a}")


def convert(command: str, source: Path, target: Path, model: str, device: str) -> None:
    """The target is written only once it is known to be right, and never over another file."""
    if target.exists():
        raise FileExistsError(f"{target} exists; remove it, or choose another name")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {target.parent} does not exist")
    contents = source.read_bytes()
    with reproducible():
        if command == "compress":
            result = compress(contents, Predictor(model, device)).pack()
            print(f"{len(contents):,} bytes became {len(result):,}; gzip -9 gives {len(gzip.compress(contents)):,}")
        else:
            result = decompress(Archive.unpack(contents), Predictor(model, device))
    with target.open("xb") as file:
        file.write(result)


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    shared.add_argument("--device", default="cpu")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", parents=[shared]).add_argument("source", type=Path, nargs="?")
    for name in ("compress", "decompress"):
        command = commands.add_parser(name, parents=[shared])
        command.add_argument("source", type=Path)
        command.add_argument("target", type=Path)
    options = parser.parse_args()
    try:
        if options.command == "demo":
            demo(options.source.read_bytes() if options.source else SAMPLE, options.model, options.device)
        else:
            convert(options.command, options.source, options.target, options.model, options.device)
    except Unreadable as error:
        sys.exit(f"cannot decompress {options.source or 'the sample'}: {error}")
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
