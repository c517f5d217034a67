"""Datasets of slot files, and loaders of datasets."""

import numpy as np
from harness import case, parameters, start, under_alias

FILES = {
    "first": "2 1 18446744073709551615 4 1 2 3 4.5 1 0\n3 0 2 0 4 0 0 1e-1 -2 1 1\n1 0 4 1 1 1 1 1 1\n",
    "second": "1 3 4 0.25 0 3 4 1 0\n2 -3 4 4 7 8 9 1 1 1\n",
}


def dataset_of(fluid, kind, variables, files):
    for name, text in files.items():
        with open(name, "w") as file:
            file.write(text)
    dataset = fluid.DatasetFactory().create_dataset(kind)
    dataset.set_use_var(variables)
    dataset.set_batch_size(2)
    dataset.set_filelist(sorted(files))
    if kind == "InMemoryDataset":
        dataset.load_into_memory()
    return dataset


def batches(fluid, kind, drop_last):
    variables = [
        fluid.data("ids", [None, 1], "int64", lod_level=1),
        fluid.data("x", [None, 2, 2]),
        fluid.layers.data("y", [1], dtype="int64"),
    ]
    dataset = dataset_of(fluid, kind, variables, FILES)
    loader, results = fluid.io.DataLoader.from_dataset(dataset, fluid.cpu_places(1), drop_last), {}
    for step, (feed,) in enumerate(loader):
        results.update({f"{step}:{name}": np.array(tensor) for name, tensor in feed.items()})
        results[f"{step}:lod"] = feed["ids"].lod()
    return results


@case
def queue(fluid):
    return batches(fluid, "QueueDataset", False)


@case
def queue_drops_a_small_batch(fluid):
    return batches(fluid, "QueueDataset", True)


@case
def memory_drops_zeros_from_sequences(fluid):
    under_alias(fluid)
    return batches(fluid, "InMemoryDataset", False)


def trained(fluid, shape):
    layers = fluid.layers
    ids, target = fluid.data("ids", shape, "int64", lod_level=1), fluid.data("target", [None, 1])
    vectors = fluid.embedding(ids, [5, 3])
    pooled = layers.sequence_pool(vectors, "sum")
    guess = layers.fc(layers.reshape(pooled, [-1, 3]), 1)
    fluid.optimizer.SGD(0.1).minimize(layers.reduce_mean(layers.square(guess - target)))
    files = {"part": "2 1 2 1 4.0\n1 3 1 1.0\n3 0 4 4 1 -1\n" * 3}
    dataset = dataset_of(fluid, "QueueDataset", [ids, target], files)
    start(fluid).train_from_dataset(fluid.default_main_program(), dataset)
    return parameters(fluid)


@case
def training(fluid):
    return trained(fluid, [None, 1])


@case
def training_with_a_slot_declared_as_one_value(fluid):
    return trained(fluid, [1])


@case
def map_style(fluid):
    class Pairs(fluid.io.Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return np.full([2], index, "float32"), np.array([index], "int64")

    variables = [fluid.data("x", [None, 2]), fluid.data("y", [None, 1], "int64")]
    results = {}
    for places in 1, 3:
        np.random.seed(3)
        loader = fluid.io.DataLoader(
            Pairs(), variables, fluid.cpu_places(places), batch_size=2, shuffle=True
        )
        steps = [[np.array(feed["y"]).tolist() for feed in feeds] for feeds in loader]
        results[str(places)] = [len(loader), steps]
    return results
