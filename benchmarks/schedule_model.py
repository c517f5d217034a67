"""A model of the scheduler in `_kernels/c/scheduler.h`, which plays measured tasks on any threads.

A free thread takes a part of the first ready task, urgent ones first. A part that shares out its
work takes on threads that are still free, and keeps them until it ends. Times are nanoseconds.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field

# A part that shares out work, or that another loop trails, is played in this many slices.
SLICES = 12


@dataclass(eq=False)
class Part:
    """See `fc_part_times` in `_kernels/c/task.h`."""

    nanoseconds: float
    shared: float
    longest: float
    forks: float
    pieces: float
    threads: int = 0
    slices_done: int = 0
    leader: "Part | None" = None
    held_up: list = field(default_factory=list)

    def duration(self, handover):
        if self.threads == 1:
            return self.nanoseconds
        rounds = math.ceil(self.pieces / self.threads)
        shared = min(self.longest * rounds, self.longest + self.shared / self.threads)
        meetings = self.forks * handover * math.log2(self.threads)
        return self.nanoseconds - self.shared + shared + meetings


@dataclass(eq=False)
class Task:
    name: str
    parts: list[Part]
    successors: list[int]
    # These may start once all its parts have, and trail them.
    followers: list[int]
    # It reuses memory, so it waits for all tasks up to this one.
    gate: int
    is_urgent: bool
    waiting: int = 0
    claimed: int = 0
    finished: int = 0
    began: float = 0
    ended: float = 0


class Schedule:
    """A handover among n threads costs `handover` for each doubling of n."""

    def __init__(self, tasks, threads, handover):
        self.tasks, self.free, self.handover = tasks, threads, handover
        self.now, self.done = 0.0, 0
        self.ready, self.events, self.order = [], [], itertools.count()
        self.gated = [[] for _ in tasks]
        for number, task in enumerate(tasks):
            for later in task.successors + task.followers:
                tasks[later].waiting += 1
            for later in task.followers:
                for part, leader in zip(tasks[later].parts, task.parts, strict=True):
                    part.leader = leader
            if task.gate >= 0:
                task.waiting += 1
                self.gated[task.gate].append(number)

    def length(self):
        for number, task in enumerate(self.tasks):
            if not task.waiting:
                heapq.heappush(self.ready, (not task.is_urgent, number))
        self.claim_parts()
        while self.events:
            self.now, _, action, task, part = heapq.heappop(self.events)
            action(task, part)
            self.claim_parts()
        assert self.done == len(self.tasks)
        return self.now

    def after(self, nanoseconds, action, task, part):
        heapq.heappush(self.events, (self.now + nanoseconds, next(self.order), action, task, part))

    def release(self, numbers):
        for number in numbers:
            self.tasks[number].waiting -= 1
            if not self.tasks[number].waiting:
                heapq.heappush(self.ready, (not self.tasks[number].is_urgent, number))

    def claim_parts(self):
        while self.free and self.ready:
            task = self.tasks[self.ready[0][1]]
            part = task.parts[task.claimed]
            if not task.claimed:
                task.began = self.now
            task.claimed += 1
            self.free, part.threads = self.free - 1, 1
            delay = self.handover * max(math.log2(len(task.parts)), 1)
            self.after(delay, self.begin_slice, task, part)
            if task.claimed == len(task.parts):
                heapq.heappop(self.ready)
                self.release(task.followers)

    def slices_of(self, task, part):
        return SLICES if part.forks > 1 or part.leader or task.followers else 1

    def begin_slice(self, task, part):
        if part.leader and part.leader.slices_done <= part.slices_done:
            part.leader.held_up.append((task, part))
            return
        helpers = int(min(self.free, max(part.pieces - part.threads, 0)))
        self.free, part.threads = self.free - helpers, part.threads + helpers
        nanoseconds = part.duration(self.handover) / self.slices_of(task, part)
        self.after(nanoseconds, self.end_slice, task, part)

    def end_slice(self, task, part):
        part.slices_done += 1
        while part.held_up:
            self.after(self.handover, self.begin_slice, *part.held_up.pop())
        if part.slices_done < self.slices_of(task, part):
            self.begin_slice(task, part)
            return
        self.free += part.threads
        task.finished += 1
        if task.finished == len(task.parts):
            self.complete(task)

    def complete(self, task):
        task.ended = self.now
        self.release(task.successors)
        while self.done < len(self.tasks):
            first = self.tasks[self.done]
            if first.finished < len(first.parts):
                break
            self.release(self.gated[self.done])
            self.done += 1
