import pytest


@pytest.fixture
def sandbox():
    """Nothing here depends on the sandbox. tests/guarantees has what does."""
    return "bubblewrap"
