import pytest

from lastbit._arithmetic.functions import last_resort


@pytest.fixture
def last_resorts(monkeypatch):
    """A list that grows with each interval that the last resort tries to round."""
    calls, ends = [], last_resort.ends
    monkeypatch.setattr(last_resort, "ends", lambda interval: (calls.append(interval), ends(interval))[1])
    return calls
