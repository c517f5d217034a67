"""What other packages keep for a program follows its clones, and dies with it."""

import gc
import pickle
import weakref

import numpy as np

import fluidc as fluid
from fluidc.fluid_api.programs.attachments import Attachment, ProgramCache


def test_clones_and_pickles_take_attachments_but_not_caches():
    program, number, cache = fluid.Program(), Attachment("number", 0), ProgramCache(2)
    number.set(program, 3)
    cache.add(program, "key", lambda: "value")
    for twin in (program.clone(), pickle.loads(pickle.dumps(program))):
        assert (number.get(twin), cache.get(twin, "key")) == (3, None)
        number.set(twin, 4)
    assert (number.get(program), cache.get(program, "key")) == (3, "value")
    program.global_block().create_var("x")
    assert (number.get(program), cache.get(program, "key")) == (3, None)


def test_a_full_cache_evicts_the_least_recently_used_entry():
    program, cache = fluid.Program(), ProgramCache(3)
    for key in "abc":
        cache.add(program, key, object)
    cache.get(program, "a")
    cache.add(program, "d", object)
    assert list(cache.entries(program)) == ["c", "a", "d"]


def test_a_program_dies_although_its_loader_and_its_plan_refer_to_it():
    def run():
        with fluid.program_guard(program := fluid.Program(), fluid.Program()):
            x, y = fluid.data("x", [1]), fluid.data("y", [1])
            fluid.layers.py_func(lambda value: np.array(value) + program.num_blocks, x, y)
            loader = fluid.io.DataLoader.from_generator([x], iterable=False)
        loader.set_batch_generator(lambda: [[[2.0]]]).start()
        assert fluid.Executor().run(program, fetch_list=[y]) == [3]
        return weakref.ref(program)

    reference = run()
    gc.collect()
    assert reference() is None
