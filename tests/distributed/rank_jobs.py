"""What the ranks run: `python rank_jobs.py JOB FOLDER`. Each pickles its result into FOLDER."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import fluidc as fluid
from fluidc import distributed, layers
from fluidc.graph_compiler.ops.optim import collectives
from fluidc.runtime.mpi import ranks

VOCABULARY = 12


def batches():
    """Sentences of unequal lengths. With three ranks, the last two batches leave shards empty."""
    rng = np.random.default_rng(0)
    for size in (7, 5, 2, 1):
        lengths = rng.integers(1, 9, size)
        yield [(rng.integers(0, VOCABULARY, n), rng.integers(0, 3, n), [n]) for n in lengths]


def count_of(x):
    return layers.reduce_sum(x).astype("float64")


LOSSES = {
    "mean": lambda costs, lengths: layers.mean(costs),
    "sum": lambda costs, lengths: layers.reduce_sum(costs) * 0.1,
    "sum over count": lambda costs, lengths: layers.reduce_sum(costs) / count_of(lengths),
    "sum over shape": lambda costs, lengths: (
        layers.reduce_sum(costs) / layers.shape(lengths)[0].astype("float64")
    ),
    "sum of column means": lambda costs, lengths: layers.reduce_sum(
        layers.reduce_mean(layers.concat([costs, costs * costs], 1), dim=0)
    ),
    "mean of row sums": lambda costs, lengths: layers.mean(
        layers.reduce_sum(layers.concat([costs, costs * costs], 1), dim=1)
    ),
    "two counts and a penalty": lambda costs, lengths: (
        layers.sqrt(layers.reduce_mean(costs))
        + layers.mean(layers.sequence_pool(costs, "sum"))
        + layers.reduce_sum(layers.square(fluid.default_main_program().all_parameters()[1]))
    ),
}
OPTIMIZERS = {
    "sgd": lambda: fluid.optimizer.SGD(0.1),
    "adam": lambda: fluid.optimizer.Adam(
        layers.exponential_decay(0.05, 1, 0.8),
        regularization=fluid.regularizer.L2Decay(0.1),
        grad_clip=fluid.clip.GradientClipByGlobalNorm(0.2),
    ),
    "lazy adam": lambda: fluid.optimizer.Adam(0.05, lazy_mode=True),
}


class Tagger:
    """Each rank starts from parameters of its own, which the first step must replace."""

    def __init__(self, loss="mean", optimizer="sgd", sparse=True, weighted=False):
        self.main, startup, self.scope = fluid.Program(), fluid.Program(), fluid.Scope()
        startup.random_seed = 1 + distributed.rank()
        with fluid.program_guard(self.main, startup), fluid.unique_name.guard():
            words, tags = (fluid.data(name, [-1, 1], "int64", 1) for name in ("words", "tags"))
            lengths = fluid.data("lengths", [-1, 1], "int64")
            vectors = layers.embedding(words, [VOCABULARY, 4], sparse, dtype="float64")
            costs = layers.softmax_with_cross_entropy(layers.fc(vectors, 3), tags)
            self.loss = LOSSES[loss](costs, lengths)
            self.optimizer = distributed.DistributedOptimizer(OPTIMIZERS[optimizer]())
            self.optimizer.minimize(self.loss, weight=count_of(lengths) if weighted else None)
        self.feeder = fluid.DataFeeder([words, tags, lengths], fluid.CPUPlace())
        self.run(startup)

    def run(self, program, batch=None, fetches=()):
        feed = None if batch is None else self.feeder.feed(batch)
        return fluid.Executor().run(program, feed, list(fetches), scope=self.scope)

    def train(self, reader=batches):
        fetches = [self.optimizer.joined_loss]
        losses = [self.run(self.main, batch, fetches)[0] for batch in distributed.shard(reader)()]
        names = [variable.name for variable in self.main.list_vars() if variable.persistable]
        state = {name: np.array(self.scope.find_var(name).get_tensor()) for name in names}
        return {"losses": np.concatenate(losses), **state}


def training(folder):
    results = {loss: Tagger(loss).train() for loss in LOSSES}
    results["weighted"] = Tagger("sum over count", weighted=True).train()
    results["lazy adam"] = Tagger(optimizer="lazy adam").train()
    collectives.BUCKET_BYTES = 400
    results["adam"] = Tagger(optimizer="adam", sparse=False).train()
    return results


def services(folder):
    rank = distributed.rank()
    tagger = Tagger()
    tagger.train()
    with fluid.scope_guard(tagger.scope):
        fluid.io.save_params(None, folder / f"saved by {rank}", tagger.main)
    if distributed.is_primary():
        tagger.run(tagger.main.clone(for_test=True), next(batches()), [tagger.loss])

    fluid.default_main_program().random_seed = 5
    kept = layers.dropout(layers.fc(fluid.data("x", [-1, 1]), 64, bias_attr=False), 0.5)
    distributed.DistributedOptimizer(fluid.optimizer.SGD(0.1)).minimize(layers.mean(kept))
    fluid.Executor().run(fluid.default_startup_program())
    (dropped,) = fluid.Executor().run(feed={"x": np.ones((1, 1), "float32")}, fetch_list=[kept])
    distributed.barrier()
    return {
        "identity": (rank, distributed.world_size()),
        "sums": (distributed.all_sum(2**60 + rank), distributed.all_sum(np.full(2, rank)).tolist()),
        "flags": (distributed.any_rank(rank == 1), distributed.any_rank(False)),
        "broadcast": distributed.broadcast({"from": rank}),
        "lockstep": list(distributed.lockstep(lambda: [[rank]] * (1 + 2 * rank))()),
        "threads": fluid.get_num_threads(),
        "mask": (dropped == 0).tolist(),
    }


class Measured:
    """A communicator that notes the largest buffer that it is given, in bytes."""

    def __init__(self, communicator):
        self.communicator, self.largest = communicator, 0

    def __getattr__(self, name):
        assert name[0].isupper(), f"{name} pickles a message of any size"

        def call(*arguments, **options):
            for argument in arguments:
                buffer = argument[0] if isinstance(argument, tuple) else argument
                self.largest = max(self.largest, getattr(buffer, "nbytes", 0))
            return getattr(self.communicator, name)(*arguments, **options)

        return call


def in_pieces(folder):
    ranks.PIECE_BYTES = 68  # not a whole number of elements
    world, rank = ranks.world(), distributed.rank()
    world._ranks = Measured(world._ranks)
    return {
        "sparse": Tagger().train(),
        "dense": Tagger(optimizer="adam", sparse=False).train(),
        "sum": distributed.all_sum(np.arange(100) * rank),
        "broadcast": distributed.broadcast([rank, *range(100)]),
        "numbers": world.add_numbers("many", range(20)),
        "rows": world.join_rows("rows", [np.full((7 * rank, 3), rank), np.ones((0, 2))]),
        "largest": world._ranks.largest,
    }


def with_failing_helpers(folder):
    """The exit statuses of helpers that raise, before and after MPI has started."""

    def forked(action):
        if (child := os.fork()) == 0:
            action()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    statuses = [subprocess.run([sys.executable, "-c", "import fluidc; 1 / 0"]).returncode]
    statuses.append(forked(lambda: 1 / 0))
    distributed.barrier()
    if distributed.rank() == 1:
        statuses += [forked(lambda: 1 / 0), forked(distributed.barrier), forked(sys.exit)]
    return statuses, distributed.all_sum(1)


def interrupted(folder):
    """Saves after two steps, and then loses rank 1."""
    tagger = Tagger(optimizer="adam")
    tagger.train(fluid.io.firstn(batches, 2))
    with fluid.scope_guard(tagger.scope):
        fluid.io.save_persistables(None, folder / "checkpoint", tagger.main)
    distributed.barrier()
    if distributed.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    tagger.train()


def resumed(folder):
    """Only rank 0 loads, and only after a step that the checkpoint must undo everywhere."""
    tagger = Tagger(optimizer="adam")
    tagger.train(fluid.io.firstn(batches, 1))
    if distributed.is_primary():
        with fluid.scope_guard(tagger.scope):
            fluid.io.load_persistables(None, folder / "checkpoint", tagger.main)
    return tagger.train(lambda: list(batches())[2:])


def resumed_with_dropout(folder):
    """The masks that follow a checkpoint, and those that follow rank 0's loading of it."""
    program, exe = fluid.default_main_program(), fluid.Executor()
    program.random_seed = 5
    kept = layers.dropout(layers.fc(fluid.data("x", [-1, 1]), 64), 0.5)
    distributed.DistributedOptimizer(fluid.optimizer.SGD(0.1)).minimize(layers.mean(kept))

    def masks(steps):
        feed = {"x": np.ones((1, 1), "float32")}
        return [(exe.run(program, feed, [kept])[0] == 0).tolist() for _ in range(steps)]

    exe.run(fluid.default_startup_program())
    masks(3)
    fluid.save(program, str(folder / "checkpoint"))
    uninterrupted = masks(2)
    exe.run(fluid.default_startup_program())
    if distributed.is_primary():
        fluid.load(program, str(folder / "checkpoint"))
    return uninterrupted, masks(2)


def training_while_rank_one(act):
    def job(folder):
        tagger = Tagger()
        if distributed.rank() == 1:
            act(tagger)
        tagger.train()

    return job


def step_on_an_unknown_word(tagger):
    next(distributed.shard(batches)())
    tagger.run(tagger.main, [([VOCABULARY], [0], [1])])


def fails_before_mpi_starts(folder, others=distributed.barrier):
    if "1" in map(os.environ.get, ("PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK")):
        (folder / "absent.txt").read_text()
    others()


JOBS = {
    "fails early": fails_before_mpi_starts,
    "fails alone": lambda folder: fails_before_mpi_starts(folder, others=signal.pause),
    "training": training,
    "services": services,
    "in pieces": in_pieces,
    "helpers": with_failing_helpers,
    "interrupted": interrupted,
    "resumed": resumed,
    "resumed with dropout": resumed_with_dropout,
    "raises": training_while_rank_one(step_on_an_unknown_word),
    "exits": training_while_rank_one(lambda t: sys.exit(0)),
    "strays": training_while_rank_one(lambda t: distributed.barrier()),
}

if __name__ == "__main__":
    result = JOBS[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], f"{distributed.rank()}.pickle").write_bytes(pickle.dumps(result))
