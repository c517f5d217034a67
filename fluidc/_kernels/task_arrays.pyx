"""An array of tasks: giving it the sizes of a run, pointing it at the run's arrays, and running it."""

from libc.stdint cimport intptr_t, uintptr_t
from libc.stdlib cimport free

from fluidc._kernels.arenas cimport place_blocks
from fluidc._kernels.launch cimport kernel_named, prepare_task, run_tasks
from fluidc._kernels.runtime cimport new_arena
from fluidc._kernels.tasks cimport PartTimes, Run
from fluidc._kernels.threads cimport configured_count, parts_for

import numpy as np

cnp.import_array()

cdef enum:
    SMALL_ARENA = 256 << 10

# A run of more nanoseconds keeps its updates for the end, so that Ctrl-C can stop it until then.
cdef double LONG_RUN = 0.2e9
# A task of fewer gains nothing from running beside others.
cdef double SMALL_TASK = 3000
# On several threads, even small tasks move cache lines. This many cost as much as waking the threads.
cdef double TASKS_A_WAKING = 40

# Small runs take turns with one arena, which stays in the cache. The GIL guards it.
cdef cnp.ndarray small_arena = np.empty(SMALL_ARENA + 64, np.uint8)
cdef bint is_small_arena_taken = False


cdef inline char *aligned_data(cnp.ndarray array) noexcept:
    return <char *>((<uintptr_t>cnp.PyArray_DATA(array) + 63) // 64 * 64)


cdef class TaskArray:
    """One thread at a time may use it. See `runtime/linking.py` for what it is made from."""

    def __init__(self, list tasks not None, list blocks not None):
        cdef Task *task
        cdef Tensor *tensor
        cdef Py_ssize_t i, k
        cdef list integers = [], numbers = [], sized_numbers = [], edges = [], pointers = []
        cdef list starts = []
        self.storage = []
        self.tasks = <Task *>self.allocate(len(tasks), sizeof(Task))
        self.count = len(tasks)
        for i, listed in enumerate(tasks):
            task = self.tasks + i
            task.kernel, task.tensor_count = kernel_named(listed.kernel), len(listed.tensors)
            task.is_urgent, task.is_update = listed.is_urgent, listed.is_update
            task.successor_count, task.follower_count = len(listed.successors), len(listed.followers)
            for k in listed.successors + listed.followers:
                self.tasks[k].dependency_count += 1
            task.tensors = <Tensor *>self.allocate(task.tensor_count, sizeof(Tensor))
            starts.append((len(integers), len(numbers), len(edges)))
            edges += listed.successors + listed.followers
            integers += listed.integers
            sized_numbers += [(len(numbers) + k, position) for k, position in listed.sized_numbers]
            numbers += listed.numbers
            for k, view in enumerate(listed.tensors):
                if view is not None:
                    pointers.append((view.source < 0, i, k, len(integers), view))
                    integers += view.shape + view.strides

        self.integer_positions = np.array(integers, np.intp)
        self.number_positions = np.array(sized_numbers, np.intp).reshape(-1, 2)
        self.integers = <int64_t *>self.allocate(len(integers), 8)
        self.numbers = <double *>self.allocate(len(numbers), 8)
        cdef int64_t *all_edges = <int64_t *>self.allocate(len(edges), 8)
        for i, number in enumerate(numbers):
            self.numbers[i] = number
        for i, edge in enumerate(edges):
            all_edges[i] = edge
        for i, (first_integer, first_number, first_edge) in enumerate(starts):
            task = self.tasks + i
            task.integers = self.integers + <Py_ssize_t>first_integer
            task.numbers = self.numbers + <Py_ssize_t>first_number
            task.successors = all_edges + <Py_ssize_t>first_edge
            task.followers = task.successors + task.successor_count

        self.pointers = <Pointer *>self.allocate(len(pointers), sizeof(Pointer))
        for is_in_arena, i, k, first_integer, view in sorted(pointers):
            tensor = self.tasks[i].tensors + k
            tensor.type, tensor.itemsize, tensor.rank = view.dtype.num, view.dtype.itemsize, len(view.shape)
            tensor.shape = <intptr_t *>self.integers + <Py_ssize_t>first_integer
            tensor.strides = tensor.shape + tensor.rank
            self.pointers[self.pointer_count] = Pointer(tensor, view.source, view.offset)
            self.pointer_count += 1
            self.array_pointer_count += not is_in_arena

        self.blocks = <Block *>self.allocate(len(blocks), sizeof(Block))
        self.gaps = <Gap *>self.allocate(len(blocks), sizeof(Gap))
        for i, block in enumerate(blocks):
            self.blocks[i] = Block(block.first, block.last_opener, block.last, 0, 0)
        self.block_size_positions = np.array([block.size for block in blocks], np.intp)
        self.blocks_by_end = np.argsort([block.last for block in blocks], kind="stable")
        self.earliest_starts = <double *>self.allocate(self.count, 8)
        self.ready = self.allocate((self.count + 63) // 64, 16)

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            free(self.tasks[i].job)

    cdef void *allocate(self, Py_ssize_t count, Py_ssize_t itemsize) except NULL:
        cdef cnp.ndarray memory = np.zeros(count * itemsize + 64, np.uint8)
        self.storage.append(memory)
        return aligned_data(memory)

    cdef int prepare(self, const int64_t *sizes, bint in_order) except -1:
        """`sizes` must stay as they are while it is run. `in_order` lets no two tasks overlap."""
        cdef Py_ssize_t i, position, first_update = -1, block_count = self.blocks_by_end.shape[0]
        cdef Task *task
        self.sizes, self.latest_arena = sizes, NULL
        for i in range(self.integer_positions.shape[0]):
            self.integers[i] = sizes[self.integer_positions[i]]
        for i in range(self.number_positions.shape[0]):
            self.numbers[self.number_positions[i, 0]] = sizes[self.number_positions[i, 1]]
        self.nanoseconds, self.scratch_size = 0, 0
        for i in range(self.count):
            task = self.tasks + i
            if prepare_task(task):
                raise OverflowError("the input is too large for the memory that a kernel works in")
            task.gate, task.first_gated = i - 1 if in_order else -1, NULL
            self.nanoseconds += task.nanoseconds
            self.scratch_size = max(self.scratch_size, task.scratch_size)
        self.threads = self.useful_threads()

        for i in range(block_count):
            position = self.block_size_positions[i]
            self.blocks[i].size = sizes[position] if position >= 0 else self.tasks[~position].workspace_size
        self.arena_size = 0
        if block_count:
            self.arena_size = place_blocks(
                self.blocks, &self.blocks_by_end[0], block_count, self.tasks, self.gaps,
                min((self.threads - 1) * self.threads, 256) << 19,
            )
        if self.arena_size < 0:
            raise OverflowError("the input is too large: no machine has the memory for its values")
        for i in range(self.count):
            task = self.tasks + i
            if task.is_update and self.nanoseconds > LONG_RUN * self.threads:
                first_update = i if first_update < 0 else first_update
                task.gate = max(task.gate, first_update - 1)
            if task.gate >= 0:
                task.next_gated = self.tasks[task.gate].first_gated
                self.tasks[task.gate].first_gated = task
        return 0

    cdef Py_ssize_t useful_threads(self) noexcept:
        """All of them, or 1 if the longest chain of tasks leaves too little to gain."""
        cdef Py_ssize_t i, k
        cdef double work = 0, longest = 0, end
        cdef double *starts = self.earliest_starts
        cdef Task *task
        if configured_count() == 1:
            return 1
        for i in range(self.count):
            starts[i] = 0
        for i in range(self.count):
            task, end = self.tasks + i, starts[i]
            if task.threads > 1 or task.nanoseconds >= SMALL_TASK:
                work += task.nanoseconds
                end += task.nanoseconds / task.threads
            longest = max(longest, end)
            for k in range(task.successor_count):
                starts[task.successors[k]] = max(starts[task.successors[k]], end)
            for k in range(task.follower_count):
                starts[task.followers[k]] = max(starts[task.followers[k]], starts[i])
        return configured_count() if parts_for((work - longest) / (1 + self.count / TASKS_A_WAKING), 2) > 1 else 1

    cdef Py_ssize_t run(self, list arrays, observer) except -1:
        """Returns the first task that refused its data, or else the number of tasks."""
        global is_small_arena_taken
        cdef Run run
        cdef Py_ssize_t i, size = self.arena_size + self.threads * self.scratch_size
        cdef Pointer *pointer
        cdef bint is_small = size <= SMALL_ARENA and not is_small_arena_taken
        memory = small_arena if is_small else new_arena(size + 63)
        cdef char *arena = aligned_data(memory)
        is_small_arena_taken |= is_small
        try:
            for i in range(self.array_pointer_count):
                pointer = self.pointers + i
                pointer.tensor.data = <char *>cnp.PyArray_DATA(<cnp.ndarray>arrays[pointer.source])
                pointer.tensor.data += self.sizes[pointer.offset_position]
            if arena != self.latest_arena:
                point_into_arena(self, arena)
            run.tasks, run.count, run.threads, run.ready = self.tasks, self.count, self.threads, self.ready
            run.scratch, run.scratch_size = arena + self.arena_size, self.scratch_size
            run.is_timed, run.part_times = False, NULL
            if observer is None:
                run_tasks(&run, self.nanoseconds)
            else:
                run_observed(self, &run, observer)
        finally:
            if is_small:
                is_small_arena_taken = False
        return run.failed


cdef void point_into_arena(TaskArray array, char *arena) noexcept:
    cdef Py_ssize_t i
    cdef Pointer *pointer
    for i in range(array.array_pointer_count, array.pointer_count):
        pointer = array.pointers + i
        pointer.tensor.data = arena + array.blocks[~pointer.source].offset
        pointer.tensor.data += array.sizes[pointer.offset_position]
    for i in range(array.block_size_positions.shape[0]):
        if array.block_size_positions[i] < 0:
            array.tasks[~array.block_size_positions[i]].workspace = arena + array.blocks[i].offset
    array.latest_arena = arena


cdef run_observed(TaskArray array, Run *run, observer):
    """Tell `observer` of each task's (start, end, gate, threads, the times of its parts or None)."""
    cdef Py_ssize_t i, first = 0
    cdef Task *task
    cdef cnp.ndarray times = None
    run.is_timed = True
    if observer.times_each_part:
        for i in range(array.count):
            first += array.tasks[i].parts
        times = np.zeros((first, sizeof(PartTimes) // 8))
        run.part_times = <PartTimes *>cnp.PyArray_DATA(times)
    run_tasks(run, array.nanoseconds)
    cdef list found = []
    first = 0
    for i in range(array.count):
        task = array.tasks + i
        parts = None if times is None else times[first:first + task.parts]
        found.append((task.began, task.ended, task.gate, task.threads, parts))
        first += task.parts
    if run.failed == array.count:
        observer.record(found)
