import pytest

from copy_model import Model


@pytest.mark.parametrize(
    ("sandbox", "ballast"), [("bubblewrap", 0), ("bubblewrap", 300), ("process", 0)]
)
def test_random_copies_and_restores_agree_with_a_plain_model(open_session, sandbox, ballast):
    model = Model(open_session(timeout=30), f"{sandbox}{ballast}", ballast)
    for _ in range(150):
        model.step()
    assert len(set(model.trail)) == 10
