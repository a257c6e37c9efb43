import pytest


@pytest.fixture(autouse=True)
def _graphs_in_short_runs(traced_early):
    pass
