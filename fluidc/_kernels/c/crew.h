/* Help within a parallel loop. A thread that has no part, or is done with its own, waits on one that
   still works, and takes a share of that one's nested loops. No further parallel region is
   opened for that. It builds on team.h and watch.h.

   With three threads and two parts:

       thread 0  leads part 0 ---- product: columns 0-63 ---- gates -- done, helps 1 ---- ...
       thread 2  helps 0      ---- product: columns 64-127 ----------- helps 1 ---------- ...
       thread 1  leads part 1 ---- product: all columns ----- gates -- product, in thirds ...

   A leader posts an errand to each helper, does its own share, and takes back any errand that has
   not been begun. */
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>

enum { FC_LARGEST_TEAM = 1024, FC_PATIENT_SPINS = 4096 };
enum { FC_IDLE, FC_POSTED, FC_RUNNING };

typedef void (*fc_task)(void *job, ptrdiff_t part, ptrdiff_t parts);

typedef struct {
    fc_task task;
    void *job;
    ptrdiff_t part, parts;
    int64_t *untaken; /* NULL if each part has a thread */
} fc_errand;

typedef struct fc_member {
    /* The cache line that goes back and forth. */
    _Alignas(128) atomic_int state;
    fc_errand errand;
    _Alignas(128) atomic_int leads;
    struct fc_member *_Atomic helpers, *next, *leader;
    int64_t time_stalled;
} fc_member;

/* These belong to the caller that holds the team. */
static fc_member fc_members[FC_LARGEST_TEAM];
static _Thread_local fc_member *fc_leading;

static inline void fc_spin(int64_t spins) {
    if (spins > FC_PATIENT_SPINS || fc_oversubscribes) {
        fc_must_stop();
        sched_yield();
    }
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

static void fc_enlist(fc_member *helper, fc_member *leader) {
    helper->leader = leader, helper->next = leader->helpers;
    while (!atomic_compare_exchange_weak(&leader->helpers, &helper->next, helper)) continue;
}

/* The first `leaders` threads have parts, and the others are dealt to them. */
static inline void fc_form_crews(ptrdiff_t leaders, ptrdiff_t threads) {
    for (ptrdiff_t i = 0; i < threads; i++) {
        fc_member *member = &fc_members[i];
        atomic_store_explicit(&member->leads, i < leaders, memory_order_relaxed);
        atomic_store_explicit(&member->helpers, NULL, memory_order_relaxed);
        atomic_store_explicit(&member->state, FC_IDLE, memory_order_relaxed);
        member->leader = NULL, member->time_stalled = 0;
        if (i >= leaders) fc_enlist(member, &fc_members[i % leaders]);
    }
}

static inline void fc_start_leading(ptrdiff_t thread) { fc_leading = &fc_members[thread]; }

/* Returns the time that it lost to helpers that were not running. */
static inline int64_t fc_stop_leading(void) {
    fc_member *self = fc_leading;
    fc_leading = NULL, self->leads = 0;
    return self->time_stalled;
}

static inline int fc_is_leading(void) { return fc_leading != NULL; }

static inline ptrdiff_t fc_helper_count(void) {
    ptrdiff_t count = 0;
    for (fc_member *m = fc_leading ? fc_leading->helpers : NULL; m; m = m->next) count++;
    return count;
}

static inline void fc_run_errand(const fc_errand *e) {
    for (ptrdiff_t part = e->part; part < e->parts;) {
        e->task(e->job, part, e->parts);
        part = e->untaken ? fc_next_part(e->untaken) : e->parts;
    }
}

static inline int fc_claim(fc_member *helper, int state) {
    int posted = FC_POSTED;
    return helper->state == FC_POSTED &&
           atomic_compare_exchange_strong(&helper->state, &posted, state);
}

/* A leader's nested loop. It takes back what a helper has not begun, so it waits for no absentee. */
static inline void fc_share_out(fc_task task, void *job, ptrdiff_t parts) {
    fc_member *self = fc_leading, *first = self->helpers, *stop = first;
    int64_t untaken = 1;
    for (; stop && untaken < parts; stop = stop->next) untaken++;
    const fc_errand own = {task, job, 0, parts, untaken < parts ? &untaken : NULL};
    ptrdiff_t part = 1;
    for (fc_member *helper = first; helper != stop; helper = helper->next) {
        helper->errand = own, helper->errand.part = part++;
        atomic_store_explicit(&helper->state, FC_POSTED, memory_order_release);
    }
    /* Helpers without a core of their own would otherwise never begin an errand. */
    if (fc_oversubscribes && first != stop) sched_yield();
    fc_leading = NULL;
    fc_run_errand(&own);
    for (fc_member *helper = first; helper != stop; helper = helper->next) {
        if (fc_claim(helper, FC_IDLE)) fc_run_errand(&helper->errand);
        int64_t spins = 0, since = 0;
        while (helper->state != FC_IDLE) {
            if (++spins == FC_PATIENT_SPINS) since = fc_now();
            fc_spin(spins);
        }
        if (since) self->time_stalled += fc_now() - since;
    }
    fc_leading = self;
}

static inline void fc_serve(fc_member *self) {
    for (int64_t spins = 0, errands = 0; self->leader->leads; fc_spin(++spins))
        if (fc_claim(self, FC_RUNNING)) {
            fc_run_errand(&self->errand);
            atomic_store_explicit(&self->state, FC_IDLE, memory_order_release);
            spins = 0;
            if (++errands % 256 == 0) fc_must_stop();
        }
}

/* Helps one leader after another, until all are done. */
static inline void fc_help(ptrdiff_t thread, ptrdiff_t leaders, ptrdiff_t threads) {
    fc_member *self = &fc_members[thread];
    /* If OpenMP gave fewer threads than asked, a leader's turn may come after this one's. */
    if (omp_get_num_threads() < threads) return;
    if (self->leader) fc_serve(self);
    for (ptrdiff_t i = 1; i <= leaders; i++) {
        fc_member *leader = &fc_members[(thread + i) % leaders];
        if (leader->leads) fc_enlist(self, leader), fc_serve(self);
    }
}
