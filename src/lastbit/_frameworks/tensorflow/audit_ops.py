"""TensorFlow's own operations, called as its users would, for the audit."""

import tensorflow as tf

VERSION = tf.__version__
REFUSALS = (tf.errors.OpError, TypeError)
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "rsqrt")
OPERATIONS = {
    "sum": tf.reduce_sum,
    "mean": tf.reduce_mean,
    "var": tf.math.reduce_variance,
    "norm": tf.norm,
    "dot": lambda x, y: tf.tensordot(x, y, axes=1),
    "matmul": tf.matmul,
    "cumsum": tf.cumsum,
    "cast": tf.cast,
    **{f"math.{name}": getattr(tf.math, name) for name in _FUNCTIONS},
    "softmax": tf.nn.softmax,
    "log_softmax": tf.nn.log_softmax,
    "logsumexp": tf.reduce_logsumexp,
}
