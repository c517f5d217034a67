/* Decides whether a parallel loop gets OpenMP's threads. It never changes how work is split, so it
   never changes a result. */
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

/* libgomp does not survive a fork without help. LLVM's runtime does. */
#if defined __linux__ && !defined __clang__
#define FC_GUARDS_LIBGOMP
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

static const int64_t FC_MS = 1000000;

/* Set by tests that run more threads than there are cores, and accept the time that this loses. */
static int fc_oversubscribes;

static atomic_flag fc_team_taken = ATOMIC_FLAG_INIT;
/* These belong to the thread that holds the flag. */
static int64_t fc_time_lost, fc_alone_until, fc_pause;
/* OpenMP keeps a set of workers for each thread that has led a team. */
static _Thread_local int fc_workers;

/* Set in a forked child whose first thread may still count on workers that stayed in the parent.
   It would wait for them for ever, so it must lead no team. Later threads get their own workers. */
static int fc_workers_left_behind;

static inline int fc_is_stranded(void) {
#ifdef FC_GUARDS_LIBGOMP
    return fc_workers_left_behind && syscall(SYS_gettid) == getpid();
#else
    return 0;
#endif
}

static inline int64_t fc_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * (int64_t)1000000000 + t.tv_nsec;
}

static void *fc_wait_at(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* OpenMP ends the process if it cannot start a thread, as under a limit on address space or on
   processes. So try first, with threads of our own. */
static int fc_can_start(int count) {
    pthread_t threads[count];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int started = 0;
    pthread_mutex_lock(&gate);
    while (started < count && !pthread_create(&threads[started], NULL, fc_wait_at, &gate)) started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
    return started == count;
}

/* The threads that are in a run, and when two of them last were. */
static atomic_int fc_callers;
static _Atomic int64_t fc_crowded_at;

static inline void fc_enter(void) {
    if (fc_callers++) atomic_store_explicit(&fc_crowded_at, fc_now(), memory_order_relaxed);
}

static inline void fc_leave(void) { fc_callers--; }

/* One caller at a time gets the team; the others work alone. While several threads are serving,
   the cores are better left to them. */
static inline int fc_take_team(int64_t now, int size) {
    const int is_crowded = now - fc_crowded_at < 5 * FC_MS && !fc_oversubscribes;
    if (is_crowded && 2 * (fc_callers + 1) >= size) return 0;
    if (fc_is_stranded() || atomic_flag_test_and_set(&fc_team_taken)) return 0;
    if (now >= fc_alone_until || fc_oversubscribes) {
        if (size - 1 <= fc_workers || fc_can_start(size - 1 - fc_workers)) {
            fc_workers = size - 1;
            return 1;
        }
        fc_alone_until = now + 1000 * FC_MS;
    }
    atomic_flag_clear(&fc_team_taken);
    return 0;
}

/* When another process has the cores, the team spends its time waiting for a thread that is not
   running. Once that has cost enough, work alone, for twice as long each time that it recurs. */
static inline void fc_return_team(int64_t start, int64_t lost) {
    const int64_t now = fc_now();
    fc_time_lost += lost - (now - start) / 4;
    if (fc_time_lost < 0 || fc_oversubscribes) fc_time_lost = 0;
    if (fc_time_lost > 12 * FC_MS) {
        int recurs = fc_pause && now - fc_alone_until < 250 * FC_MS;
        fc_pause = !recurs ? 25 * FC_MS : fc_pause < 1600 * FC_MS ? 2 * fc_pause : fc_pause;
        fc_alone_until = now + fc_pause;
        fc_time_lost = 0;
    }
    atomic_flag_clear(&fc_team_taken);
}

#ifdef __SANITIZE_THREAD__
/* ThreadSanitizer cannot see libgomp's fork and join. They are announced around the whole region,
   since the compiler's own code in it reads shared variables before any of ours runs. Link with
   --wrap=GOMP_parallel and --wrap=GOMP_barrier. */
#include <sanitizer/tsan_interface.h>

static void (*fc_region)(void *);
static char fc_forked, fc_met, fc_joined;

static void fc_run_region(void *shared) {
    __tsan_acquire(&fc_forked);
    fc_region(shared);
    __tsan_release(&fc_joined);
}

void __real_GOMP_parallel(void (*region)(void *), void *shared, unsigned threads, unsigned flags);

void __wrap_GOMP_parallel(void (*region)(void *), void *shared, unsigned threads, unsigned flags) {
    fc_region = region;
    __tsan_release(&fc_forked);
    __real_GOMP_parallel(fc_run_region, shared, threads, flags);
    __tsan_acquire(&fc_joined);
}

void __real_GOMP_barrier(void);

/* A prange starts with a barrier, between the threads' reads of its index and the last write. */
void __wrap_GOMP_barrier(void) {
    __tsan_release(&fc_met);
    __real_GOMP_barrier();
    __tsan_acquire(&fc_met);
}
#endif

/* A child has none of its parent's workers, whichever library started them. So dismiss them before
   a fork; both processes start new ones on demand. */
static int (*fc_dismiss_workers)(int);
static _Thread_local int fc_were_dismissed;
/* LLVM's or Intel's runtime may stand in for libgomp, as in conda. Those see to forks themselves. */
static int fc_survives_forks;

static void fc_before_fork(void) {
    enum { PAUSE_SOFT = 1 };
    /* Dismissing waits for the workers too. */
    int can_dismiss = fc_dismiss_workers && !fc_is_stranded();
    fc_were_dismissed = can_dismiss && fc_dismiss_workers(PAUSE_SOFT) == 0;
    if (fc_were_dismissed) fc_workers = 0;
}

static void fc_in_child(void) {
    atomic_flag_clear(&fc_team_taken);
    fc_callers = 0;
    fc_workers_left_behind = !fc_were_dismissed && !fc_survives_forks;
    fc_workers = 0;
}

#ifdef FC_GUARDS_LIBGOMP
/* Whether this process was forked and has run no `exec` since. If Linux does not say, it may be. */
static int fc_may_be_forked(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char line[512] = "";
    unsigned flags;
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file) return 1;
    line[fread(line, 1, sizeof line - 1, file)] = 0;
    fclose(file);
    /* The flags are the seventh field after the program's name, which may hold any character. */
    const char *name_end = strrchr(line, ')');
    if (!name_end || sscanf(name_end + 1, "%*s %*s %*s %*s %*s %*s %u", &flags) != 1) return 1;
    return (flags & FORKED_WITHOUT_EXEC) != 0;
}

/* Whether the library with this address was in the process before this module. */
static int fc_was_loaded_earlier(void *address) {
    Dl_info info;
    struct link_map *other, *own;
    if (!dladdr1(address, &info, (void **)&other, RTLD_DL_LINKMAP)) return 1;
    if (!dladdr1((void *)fc_in_child, &info, (void **)&own, RTLD_DL_LINKMAP)) return 1;
    while (own && own != other) own = own->l_prev;
    return own != NULL;
}
#endif

static inline void fc_prepare_for_forks(int is_openmp_new) {
#ifdef FC_GUARDS_LIBGOMP
    /* Looked up, since a libgomp that another package loaded first may be too old to have it. */
    Dl_info library;
    if (dladdr((void *)omp_get_max_threads, &library)) {
        void *handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        const int is_llvms = handle && dlsym(handle, "__kmpc_fork_call");
        /* scikit-learn sets this to FALSE, for the processes that it starts too. */
        const char *setting = getenv("KMP_INIT_AT_FORK");
        fc_survives_forks = is_llvms && (!setting || strchr("Tt1Yy", setting[0]));
        if (handle && !is_llvms)
            fc_dismiss_workers = (int (*)(int))dlsym(handle, "omp_pause_resource_all");
    }
    /* A fork before this import dismissed nobody, and libgomp cannot be asked who is left. */
    fc_workers_left_behind = !fc_survives_forks && !is_openmp_new &&
                             fc_was_loaded_earlier((void *)omp_get_max_threads) && fc_may_be_forked();
#endif
    pthread_atfork(fc_before_fork, NULL, fc_in_child);
}
