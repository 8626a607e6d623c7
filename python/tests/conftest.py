"""Fixtures. `scripts/checks/python.sh` runs these tests on an installed wheel.

The files named `on_*.py` need more than that, so pytest runs them only when they are named.
"""

import os
from collections.abc import Iterator

import pytest
from support import Pair

import weft

os.environ["FI_WEFT_IFACE"] = "lo"


@pytest.fixture(params=["weft", "weft_tcp"])
def pair(request: pytest.FixtureRequest) -> Iterator[Pair]:
    with weft.Endpoint(request.param) as near, weft.Endpoint(request.param) as far:
        near.add_peer(far.address)
        far.add_peer(near.address)
        yield near, far
