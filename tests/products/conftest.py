import pytest
from products.routes import ROUTES, taking


@pytest.fixture
def dtype(request):
    """For `each_dtype`. One such as "bfloat16 by dot" sends every product that it can down that route."""
    name, _, route = request.param.partition(" by ")
    with taking(route or None):
        yield name


@pytest.fixture(params=ROUTES)
def route(request):
    with taking(request.param):
        yield request.param
