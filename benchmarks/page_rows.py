"""The rows of docs/performance.md: which script measures each, and what the page calls it."""

from typing import NamedTuple


class Row(NamedTuple):
    label: str  # on the page
    command: str  # a script's name after "bench_", and its arguments
    name: str  # as that script prints it
    heading: str = ""  # a part of its table's heading, where the name is in several
    peer: str = ""  # a part of its peer's name. Of all the peers that match, the fastest counts.
    headline: str = ""  # its label in the README, if it is there too


MODELS = "reproducible float32 bfloat16 resnet tiny threads"
TRAINING = "256 tokens, forward and backward"
TINY = "torch.float32, with dropout and AdamW"


def layer(label, case, dtype="float32"):
    return Row(label, "layers --large", f"{case}, {dtype}, with backward")


PRODUCTS = "products large few_rows small everyday_values"
WEIGHTS = "2²⁴ bfloat16 weights"

TABLES = {
    "models": [
        Row("256 tokens", MODELS, "256 tokens", "one thread, float32"),
        Row(
            "With backward", MODELS, TRAINING, "one thread, float32", headline="SmolLM2-135M in the mode, with backward"
        ),
        Row("The same, two threads", MODELS, TRAINING, "two threads"),
        Row("One more token", MODELS, "one token, after 64 or more", headline="Its next token, from the cache"),
        Row("torch's AdamW step", MODELS, "AdamW's step"),
        Row("bfloat16, 256 tokens", MODELS, "256 tokens", "bfloat16"),
        Row("bfloat16, with backward", MODELS, TRAINING, "bfloat16", headline="In bfloat16, with backward"),
        Row("bfloat16, one more token", MODELS, "one token", "bfloat16"),
        Row("ResNet-50, 4 images, with backward", MODELS, "torch.float32, forward and backward", "ResNet"),
        Row("The same, bfloat16", MODELS, "torch.bfloat16, forward and backward", "ResNet"),
        Row("Ten steps of a tiny transformer layer", MODELS, TINY, headline="Training a tiny layer in the mode"),
        Row("Peak memory, with backward", "reproducible memory", TRAINING),
        Row("A tiny Llama's first step, compiling", "reproducible compiling", "A small Llama's first training step"),
    ],
    "layers": [
        layer("Layer norm", "norms: layer"),
        layer("Batch norm", "norms: batch"),
        layer("GELU", "activations: GELU"),
        layer("GELU, bfloat16", "activations: GELU", "bfloat16"),
        layer("Cross entropy", "losses: cross entropy"),
        layer("Dropout", "dropout: dropout"),
        layer("Causal attention", "attention: causal"),
        layer("Depthwise convolution", "depthwise: 3 x 3"),
        layer("Global pooling of 7×7", "pooling: global, of 7 x 7"),
        layer("LSTM, width 256, batch 32", "recurrent: LSTM"),
        layer("LSTM, width 128, batch 8", "recurrent: narrow LSTM"),
        layer("`grid_sample`", "grid_sample: fixed grid"),
        layer("`grid_sample`, learned grid", "grid_sample: learned grid"),
        layer("CTC loss", "losses: CTC"),
    ],
    "others": [
        Row("`fft`, 256 lines of 1,024", "fourier", "fft, 256 × 1024"),
        Row("200 `fft`s of 64", "fourier", "fft of 64, 200 calls"),
        Row("`solve`, 576²", "linalg large small", "`solve`, 576²"),
        Row("`svd`, 576²", "linalg large small", "`svd`, 576²"),
        Row("100 `svd`s of 4²", "linalg large small", "`svd`, 4², 100 calls"),
        Row("`np.exp`, 2²⁰ float32", "numpy", "exp", "float32"),
        Row("`np.exp`, 2²⁰ float64", "numpy", "exp", "float64"),
        Row("`np.argpartition`, 2²⁰", "numpy", "argpartition"),
    ],
    "logs": [
        Row("SmolLM2-135M, bfloat16", "logs tiny smollm bfloat16", "A step of SmolLM2-135M, on 256 tokens"),
        Row("20 steps of a tiny layer", "logs tiny smollm bfloat16", "20 steps of a transformer layer of width 64"),
    ],
    "splits": [
        Row("Adding 2²⁴ bfloat16 gradients", "accumulation kernels", "2^24 bfloat16"),
        Row("Adding 2²⁴ float32 gradients", "accumulation kernels", "2^24 float32"),
        Row('`split="any"`, 8 micro-batches', "splits bfloat16", "bfloat16"),
        Row('`split="any"`, 4 on two ranks', "splits bfloat16 --micro-batches 4 --ranks 2", "bfloat16"),
        Row("`all_reduce`, 2²⁴ float32", "scale all_reduce", "sum of 2^24 float32"),
        Row("Joining 2²⁴ exact bfloat16 gradients", "scale all_reduce", "sum of bfloat16, after 3 passes"),
        Row("A tensor-parallel step", "tensor_parallel", "A step on 256 tokens"),
    ],
    "training": [
        Row("AdamW, 2²⁴ weights", "optimizers", WEIGHTS, peer="fused", headline="AdamW in bfloat16"),
        Row("With 8-bit state", "optimizers", f"{WEIGHTS}, 8-bit state", peer="fused"),
        Row("AdamW, 1,000 tiny tensors", "optimizers", "1,000 bfloat16 tensors of 64"),
        Row("`low_precision`, Muon", "low_precision", "Muon, 16 matrices of 256 x 512"),
        Row("`low_precision`, SGD", "low_precision", "SGD with momentum, distilgpt2's layers"),
        Row("`low_precision`, Lion, 1,000 tiny tensors", "low_precision", "Lion, 1,000 tensors of 64"),
        Row("`stochastic_cast` to bfloat16", "rounding", "stochastic, to bfloat16"),
        Row("`stochastic_cast` to float8", "rounding", "stochastic, to float8 e4m3fn"),
        Row("`quantize` to MXFP4", "rounding", "MXFP4 `quantize`"),
    ],
    "reductions": [
        Row("`sum`", "reductions", "float32", "Sums", headline="Exact float32 sum"),
        Row("`sum`, float64", "reductions", "float64", "Sums"),
        Row("`sum`, float64 that cancels", "reductions", "float64 that cancels"),
        Row("`sum`, 100 values", "reductions", "100 values"),
        Row("`var`", "reductions", "float32 `var`"),
        Row("`cumsum`", "reductions", "float32 `cumsum`"),
        Row("`segment_sum`, 100,000 rows", "segments", "100,000 rows of 64 into 30,000", "in float32"),
        Row("`sum` of 2²⁴, `jax.jit`", "xla", "`sum`, host route"),
        Row("The same, `jax.export`", "xla", "`sum`, device route"),
        Row("The same, `tf.function`", "xla", "`tf.function`"),
    ],
    "products": [
        Row("2048³", PRODUCTS, "2048³, float32", headline="Exact float32 matrix product"),
        Row("1024×2048², bfloat16", "bfloat16_products normal", "1,024 × 2,048 × 2,048"),
        Row("1024³, float64", PRODUCTS, "1024³, float64"),
        Row("One row by 4096²", PRODUCTS, "1 × 4096², `x @ W.T`"),
        Row("4³", PRODUCTS, "4 × 4 × 4"),
        Row("A 768² matrix by its inverse", PRODUCTS, "768³, float32, `Q.T @ Q`"),
        Row("`exp`, 2²⁰ values", "functions", "exp, 2^20 values"),
        Row("`exp`, float64", "functions", "exp, float64"),
        Row("`pow`, squares of integers", "functions", "pow, squares of whole numbers"),
        Row("`softmax`, 256×32,768", "functions", "softmax, 256 x 32,768"),
        Row("`softmax`, float64", "functions", "softmax, 256 x 32,768, float64"),
    ],
    "checks": [
        Row("`check_gradients`, 4,000 float64", "gradients", "torch, 4,000 float64", peer="fast_mode"),
        Row("The same", "gradients", "torch, 4,000 float64", peer="gradcheck"),
    ],
}
