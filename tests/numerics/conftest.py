import pytest
from families import ROUTES

_ON_CUDA = "cuda", "hopper"


@pytest.fixture(
    params=[pytest.param(x, marks=[pytest.mark.cuda] * x.startswith(_ON_CUDA)) for x in ROUTES]
)
def route(request):
    return ROUTES[request.param]
