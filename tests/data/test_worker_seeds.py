"""Workers draw other numbers than each other in each pass, and a seed repeats them all."""

import functools
import random

import numpy as np
import pytest

import fluidc as fluid

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def torch_draws():
    torch = pytest.importorskip("torch")
    return lambda: torch.rand(1, dtype=torch.float64).item()


GLOBAL = [lambda: np.random.rand, lambda: random.random, torch_draws]
OWN = [
    lambda: np.random.default_rng(0).random,
    lambda: np.random.RandomState(0).rand,
    lambda: random.Random(0).random,
]


def from_loader(draw, **options):
    options.update(num_workers=2, return_list=True, collate_fn=lambda _: [[draw()]])
    loader = fluid.io.DataLoader(range(4), places=fluid.CPUPlace(), **options)
    return [np.array(tensor).item() for ((tensor,),) in loader]


def from_readers(draw):
    return sorted(fluid.io.multiprocess_reader([lambda: [draw(), draw()]] * 2)())


@pytest.mark.parametrize(
    ("read", "make"),
    [(from_loader, make) for make in GLOBAL + OWN] + [(from_readers, make) for make in GLOBAL],
)
def test_numbers_differ_and_follow_the_seed(read, make, monkeypatch):
    monkeypatch.setattr(fluid.Program, "first_seed", 0)
    runs = []
    for seed in 1, 1, 2:
        draw = make()
        fluid.seed_everything(seed)
        runs.append(read(draw) + read(draw))
    assert runs[0] == runs[1] and len({*runs[1], *runs[2]}) == 16


def test_worker_init_fn_has_the_last_word():
    drawn = from_loader(np.random.rand, worker_init_fn=np.random.seed)
    assert drawn[:2] == [np.random.RandomState(worker).rand() for worker in range(2)]


@pytest.mark.parametrize("is_alias", [False, True])
def test_readers_can_share_out_one_order(is_alias, request):
    if is_alias:
        request.getfixturevalue("paddles_quirks")
    generator = np.random if is_alias else np.random.default_rng()
    shares = [functools.partial(lambda n: generator.permutation(40)[n::2], n) for n in range(2)]
    assert sorted(fluid.io.multiprocess_reader(shares)()) == list(range(40))
