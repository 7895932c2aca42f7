"""The private name of TensorFlow that interception needs. The tests of `check_outputs` fail if it changes."""

from typing import Any


def graph_of_function(graph: Any, name: str) -> Any:
    """The graph of a function that an operation of `graph` calls."""
    return graph._get_function(name).graph
