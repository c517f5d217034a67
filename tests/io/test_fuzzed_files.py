"""Mutations of our own files give errors only. FLUIDC_FUZZ_ROUNDS makes the search longer."""

import contextlib
import io
import os
import random

import numpy as np
import pytest
from saved_models import MODELS, decoder, export

import fluidc as fluid
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.io.pickles import read_state, write_state
from fluidc.fluid_api.io.tensor_files import TensorReader, write_tensors
from fluidc.fluid_api.programs.messages import parse_message
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.values import Item, lod_problem

ROUNDS = int(os.environ.get("FLUIDC_FUZZ_ROUNDS", 150))
# Sizes are small or impossible: one in between would be a valid request for gigabytes.
NUMBERS = [-(2**31), -7, -2, -1, 0, 1, 2, 3, 5, 64]
LONG_NUMBERS = [*NUMBERS, 2**62]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        start, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 4, 8])
        other = rng.randrange(len(data) + 1)
        options = [rng.randbytes(length), b"\xff" * length, bytes(length), data[other:][:length]]
        data[start : start + length] = rng.choice([*options, b""])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def mutate_model(model, rng):
    """One change that leaves the message well-formed, so that it gets past the parser."""
    block = rng.choice(model.blocks)
    op, variable = rng.choice(block.ops), rng.choice(block.vars or model.blocks[0].vars)
    tensor, slot = variable.type.lod_tensor.tensor, rng.choice([*op.inputs, *op.outputs])
    names = [v.name for inner in model.blocks for v in inner.vars]

    def edit(items, options):
        position = rng.randrange(len(items) + 1)
        items[position : position + rng.randrange(2)] = rng.sample(options, rng.randrange(2))

    def edit_attribute():
        attr = rng.choice(op.attrs or [op.attrs.add()])
        attr.i = attr.block_idx = rng.choice(NUMBERS)
        attr.f, attr.b = rng.choice([np.nan, np.inf, -1, 0]), not attr.b
        attr.s = rng.choice(["", "relu", "time_major", "sequences", "SUM"])
        edit(attr.ints, NUMBERS)
        edit(attr.strings, names)

    rng.choice(
        [
            *[edit_attribute] * 4,
            *[lambda: edit(slot.arguments, names)] * 2,
            lambda: edit(tensor.dims, LONG_NUMBERS),
            lambda: setattr(tensor, "data_type", rng.randrange(7)),
            lambda: setattr(variable.type, "type", rng.choice([7, 8, 13])),
            lambda: setattr(variable, "persistable", not variable.persistable),
            lambda: setattr(op, "type", rng.choice(sorted(OPERATORS))),
            lambda: block.ops.append(op),
            lambda: block.ops.remove(op),
        ]
    )()


def test_tensor_files():
    rng, lod = random.Random(0), (np.array([0, 1, 2]), np.array([0, 1, 3]))
    write_tensors([Item(np.ones((3, 2), "float32"), lod)], memory := io.BytesIO())
    for _ in range(10 * ROUNDS):
        data = mutated_bytes(memory.getvalue(), rng)
        with contextlib.suppress(ValueError):
            array, lod = TensorReader(io.BytesIO(data)).read()
            assert array.nbytes < len(data) and lod_problem(lod, len(array)) is None


def test_pickles():
    rng = random.Random(0)
    write_state({"a": np.ones((2, 2), "float32"), "b": np.arange(2)}, memory := io.BytesIO())
    for _ in range(10 * ROUNDS):
        with contextlib.suppress(ValueError):
            assert type(read_state(io.BytesIO(mutated_bytes(memory.getvalue(), rng)))) is dict


@pytest.mark.parametrize("build", MODELS)
def test_models_and_their_runs(tmp_path, build):
    feed, rng = export(build, tmp_path, params_filename="params"), random.Random(0)
    original, params = ((tmp_path / name).read_bytes() for name in ("__model__", "params"))
    runs = 0
    for position in range(ROUNDS):
        mutate_model(model := parse_message("ProgramDesc", original), rng)
        data = model.SerializeToString() if position % 3 else mutated_bytes(original, rng)
        with contextlib.suppress(ValueError, TypeError, UnsupportedError, MemoryError):
            program, _, targets = fluid.io.load_inference_model(None, None, data, params)
            runs += 1
            # A `while` whose condition has changed is a valid program that may never end.
            if build is not decoder:
                fluid.Executor().run(program, feed, targets, return_numpy=False)
    assert 0 < runs < ROUNDS
