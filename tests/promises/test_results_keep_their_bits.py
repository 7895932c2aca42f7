"""Never edit stored_results.json to make a test pass: users hold results like these."""

import json

import numpy as np
import pytest
from promises.stored_results import FILE, RESULTS, digest

STORED = json.loads(FILE.read_bytes())


@pytest.mark.parametrize("name", RESULTS | STORED)
def test_a_result_has_its_stored_bits(name):
    assert digest(RESULTS[name]()) == STORED[name]


def test_a_digest_sees_all_but_the_sign_of_nan():
    x = np.float32([0, 1, np.nan])
    assert digest(x) == digest(np.float32([0, 1, -np.nan]))
    others = np.float32([[-0.0, 1, np.nan], [0, 1 + 2**-23, np.nan], [0, 1, 0]])
    assert len({*map(digest, [x, x[None], x.astype("float64"), *others])}) == 6
