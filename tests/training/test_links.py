import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcond import InputError
from jaxcond._training.links import Links


@pytest.fixture
def ends():
    """Three processes' ends, in this one."""
    pairs = {peer: socket.socketpair() for peer in (1, 2)}
    made = [Links(0, 3, {peer: pair[0] for peer, pair in pairs.items()})]
    made += [Links(peer, 3, {0: pair[1]}) for peer, pair in pairs.items()]
    yield made
    for end in made:
        end.close()


def test_all_get_everything_in_order_though_each_leaves_at_once(ends):
    # More than a socket's buffer holds.
    data = [[f"λ{index}\n" * 200_000, None, {"from": index}] for index in range(3)]

    def take_part(index):
        gathered = [ends[index].gather(part) for part in data[index]]
        ends[index].close()
        return gathered

    with ThreadPoolExecutor(3) as pool:
        for gathered in pool.map(take_part, range(3), timeout=60):
            assert gathered == [list(parts) for parts in zip(*data, strict=True)]


@pytest.mark.parametrize("victim", range(3))
def test_every_other_process_names_the_one_that_stopped(ends, victim):
    ends[0].require_all()
    ends[victim].close()
    for end in ends[:victim] + ends[victim + 1 :]:
        with pytest.raises(InputError, match=f"Process {victim} of 3 has stopped"):
            end.gather(None)
        with pytest.raises(InputError, match=f"Process {victim} of 3 has stopped"):
            end.require_all()
        end.close()
