/* A task is a kernel and its arguments. A run is an array of tasks, with their dependencies. */
#ifndef FLUIDC_TASK_H
#define FLUIDC_TASK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { FC_MOST_THREADS = 1024, FC_MOST_PARTS = 1024 };

/* As a NumPy array: `type` is its type number, and strides are in bytes. An absent tensor has no
   data and an itemsize of 0. */
typedef struct {
    char *data;
    int type, itemsize, rank;
    const intptr_t *shape, *strides;
} fc_tensor;

typedef struct fc_task fc_task;
typedef struct fc_run fc_run;

typedef struct {
    /* Divides the work, from sizes alone: the data is not there yet. Not 0 if memory ran out. */
    int (*prepare)(fc_task *);
    /* Does one part. Not 0 if it refuses the data, which stops the run. */
    int (*run)(fc_task *, ptrdiff_t part);
} fc_kernel;

struct fc_task {
    const fc_kernel *kernel;
    /* Outputs come first. */
    fc_tensor *tensors;
    const int64_t *integers;
    const double *numbers;
    ptrdiff_t tensor_count;

    /* What `prepare` decides. `threads` may exceed `parts` if a part shares out its own work. */
    ptrdiff_t parts, threads;
    double nanoseconds;
    /* Bytes for the task's own use, and for each thread that works on it. */
    ptrdiff_t workspace_size, scratch_size;
    void *job;
    size_t job_size;
    char *workspace;

    /* Tasks that start once this one is done, and followers, which may start once all its parts
       have. A follower reads this one's results as they appear. */
    const int64_t *successors, *followers;
    ptrdiff_t successor_count, follower_count, dependency_count;
    /* A task that reuses memory waits until all tasks up to its gate are done. */
    ptrdiff_t gate;
    fc_task *first_gated, *next_gated;
    /* Whether a loop waits for it, and whether it changes something that outlives the run. */
    int is_urgent, is_update;

    _Alignas(64) atomic_ptrdiff_t waiting;
    atomic_ptrdiff_t unclaimed, unfinished;
    atomic_int is_done;
    fc_task *next_small;
    int64_t began, ended;
    _Atomic uint64_t claimed[FC_MOST_PARTS / 64];
};

/* One part as it ran on one thread. It spent `shared` of its nanoseconds in `forks` calls of
   `parallel_for`, of up to `pieces` pieces, whose longest ones add up to `longest`. */
typedef struct {
    double nanoseconds, shared, longest, forks, pieces;
} fc_part_times;

struct fc_run {
    fc_task *tasks;
    ptrdiff_t count, threads;
    /* Two bitmaps of the tasks that have an unclaimed part: the urgent ones, and the others. */
    _Atomic uint64_t *ready;
    char *scratch;
    ptrdiff_t scratch_size;
    /* Returns not 0 if a signal's handler has raised an exception. */
    int (*handle_signals)(void);
    int is_timed;
    /* If it is not NULL, the run is on one thread, and fills in an entry for each part. */
    fc_part_times *part_times;

    /* The first task that refused its data, or `count`. */
    atomic_ptrdiff_t failed;
    int was_interrupted;
    int64_t next_look;
    _Atomic int64_t time_stalled;
    pthread_mutex_t lock;
    pthread_cond_t has_news;
    /* Idle threads watch this cache line. */
    _Alignas(64) atomic_int phase;
    atomic_int ready_count, sleepers;
    _Alignas(64) atomic_int available;
    /* All tasks before this one are done. */
    _Alignas(64) atomic_ptrdiff_t done;
};

#endif
