"""Ten times the size must cost about ten times the time and memory.

    python benchmarks/scaling.py [--scale 2] [part of a case's name ...]

A case takes a size, prepares what it needs, and returns the work to measure. Time is process time
on one thread; memory is the peak that `tracemalloc` sees, at a fifth of the sizes, since tracing
slows a long plan down a hundredfold. The exit status is 1 if a ratio is above 20.
"""

import argparse
import contextlib
import gc
import pickle
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import numpy as np

import fluidc as fluid
from fluidc import layers

GROWTH, WORST_RATIO = 10, 20
WIDTH = 8
# By name: the function, and its smaller size.
CASES = {}


def ones(*shape):
    return np.ones(shape, "float32")


def integer(value):
    return layers.fill_constant([1], "int64", value)


def started():
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    return exe


# Programs that grow. Each takes a size and a [batch, WIDTH] input, and returns its result.


def chain(size, x):
    for _ in range(size):
        x = layers.tanh(x)
    return x


def dense_layers(size, x):
    for _ in range(size):
        x = layers.fc(x, WIDTH, act="tanh")
    return x


def own_rates(size, x):
    for index in range(size):
        x = layers.fc(x, WIDTH, param_attr=fluid.ParamAttr(learning_rate=1 / (index + 2)))
    return x


def unrolled_cell(size, x):
    cell, h = layers.GRUCell(WIDTH), x
    steps = layers.expand(layers.unsqueeze(x, [1]), [1, size, 1])
    for step in range(size):
        h, _ = cell(steps[:, step], h)
    return h


def unrolled_array(size, x):
    array = layers.array_write(x, integer(0))
    for step in range(size):
        layers.array_write(layers.array_read(array, integer(step)) * x, integer(step + 1), array)
    return layers.tensor_array_to_tensor(array)[0]


def long_cell(size, x):
    class Cell(layers.RNNCell):
        def call(self, step, h):
            h = chain(size, step + h)
            return h, h

    return layers.rnn(Cell(), layers.stack([x, x], 1), x)[1]


def stacked_loops(size, x):
    steps = layers.stack([x, x], 1)
    for _ in range(size):
        steps, _ = layers.rnn(layers.GRUCell(WIDTH), steps)
    return steps


def split_concat(size, x):
    return layers.concat(layers.split(layers.expand(x, [1, size]), size, 1)[::-1], 1)


def stack_unstack_sums(size, x):
    return layers.sums(layers.unstack(layers.stack([x] * size)))


def conds(size, x):
    holds = integer(0) < integer(1)
    for _ in range(size):
        x = layers.cond(holds, partial(layers.tanh, x), partial(layers.sigmoid, x))
    return x


def case(size, x):
    last = integer(size - 1)
    return layers.case([(last <= integer(i), partial(layers.scale, x, i)) for i in range(size)])


def switch_case(size, x):
    def branch(index):
        return layers.fc(x, WIDTH, param_attr=f"weight_{index}", bias_attr=False)

    return layers.switch_case(integer(size - 1), [partial(branch, i) for i in range(size)])


def switch(size, x):
    last, result = integer(size - 1), layers.assign(x)
    with layers.Switch() as chosen:
        for index in range(size):
            with chosen.case(last <= integer(index)):
                layers.assign(layers.scale(x, index), result)
    return result


def build(model, size):
    return layers.mean(model(size, layers.fc(fluid.data("x", [-1, WIDTH]), WIDTH)))


def minimize(loss):
    clip, decay = fluid.clip.GradientClipByGlobalNorm(1), fluid.regularizer.L2Decay(0.01)
    return fluid.optimizer.Adam(regularization=decay, grad_clip=clip).minimize(loss)


def building(model, size):
    return lambda: minimize(build(model, size))


def first_run(model, size):
    minimize(loss := build(model, size))
    return partial(started().run, feed={"x": ones(2, WIDTH)}, fetch_list=[loss])


def later_run(model, size):
    (run := first_run(model, size))()
    return run


for model, size in {
    chain: 80,
    dense_layers: 20,
    own_rates: 20,
    unrolled_cell: 5,
    unrolled_array: 20,
    long_cell: 60,
    stacked_loops: 3,
    split_concat: 200,
    stack_unstack_sums: 200,
    conds: 10,
    case: 10,
    switch_case: 10,
    switch: 10,
}.items():
    for stage in (building, first_run, later_run):
        CASES[f"{model.__name__}: {stage.__name__}"] = partial(stage, model), size


# What is done to a whole program. Each takes the loss, what `minimize` gave, and an empty folder.


def startup(loss, updates, folder):
    return started


def clone(loss, updates, folder):
    return lambda: [loss.block.program.clone(for_test) for for_test in (False, True)]


def prune(loss, updates, folder):
    return partial(started().run, feed={"x": ones(2, WIDTH)}, fetch_list=[loss, updates])


def fetch_gradients(loss, updates, folder):
    gradients = [gradient for _, gradient in updates[1]]
    (run := partial(started().run, feed={"x": ones(2, WIDTH)}, fetch_list=gradients))()
    return run


def serialize(loss, updates, folder):
    return lambda: fluid.Program.parse_from_string(loss.block.program.serialize_to_string())


def pickles(loss, updates, folder):
    started()
    return lambda: pickle.loads(pickle.dumps((loss.block.program, fluid.global_scope())))


def inference_model(loss, updates, folder):
    exe = started()

    def save_and_load():
        fluid.io.save_inference_model(folder, ["x"], [loss], exe, params_filename="weights")
        fluid.io.load_inference_model(folder, exe, params_filename="weights")

    return save_and_load


def persistables(loss, updates, folder):
    exe = started()

    def save_and_load():
        fluid.io.save_persistables(exe, folder)
        fluid.io.load_persistables(exe, folder)

    return save_and_load


def checkpoint(loss, updates, folder):
    exe = started()

    def save_and_load():
        fluid.save(loss.block.program, f"{folder}/model")
        fluid.load(loss.block.program, f"{folder}/model", exe)

    return save_and_load


def on_program(action, size):
    loss = build(dense_layers, size)
    folder = tempfile.TemporaryDirectory()
    work = action(loss, minimize(loss), folder.name)
    # The folder lasts as long as the work does.
    return lambda folder=folder: work()


for action, size in {
    startup: 20,
    clone: 30,
    prune: 15,
    fetch_gradients: 20,
    serialize: 10,
    pickles: 20,
    inference_model: 10,
    persistables: 4,
    checkpoint: 20,
}.items():
    CASES[f"dense_layers: {action.__name__}"] = partial(on_program, action), size


# Loops whose steps grow. Each takes their number and a [steps, 2, WIDTH] input.


@contextlib.contextmanager
def counting(steps):
    step, end = integer(0), integer(steps)
    running = step < end
    with layers.While(running).block():
        yield step
        layers.less_than(layers.increment(step), end, cond=running)


def row(x, step):
    return layers.reshape(layers.gather(x, step), [2, WIDTH])


def while_block(steps, x):
    h = layers.assign(x[0])
    with counting(steps) as step:
        layers.assign(layers.tanh(h + row(x, step)), h)
    return h


def while_loop(steps, x):
    def body(step, h):
        return step + 1, layers.tanh(h + x[step])

    return layers.while_loop(lambda step, _: step < steps, body, [integer(0), x[0]])[1]


def filled(steps, x, position=lambda step: step):
    array = layers.create_array("float32")
    with counting(steps) as step:
        layers.array_write(row(x, step), position(step), array)
    return array


def array_in_order(steps, x):
    return layers.tensor_array_to_tensor(filled(steps, x), use_stack=True)[0]


def array_out_of_order(steps, x):
    return layers.tensor_array_to_tensor(filled(steps, x, lambda step: steps - 1 - step))[0]


def array_overwritten(steps, x):
    array = filled(steps, x)
    with counting(steps) as step:
        layers.array_write(layers.tanh(layers.array_read(array, step)), step, array)
    return layers.tensor_array_to_tensor(array)[0]


def array_read(steps, x):
    array, h = filled(steps, x), layers.assign(x[0])
    with counting(steps) as step:
        layers.assign(layers.tanh(h + layers.array_read(array, step)), h)
    return h


def array_in_branch(steps, x):
    array = filled(steps, x)
    with counting(steps) as step, layers.Switch() as chosen, chosen.case(step > 0):
        layers.array_write(layers.array_read(array, step - 1) * 0.5, step, array)
    return layers.tensor_array_to_tensor(array)[0]


def static_rnn(steps, x):
    loop, first = layers.StaticRNN(), x[0]
    with loop.step():
        step, h = loop.step_input(x), loop.memory(init=first)
        loop.update_memory(h, new := layers.tanh(h + step))
        loop.step_output(new)
    return loop()


def as_sequences(steps, x):
    return layers.lod_reset(layers.reshape(x, [-1, WIDTH]), target_lod=[0, steps, 2 * steps])


def dynamic_rnn(steps, x):
    loop, sequences = layers.DynamicRNN(), as_sequences(steps, x)
    with loop.block():
        step, h = loop.step_input(sequences), loop.memory(shape=[WIDTH])
        loop.update_memory(h, new := layers.tanh(h + step))
        loop.output(new)
    return loop()


class SortingCell(layers.RNNCell):
    """Sorting has no compiled form, so a loop over this cell takes the general path."""

    def call(self, step, h):
        h = layers.tanh(layers.argsort(step + h)[0])
        return h, h


def general_rnn(steps, x):
    lengths = layers.concat([integer(steps), integer(steps // 2)])
    return layers.rnn(SortingCell(), x, x[0], lengths, time_major=True)[0]


def embed(ids):
    return fluid.embedding(ids, [WIDTH, WIDTH], param_attr="table")


def decoded(decoder, steps, x):
    return layers.dynamic_decode(decoder, x[0], max_step_num=steps - 1)


def teacher_forcing(steps, x):
    helper = layers.TrainingHelper(x, layers.concat([integer(steps)] * 2), time_major=True)
    return decoded(layers.BasicDecoder(SortingCell(), helper), steps, x)[0].cell_outputs


def own_helper(steps, x):
    class Helper(layers.TrainingHelper):
        """A subclass is asked for the inputs of each step in turn."""

    helper = Helper(x, layers.concat([integer(steps)] * 2), time_major=True)
    return decoded(layers.BasicDecoder(layers.GRUCell(WIDTH), helper), steps, x)[0].cell_outputs


def greedy_decoding(steps, x, helper_type=layers.GreedyEmbeddingHelper):
    # No token is the end token, so every step is taken.
    helper = helper_type(embed, layers.zeros([2], "int64"), WIDTH)
    return decoded(layers.BasicDecoder(layers.GRUCell(WIDTH), helper), steps, x)[0].cell_outputs


def sampled_decoding(steps, x):
    return greedy_decoding(steps, x, layers.SampleEmbeddingHelper)


def beam_decoding(steps, x):
    never_ends = partial(layers.pad, paddings=[0, 0, 0, 0, 0, 1], pad_value=-1e9)
    decoder = layers.BeamSearchDecoder(layers.GRUCell(WIDTH), 0, WIDTH, 2, embed, never_ends)
    return decoded(decoder, steps, x)[1].log_probs


def lod_beam_search(steps, x):
    def first(value):
        rows = layers.lod_reset(value, target_lod=[0, 1, 2])
        return layers.array_write(layers.lod_append(rows, [0, 1, 2]), integer(0))

    ids, scores = first(layers.zeros([2, 1], "int64")), first(layers.zeros([2, 1], "float32"))
    with counting(steps) as step:
        last_ids, last_scores = layers.array_read(ids, step), layers.array_read(scores, step)
        totals = layers.lod_reset(row(x, step) + last_scores, last_scores)
        new_ids, new_scores = layers.beam_search(last_ids, last_scores, None, totals, 1, WIDTH)
        layers.array_write(new_ids, step + 1, ids)
        layers.array_write(new_scores, step + 1, scores)
    return layers.beam_search_decode(ids, scores, 1, WIDTH)[1]


def rank_tables(steps, x):
    """A DynamicRNN as Paddle saves it."""

    def call(type, like, **inputs):
        block = fluid.default_main_program().current_block()
        out = block.create_var(shape=like.shape, dtype=like.dtype, type=like.type)
        block.append_op(type, inputs, {"Out": out})
        return out

    sequences, states, h = as_sequences(steps, x), layers.create_array("float32"), x[0]
    table = call("lod_rank_table", h, X=sequences)
    inputs = call("lod_tensor_to_array", states, X=sequences, RankTable=table)
    with counting(steps) as step:
        running = call("shrink_rnn_memory", h, X=h, I=step, RankTable=table)
        layers.assign(layers.tanh(running + layers.array_read(inputs, step)), h)
        layers.array_write(h, step, states)
    return call("array_to_lod_tensor", h, X=states, RankTable=table)


def looping(loop, trains, steps):
    x = layers.fc(fluid.data("x", [steps, 2, WIDTH]), WIDTH, num_flatten_dims=2)
    loss = layers.mean(loop(steps, x))
    if trains:
        fluid.optimizer.SGD(0.01).minimize(loss)
    (run := partial(started().run, feed={"x": ones(steps, 2, WIDTH)}, fetch_list=[loss]))()
    return run


for loop, size in {
    while_block: 200,
    while_loop: 200,
    array_in_order: 400,
    array_out_of_order: 400,
    array_overwritten: 300,
    array_read: 200,
    array_in_branch: 200,
    static_rnn: 1000,
    dynamic_rnn: 1000,
    general_rnn: 100,
    teacher_forcing: 100,
    own_helper: 50,
    greedy_decoding: 50,
    sampled_decoding: 50,
    beam_decoding: 50,
    lod_beam_search: 100,
    rank_tables: 200,
}.items():
    CASES[f"{loop.__name__}: forward"] = partial(looping, loop, False), size
    if loop not in (lod_beam_search, rank_tables):
        CASES[f"{loop.__name__}: training"] = partial(looping, loop, True), size


@contextlib.contextmanager
def prepared(prepare, size):
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        yield prepare(size)


def seconds(prepare, size):
    with prepared(prepare, size) as work:
        # A full collection costs as much as all that is alive, and comes when it will.
        gc.disable()
        start = time.process_time()
        try:
            work()
            return time.process_time() - start
        finally:
            gc.enable()


def peak_bytes(prepare, size):
    with prepared(prepare, size) as work:
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def measure(prepare, small, traced):
    """The larger size's seconds, and the ratios of time and of memory."""
    short, long = min(seconds(prepare, small) for _ in range(2)), seconds(prepare, small * GROWTH)
    if long > WORST_RATIO * short:
        long = min(long, seconds(prepare, small * GROWTH))
    return long, long / short, peak_bytes(prepare, traced * GROWTH) / peak_bytes(prepare, traced)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run the cases whose names hold one of these")
    parser.add_argument("--scale", type=int, default=1, help="multiply every size by this")
    arguments = parser.parse_args()
    fluid.set_num_threads(1)
    print(f"{'case':36}{'sizes':>14}{'seconds':>9}{'time':>8}{'memory':>8}")
    status = 0
    for name, (prepare, size) in CASES.items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        small = size * arguments.scale
        long, slower, larger = measure(prepare, small, max(small // 5, 2))
        line = f"{name:36}{small:7}{small * GROWTH:7}{long:9.3f}{slower:7.1f}x{larger:7.1f}x"
        if max(slower, larger) > WORST_RATIO:
            status, line = 1, line + "  not linear"
        print(line, flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
