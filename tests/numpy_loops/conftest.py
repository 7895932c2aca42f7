import pytest

from lastbit import _numpy


@pytest.fixture(autouse=True)
def installed():
    _numpy.install()
    yield
    _numpy.uninstall()
