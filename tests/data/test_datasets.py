import gzip
import os
import re
import threading
import time

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.data import pipes

CLEAN = "2 5 6 2 0.5 1\n1 7 2 2 3\n3 8 9 4 2 -4 5e0\n"
EXPECTED = [([5, 6], [0.5, 1]), ([7], [2, 3]), ([8, 9, 4], [-4, 5])]


@pytest.fixture
def make(tmp_path):
    slots = [fluid.data("ids", [None, 1], "int64", lod_level=1), fluid.data("x", [None, 2])]

    def dataset_of(*contents, kind="QueueDataset", command="cat", name="part{}", batch_size=2):
        paths = [tmp_path / name.format(number) for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = fluid.DatasetFactory().create_dataset(kind)
        dataset.set_use_var(slots)
        dataset.set_filelist(paths)
        dataset.set_pipe_command(command)
        dataset.set_batch_size(batch_size)
        return dataset

    return dataset_of


def records(dataset):
    found = []
    for (feed,) in fluid.io.DataLoader.from_dataset(dataset, fluid.cpu_places(1), drop_last=False):
        ids = np.split(np.array(feed["ids"]).ravel(), feed["ids"].lod()[0][1:-1])
        found += zip([row.tolist() for row in ids], np.array(feed["x"]).tolist(), strict=True)
    return found


@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace(" ", "\t").replace("\n", " \n\n"),
        CLEAN.replace("\n", " 2 spare slot\n"),
    ],
)
def test_files_as_they_are_saved(make, monkeypatch, text, block_bytes):
    monkeypatch.setattr(pipes, "BLOCK_BYTES", block_bytes)
    assert records(make(text, "", text)) == EXPECTED * 2


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 7.0 2 1 1", "slot 'ids' takes int64 values, but has '7.0'"),
        ("1 7 2 1,5 1", "slot 'x' takes float32 values, but has '1,5'"),
        ("0 2 1 1", "slot 'ids' must start with a count of at least 1, but has '0'"),
        ("1 7", "slot 'x' must start with a count of at least 1, but has the end of the line"),
        ("1 7 2 1", "slot 'x' announces 2 values, but the line ends after 1"),
        ("1 7 3 1 1 1", "slot 'x' takes rows of 2 values, but has 3"),
        ("1 7 2 1 1 #", "after the last slot, 'x', the line goes on with '#'"),
        ("1 7 2 1 1 1 7 2 1 1", "the record has 4 slots, but those before it have 2"),
    ],
)
def test_a_bad_record_is_named(make, monkeypatch, line, message, block_bytes):
    monkeypatch.setattr(pipes, "BLOCK_BYTES", block_bytes)
    with pytest.raises(ValueError, match=re.escape(f"part1', line 5: {message}")):
        records(make(CLEAN, (CLEAN + "\n" + line).replace("\n", "\r\n")))


def test_unreadable_files(make):
    with pytest.raises(ValueError, match="part0' is UTF-16"):
        records(make(CLEAN.encode("utf-16")))
    dataset = make(CLEAN)
    dataset.set_filelist([*dataset.filelist, "absent"])
    with pytest.raises(FileNotFoundError, match="absent"):
        next(iter(fluid.io.DataLoader.from_dataset(dataset, fluid.cpu_places(1))))
    dataset.set_filelist(["hdfs:/part"])
    with pytest.raises(UnsupportedError, match="local files"):
        records(dataset)


@pytest.mark.parametrize("command", ["cat", "cat | cat"])
def test_gzip(make, command):
    packed = gzip.compress(CLEAN.encode())
    assert records(make(packed, name="{}.gz", command=command)) == EXPECTED
    with pytest.raises(ValueError, match=r"0\.gz' is not a whole gzip file"):
        records(make(packed[:-6], name="{}.gz", command=command))


def test_a_file_s_name_never_reaches_the_shell(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "-a b'\";$(touch made)`touch made`"
    assert records(make(CLEAN.replace(" ", ","), name=name, command="tr , ' '")) == EXPECTED
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("command", "ending"),
    [("cat; exit 3", "status 3"), ("false | cat", "status 1"), ("kill -9 $$", "signal 9")],
)
def test_a_failing_command_is_an_error(make, command, ending):
    with pytest.raises(RuntimeError, match=f"ended with {ending} on '.*part0'"):
        records(make(CLEAN, command=command))


def test_a_command_may_stop_reading_early(make):
    assert records(make(CLEAN * 50_000, command="cat | head -n 3")) == EXPECTED


def test_a_pass_that_is_given_up_ends_its_commands_and_threads(make):
    dataset = make(CLEAN, CLEAN, command="cat; sleep 1000")
    dataset.set_thread(2)
    for _ in fluid.io.DataLoader.from_dataset(dataset, fluid.cpu_places(1)):
        readers = [thread for thread in threading.enumerate() if thread.name == "fluidc dataset"]
        break
    for thread in readers:
        thread.join(60)
    assert len(readers) >= 2 and not any(thread.is_alive() for thread in readers)


def test_threads_keep_the_order(make):
    dataset = make(*(f"1 {n} 2 0 0\n" for n in range(9)), command="cat -")
    dataset.set_thread(4)
    assert [ids for ids, _ in records(dataset)] == [[n] for n in range(9)]


def test_shuffling_keeps_records_whole_and_follows_numpy_s_seed(make):
    lines = [f"{n % 3 + 1} {f'{n} ' * (n % 3 + 1)} 2 {n} 0\n" for n in range(1, 40)]
    dataset = make("".join(lines[:9]), "".join(lines[9:]), kind="InMemoryDataset")
    with pytest.raises(RuntimeError, match="call load_into_memory"):
        records(dataset)
    orders = []
    for _ in range(2):
        dataset.preload_into_memory(2)
        dataset.wait_preload_done()
        in_order = records(dataset)
        np.random.seed(1)
        dataset.global_shuffle()
        orders.append(records(dataset))
    assert sorted(orders[0]) == in_order != orders[0] == orders[1]
    assert dataset.get_memory_data_size() == 39
    dataset.release_memory()
    assert dataset.get_memory_data_size() == 0


def test_memory_keeps_zeros(make):
    dataset = make("4 5 0 7 0 2 0 0\n", kind="InMemoryDataset")
    dataset.load_into_memory()
    assert records(dataset) == [([5, 0, 7, 0], [0, 0])]


def test_records_of_other_files_are_not_used(make):
    dataset = make(CLEAN, "1 1 2 0 0\n", kind="InMemoryDataset")
    first, second = dataset.filelist
    dataset.set_filelist([first])
    dataset.load_into_memory()
    dataset.set_filelist([second])
    with pytest.raises(RuntimeError, match="call load_into_memory again"):
        records(dataset)
    dataset.load_into_memory()
    assert records(dataset) == [([1], [0, 0])]


def test_a_pass_over_nothing_is_an_error(make):
    for dataset in make(), make("\n"):
        with pytest.raises(ValueError, match="no records"):
            fluid.Executor().train_from_dataset(dataset=dataset)
        with pytest.raises(ValueError, match="no records"):
            records(dataset)
    with pytest.raises(ValueError, match="takes 4 records for a batch, but there are only 3"):
        list(fluid.io.DataLoader.from_dataset(make(CLEAN, batch_size=4), fluid.CPUPlace()))


def test_a_smaller_batch_is_not_spread_over_the_declared_rows(make):
    dataset = fluid.DatasetFactory().create_dataset()
    dataset.set_use_var([fluid.data("wide", [3, -1])])
    dataset.set_filelist(make("3 1 2 3\n" * 5).filelist)
    dataset.set_batch_size(3)
    with pytest.raises(ValueError, match=r"'wide' has shape .* would mix"):
        fluid.Executor().train_from_dataset(dataset=dataset)


def test_inference_changes_no_weight_and_drops_nothing_out(make):
    program, exe, seen = fluid.default_main_program(), fluid.Executor(), []
    x = layers.batch_norm(program.global_block().var("x"))
    kept = layers.dropout(x, 0.5, dropout_implementation="upscale_in_train")
    fluid.optimizer.Adam(0.1).minimize(layers.fc(kept, 1, param_attr="w").mean())
    exe.run(fluid.default_startup_program())
    tensors = fluid.global_scope().tensors
    before = {name: np.array(tensor) for name, tensor in tensors.items()}
    handler = fluid.executor.FetchHandler({"x": kept}, period_secs=0)
    handler.handler = lambda values: seen.extend(values["x"])
    exe.infer_from_dataset(program, make(CLEAN), fetch_handler=handler)
    np.testing.assert_allclose(seen, [row for _, row in EXPECTED], rtol=1e-4)
    np.testing.assert_equal({name: np.array(tensor) for name, tensor in tensors.items()}, before)

    weight = program.global_block().var("w")
    layers.assign(weight * 0.9, weight)
    with pytest.raises(ValueError, match="must not train, but assign writes the parameter 'w'"):
        exe.infer_from_dataset(program, make(CLEAN))


def test_ids_and_contents_are_skipped(make):
    text = "".join(f"1 id-7 1 text {line}\n" for line in CLEAN.splitlines())
    dataset = make(text, kind="InMemoryDataset")
    dataset.set_parse_ins_id(True)
    dataset.set_parse_content(True)
    dataset.load_into_memory()
    assert records(dataset) == EXPECTED


def test_fetches_are_printed_and_handled(make, capsys):
    dataset = make(CLEAN, batch_size=1)
    block = fluid.default_main_program().global_block()
    total, seen = layers.reduce_sum(block.var("x")), []
    handler = fluid.executor.FetchHandler({"sum": total}, period_secs=0)
    handler.handler = lambda values: seen.append(values["sum"].item())
    fluid.Executor().infer_from_dataset(
        dataset=dataset,
        fetch_list=[total, "ids"],
        fetch_info=["total", "words"],
        print_period=3,
        fetch_handler=handler,
    )
    assert seen == [1.5, 5, 1]
    assert capsys.readouterr().out == (
        f"total\t{total.name}\t\tlod: {{}}\n\tdim: 1\n\tlayout: NCHW\n\tdtype: float\n\tdata: [1]\n"
        "words\tids\t\tlod: {{0, 3}}\n\tdim: 3, 1\n\tlayout: NCHW\n\tdtype: int64_t\n"
        "\tdata: [8 9 4]\n"
    )


class Squares(fluid.io.Dataset):
    offset = 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return np.array([index]), index**2 + self.offset


def loaded(dataset, **options):
    loader = fluid.io.DataLoader(dataset, places=fluid.CPUPlace(), return_list=True, **options)
    return [np.array(squares).tolist() for ((_, squares),) in loader]


@pytest.mark.parametrize("workers", [0, 1, 4, 7])
def test_workers_keep_the_order(workers):
    batches = loaded(Squares(), batch_size=2, num_workers=workers)
    assert batches == [[0, 1], [4, 9], [16, 25], [36, 49], [64, 81], [100]]


def test_workers_are_initialised_and_their_failures_reported():
    dataset = Squares()
    options = {"batch_sampler": fluid.io.BatchSampler(indices=[0, 0, 0]), "num_workers": 2}
    marked = loaded(dataset, worker_init_fn=lambda n: setattr(dataset, "offset", n), **options)
    assert marked == [[0], [1], [0]]
    with pytest.raises(ValueError, match=r"(?s)worker 0 failed.*ZeroDivisionError"):
        loaded(dataset, collate_fn=lambda samples: 1 / 0, **options)
    with pytest.raises(ValueError, match="worker 0 failed: it gave nothing"):
        loaded(dataset, collate_fn=lambda samples: time.sleep(1000), timeout=0.1, **options)


def test_generators_write_numbers_of_any_kind_and_refuse_other_slots(capsys):
    class Given(fluid.incubate.data_generator.MultiSlotDataGenerator):
        def __init__(self, *samples):
            self.samples = samples

        def generate_sample(self, line):
            return lambda: self.samples

    Given(
        None, zip("ab", [np.array([1, 2]), [np.float32(0.5), True]], strict=True)
    ).run_from_memory()
    assert capsys.readouterr().out == "2 1 2 2 0.5 1\n"
    for sample, message in [
        ([("b", [1])], "the first had"),
        ([("a", [])], "at least one value"),
        ([("a", ["1"])], "takes numbers"),
        ([1], "must be like"),
    ]:
        with pytest.raises(ValueError, match=message):
            Given([("a", [1])], sample).run_from_memory()


def test_each_value_of_a_string_slot_is_one_word():
    record = fluid.incubate.data_generator.MultiSlotStringDataGenerator()._gen_str
    assert record([("items", ["40", "7\n"]), ("clicked", "1")]) == "2 40 7 1 1\n"
    for values, message in [("12", r"text\.split"), (["1 2"], "one word"), (["1", ""], "one word")]:
        with pytest.raises(ValueError, match=message):
            record([("items", values)])
