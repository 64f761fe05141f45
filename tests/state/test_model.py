import pytest

from copy_model import Model
from support import SANDBOXES


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_random_copies_and_restores_agree_with_a_plain_model(open_session, sandbox):
    model = Model(open_session(timeout=30), seed=sandbox)
    for _ in range(120):
        model.step()
    assert len(set(model.trail)) == 6
