/* Runs an array of tasks by their dependencies, on the threads of one parallel region.

   A thread claims parts of the first task that is ready. With none, it is available: a part that
   calls `parallel_for` may then take it on as a helper, until that part ends. So a helper gets the
   same piece in each step of a loop, and its columns of the weights stay in its cache.

       thread 0  loop, part 0: columns 0-63 ---- gates -- done; weight gradient ---------- ...
       thread 2  helps 0:      columns 64-127 ------------ helps 1 ----------------------- ...
       thread 1  loop, part 1: all columns ----- gates --- columns 0-63 ------------------ ...

   Parts and pieces are fixed in advance, so no result depends on which thread takes one. */
#include <sched.h>
#include <string.h>

#include "task.h"
#include "team.h"

/* Spins before a waiting thread offers its core to others, and before an idle one sleeps. */
enum { FC_SPINS_BEFORE_YIELDING = 1024, FC_SPINS_BEFORE_SLEEPING = 2048 };
/* A task of fewer nanoseconds is not worth moving to another core. */
static const double FC_SMALL_TASK = 1500;

/* A run may stop until its first update begins. From there on, it must finish. */
enum { FC_OPEN, FC_COMMITTED, FC_STOPPED, FC_FINISHED };
enum { FC_BUSY, FC_AVAILABLE, FC_HELPING, FC_OFFERED_PIECE, FC_RUNNING_PIECE };

typedef void (*fc_piece_function)(void *job, ptrdiff_t piece, ptrdiff_t pieces);

typedef struct {
    fc_piece_function function;
    void *job;
    ptrdiff_t piece, pieces;
    /* The next piece that nobody has; NULL if each has a thread. */
    atomic_ptrdiff_t *untaken;
} fc_piece;

typedef struct fc_thread {
    /* The cache line that goes back and forth between a helper and the thread that it helps. */
    _Alignas(128) atomic_int state;
    fc_piece offered;
    /* The next helper of the same part. Only that part's thread touches it. */
    _Alignas(128) struct fc_thread *next_helper;
    _Alignas(128) fc_run *run;
    ptrdiff_t index, helper_count;
    struct fc_thread *helpers;
    int is_in_piece;
} fc_thread;

/* These belong to the caller that holds the team. */
static fc_thread fc_threads[FC_MOST_THREADS];
static _Thread_local fc_thread *fc_self;

static inline void fc_spin(int64_t spins) {
    if (spins > FC_SPINS_BEFORE_YIELDING || fc_oversubscribes) sched_yield();
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

static inline int fc_swap_state(atomic_int *state, int from, int to) {
    return *state == from && atomic_compare_exchange_strong(state, &from, to);
}

static inline void fc_wake_sleepers(fc_run *run) {
    if (!run->sleepers) return;
    pthread_mutex_lock(&run->lock);
    pthread_cond_broadcast(&run->has_news);
    pthread_mutex_unlock(&run->lock);
}

static inline int fc_is_over(fc_run *run) { return run->phase >= FC_STOPPED; }

static void fc_stop(fc_run *run) {
    if (fc_swap_state(&run->phase, FC_OPEN, FC_STOPPED)) fc_wake_sleepers(run);
}

/* Whether the run has stopped. The calling thread also handles signals here, five times a second. */
static int fc_must_stop(void) {
    fc_thread *self = fc_self;
    if (!self) return 0;
    fc_run *run = self->run;
    if (self->index == 0 && run->handle_signals && run->phase == FC_OPEN && !run->was_interrupted) {
        const int64_t now = fc_now();
        if (run->next_look && now >= run->next_look) {
            /* A handler may start a run of its own. */
            fc_self = NULL;
            run->was_interrupted = run->handle_signals() != 0;
            fc_self = self;
            if (run->was_interrupted) fc_stop(run);
        }
        if (now >= run->next_look) run->next_look = now + 200 * FC_MS;
    }
    return run->phase == FC_STOPPED;
}

/* Waits until another part has counted up to `target`. Returns 0 if the run stops first. */
static int fc_wait_for(const int64_t *counter, int64_t target) {
    for (int64_t spins = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < target; fc_spin(++spins))
        if (spins % FC_SPINS_BEFORE_YIELDING == FC_SPINS_BEFORE_YIELDING - 1 && fc_must_stop())
            return 0;
    return 1;
}

static inline void fc_count_to(int64_t *counter, int64_t value) {
    __atomic_store_n(counter, value, __ATOMIC_RELEASE);
}

static inline char *fc_scratch(void) {
    return fc_self->run->scratch + fc_self->index * fc_self->run->scratch_size;
}

/* ---- Sharing out the work of one part ---- */

static inline ptrdiff_t fc_helpers_at_hand(void) {
    fc_thread *self = fc_self;
    return self->is_in_piece ? 0 : self->helper_count + self->run->available;
}

static void fc_take_on_helpers(fc_thread *self, ptrdiff_t wanted) {
    fc_run *run = self->run;
    fc_thread **end = &self->helpers;
    while (*end) end = &(*end)->next_helper;
    for (ptrdiff_t i = 1; i < run->threads && self->helper_count < wanted; i++) {
        fc_thread *other = &fc_threads[(self->index + i) % run->threads];
        if (!fc_swap_state(&other->state, FC_AVAILABLE, FC_HELPING)) continue;
        run->available--;
        self->helper_count++;
        other->next_helper = NULL;
        *end = other;
        end = &other->next_helper;
    }
    fc_wake_sleepers(run);
}

static inline void fc_let_helpers_go(fc_thread *self) {
    while (self->helpers) {
        fc_thread *helper = self->helpers;
        self->helpers = helper->next_helper;
        self->run->available++;
        helper->state = FC_AVAILABLE;
    }
    self->helper_count = 0;
}

static inline void fc_run_pieces(fc_thread *self, const fc_piece *first) {
    const int was_in_piece = self->is_in_piece;
    self->is_in_piece = 1;
    for (ptrdiff_t piece = first->piece; piece < first->pieces;) {
        first->function(first->job, piece, first->pieces);
        piece = first->untaken ? (*first->untaken)++ : first->pieces;
    }
    self->is_in_piece = was_in_piece;
}

static void fc_time_pieces(fc_piece_function function, void *job, ptrdiff_t pieces) {
    fc_part_times *times = fc_self->run->part_times;
    double longest = 0;
    for (ptrdiff_t piece = 0; piece < pieces; piece++) {
        const int64_t start = fc_now();
        fc_run_pieces(fc_self, &(fc_piece){function, job, piece, pieces, NULL});
        const double elapsed = fc_now() - start;
        times->shared += elapsed;
        if (elapsed > longest) longest = elapsed;
    }
    times->longest += longest;
    times->forks++;
    if (pieces > times->pieces) times->pieces = pieces;
}

/* A piece that its helper has not begun is taken back, so nobody waits for an absent thread. */
static void fc_share_out(fc_piece_function function, void *job, ptrdiff_t pieces) {
    fc_thread *self = fc_self;
    if (self->run->part_times && !self->is_in_piece) return fc_time_pieces(function, job, pieces);
    if (!self->is_in_piece && self->helper_count < pieces - 1 && self->run->available)
        fc_take_on_helpers(self, pieces - 1);
    fc_thread *first = self->is_in_piece ? NULL : self->helpers, *stop = first;
    ptrdiff_t given = 1;
    for (; stop && given < pieces; stop = stop->next_helper) given++;
    atomic_ptrdiff_t untaken = given;
    const fc_piece own = {function, job, 0, pieces, given < pieces ? &untaken : NULL};
    ptrdiff_t piece = 1;
    for (fc_thread *helper = first; helper != stop; helper = helper->next_helper) {
        helper->offered = own;
        helper->offered.piece = piece++;
        atomic_store_explicit(&helper->state, FC_OFFERED_PIECE, memory_order_release);
    }
    /* Helpers without a core of their own would otherwise never begin. */
    if (fc_oversubscribes && first != stop) sched_yield();
    fc_run_pieces(self, &own);
    for (fc_thread *helper = first; helper != stop; helper = helper->next_helper) {
        if (fc_swap_state(&helper->state, FC_OFFERED_PIECE, FC_HELPING))
            fc_run_pieces(self, &helper->offered);
        int64_t spins = 0, since = 0;
        while (helper->state != FC_HELPING) {
            if (++spins == 4 * FC_SPINS_BEFORE_YIELDING) since = fc_now();
            fc_spin(spins);
        }
        if (since) self->run->time_stalled += fc_now() - since;
    }
}

/* ---- Tasks ---- */

static inline _Atomic uint64_t *fc_ready_word(fc_run *run, fc_task *task) {
    const ptrdiff_t words = (run->count + 63) / 64;
    return run->ready + (task->is_urgent ? 0 : words) + (task - run->tasks) / 64;
}

static inline uint64_t fc_ready_bit(fc_run *run, fc_task *task) {
    return (uint64_t)1 << (task - run->tasks) % 64;
}

static void fc_publish(fc_run *run, fc_task *task) {
    *fc_ready_word(run, task) |= fc_ready_bit(run, task);
    run->ready_count++;
    fc_wake_sleepers(run);
}

/* One of its dependencies is met. If it is then ready and small, it joins this thread's list. */
static inline void fc_release(fc_run *run, fc_task *task, fc_task **small) {
    if (--task->waiting) return;
    if (task->parts > 1 || task->nanoseconds >= FC_SMALL_TASK) return fc_publish(run, task);
    task->next_small = *small;
    *small = task;
}

static inline void fc_release_followers(fc_run *run, fc_task *task, fc_task **small) {
    for (ptrdiff_t i = 0; i < task->follower_count; i++)
        fc_release(run, run->tasks + task->followers[i], small);
}

static void fc_complete(fc_run *run, fc_task *task, fc_task **small) {
    if (run->is_timed) task->ended = fc_now();
    for (ptrdiff_t i = task->successor_count - 1; i >= 0; i--)
        fc_release(run, run->tasks + task->successors[i], small);
    task->is_done = 1;
    ptrdiff_t first = run->done;
    while (first < run->count && run->tasks[first].is_done) {
        if (!atomic_compare_exchange_strong(&run->done, &first, first + 1)) continue;
        for (fc_task *gated = run->tasks[first].first_gated; gated; gated = gated->next_gated)
            fc_release(run, gated, small);
        if (++first == run->count) {
            run->phase = FC_FINISHED;
            fc_wake_sleepers(run);
        }
    }
}

/* Returns 0 if the run has stopped. */
static inline int fc_run_part(fc_thread *self, fc_task *task, ptrdiff_t part) {
    fc_run *run = self->run;
    if (task->is_update) fc_swap_state(&run->phase, FC_OPEN, FC_COMMITTED);
    if (task->nanoseconds > 1e5 ? fc_must_stop() : run->phase == FC_STOPPED) return 0;
    const int has_failed = task->kernel->run(task, part);
    fc_let_helpers_go(self);
    if (has_failed) {
        const ptrdiff_t index = task - run->tasks;
        ptrdiff_t failed = run->failed;
        while (index < failed && !atomic_compare_exchange_weak(&run->failed, &failed, index)) continue;
        fc_stop(run);
    }
    return run->phase != FC_STOPPED;
}

/* A thread starts with the same parts of each task, whose data may still be in its cache. */
static ptrdiff_t fc_claim_part(fc_thread *self, fc_task *task) {
    const ptrdiff_t own = self->index * task->parts / self->run->threads;
    for (ptrdiff_t i = 0; i < task->parts && task->unclaimed; i++) {
        const ptrdiff_t part = (own + i) % task->parts;
        _Atomic uint64_t *word = &task->claimed[part / 64];
        const uint64_t bit = (uint64_t)1 << part % 64;
        if (!(*word & bit) && !(atomic_fetch_or(word, bit) & bit)) return part;
    }
    return -1;
}

static fc_task *fc_claim(fc_thread *self, ptrdiff_t *part) {
    fc_run *run = self->run;
    const ptrdiff_t words = (run->count + 63) / 64, first = run->done / 64;
    for (_Atomic uint64_t *bitmap = run->ready; bitmap < run->ready + 2 * words; bitmap += words)
        for (ptrdiff_t word = first; word < words; word++)
            for (uint64_t bits = bitmap[word]; bits; bits &= bits - 1) {
                fc_task *task = run->tasks + 64 * word + __builtin_ctzll(bits);
                if ((*part = fc_claim_part(self, task)) >= 0) return task;
            }
    return NULL;
}

/* Runs a claimed part, and then the small tasks that this makes ready. */
static void fc_run_claimed(fc_thread *self, fc_task *task, ptrdiff_t part) {
    fc_run *run = self->run;
    fc_task *small = NULL;
    const ptrdiff_t unclaimed = --task->unclaimed;
    if (run->is_timed && unclaimed == task->parts - 1) task->began = fc_now();
    if (!unclaimed) {
        *fc_ready_word(run, task) &= ~fc_ready_bit(run, task);
        run->ready_count--;
        fc_release_followers(run, task, &small);
    }
    if (!fc_run_part(self, task, part)) return;
    if (!--task->unfinished) fc_complete(run, task, &small);
    while ((task = small)) {
        small = task->next_small;
        if (run->is_timed) task->began = fc_now();
        if (!fc_run_part(self, task, 0)) return;
        fc_release_followers(run, task, &small);
        fc_complete(run, task, &small);
    }
}

static inline int fc_has_news(fc_run *run) { return run->ready_count > 0 || fc_is_over(run); }

static void fc_sleep(fc_thread *self) {
    fc_run *run = self->run;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += 100 * FC_MS;
    until.tv_sec += until.tv_nsec / (1000 * FC_MS);
    until.tv_nsec %= 1000 * FC_MS;
    pthread_mutex_lock(&run->lock);
    run->sleepers++;
    if (self->state == FC_AVAILABLE && !fc_has_news(run))
        pthread_cond_timedwait(&run->has_news, &run->lock, &until);
    run->sleepers--;
    pthread_mutex_unlock(&run->lock);
}

/* Helps whoever asks, until a task is ready or the run is over. */
static void fc_be_available(fc_thread *self) {
    fc_run *run = self->run;
    run->available++;
    self->state = FC_AVAILABLE;
    for (int64_t spins = 0, rounds = 1;; fc_spin(++spins), rounds++) {
        if (fc_swap_state(&self->state, FC_OFFERED_PIECE, FC_RUNNING_PIECE)) {
            fc_run_pieces(self, &self->offered);
            atomic_store_explicit(&self->state, FC_HELPING, memory_order_release);
            spins = 0;
        } else if (self->state == FC_AVAILABLE && fc_has_news(run)) {
            if (fc_swap_state(&self->state, FC_AVAILABLE, FC_BUSY)) break;
        } else if (self->state == FC_AVAILABLE && spins > FC_SPINS_BEFORE_SLEEPING) {
            fc_sleep(self);
            fc_must_stop();
        }
        if (rounds % 256 == 0) fc_must_stop();
    }
    run->available--;
}

static void fc_open_run(fc_run *run) {
    atomic_init(&run->failed, run->count);
    atomic_init(&run->phase, FC_OPEN);
    atomic_init(&run->available, 0);
    atomic_init(&run->sleepers, 0);
    run->was_interrupted = 0;
    run->next_look = 0;
}

static void fc_before_team(fc_run *run) {
    run->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    run->has_news = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_init(&run->ready_count, 0);
    atomic_init(&run->done, 0);
    atomic_init(&run->time_stalled, 0);
    memset((void *)run->ready, 0, (run->count + 63) / 64 * 2 * sizeof *run->ready);
    for (ptrdiff_t i = 0; i < run->threads; i++) atomic_init(&fc_threads[i].state, FC_BUSY);
    for (fc_task *task = run->tasks; task < run->tasks + run->count; task++) {
        const ptrdiff_t waiting = task->dependency_count + (task->gate >= 0);
        atomic_init(&task->waiting, waiting);
        atomic_init(&task->unclaimed, task->parts);
        atomic_init(&task->unfinished, task->parts);
        atomic_init(&task->is_done, 0);
        memset((void *)task->claimed, 0, (task->parts + 63) / 64 * sizeof *task->claimed);
        if (!waiting) fc_publish(run, task);
    }
}

static void fc_after_team(fc_run *run) {
    pthread_cond_destroy(&run->has_news);
    pthread_mutex_destroy(&run->lock);
}

static void fc_work_in_team(fc_run *run, ptrdiff_t index) {
    fc_thread *self = &fc_threads[index], *outer = fc_self;
    self->run = run;
    self->index = index;
    fc_self = self;
    while (!fc_is_over(run)) {
        ptrdiff_t part;
        fc_task *task = fc_claim(self, &part);
        if (task) fc_run_claimed(self, task, part);
        else fc_be_available(self);
    }
    fc_self = outer;
}

/* The tasks are listed in an order in which they can run. */
static void fc_work_alone(fc_run *run) {
    fc_thread self, *outer = fc_self;
    self.run = run;
    self.index = self.helper_count = self.is_in_piece = 0;
    self.helpers = NULL;
    fc_self = &self;
    for (fc_task *task = run->tasks; task < run->tasks + run->count; task++) {
        if (run->is_timed) task->began = fc_now();
        for (ptrdiff_t part = 0; part < task->parts; part++) {
            const int64_t start = run->part_times ? fc_now() : 0;
            if (!fc_run_part(&self, task, part)) goto stopped;
            if (run->part_times) run->part_times++->nanoseconds = fc_now() - start;
        }
        if (run->is_timed) task->ended = fc_now();
    }
stopped:
    fc_self = outer;
}
