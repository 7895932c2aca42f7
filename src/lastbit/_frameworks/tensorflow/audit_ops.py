"""TensorFlow's own operations, called as its users would, for the audit."""

import tensorflow as tf

VERSION = tf.__version__
REFUSALS = (tf.errors.OpError, TypeError)
OPERATIONS = {
    "sum": tf.reduce_sum,
    "mean": tf.reduce_mean,
    "var": tf.math.reduce_variance,
    "norm": tf.norm,
    "dot": lambda x, y: tf.tensordot(x, y, axes=1),
    "matmul": tf.matmul,
    "cumsum": tf.cumsum,
    "cast": tf.cast,
}
