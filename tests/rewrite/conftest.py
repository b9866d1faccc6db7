import pytest

from jaxkern._gpu import card


@pytest.fixture(autouse=True)
def as_with_a_gpu(request, monkeypatch):
    """Without a GPU, `accelerate` keeps the program as written. This makes the CPU run the rewritten one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(card, "attached_cards", lambda: (card.Card(),))
