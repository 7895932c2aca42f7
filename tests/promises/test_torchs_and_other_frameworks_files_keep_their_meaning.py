"""Never edit `v2/` to make a test pass: users hold files and results like them."""

import json

import pytest
from promises.v2.fixtures import GROUPS, HERE

EXPECTED = json.loads((HERE / "expected.json").read_bytes())


@pytest.mark.parametrize("group", EXPECTED)
def test_files_open_with_their_own_settings_and_give_the_same_bits(group):
    _, read = GROUPS[group]
    assert dict(read()) == EXPECTED[group]
