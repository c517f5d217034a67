/* Ctrl-C in native code. While a job is watched, its calling thread runs Python's signal handlers
   now and then, also while it only waits for others. If one raises, all its threads are told to
   stop, and the exception stays pending. It builds on team.h. */

typedef struct {
    pthread_t caller;
    int64_t next_look;
    atomic_int has_stopped;
} fc_watch;

/* The watch over the job that this thread works on, or NULL. */
static _Thread_local fc_watch *fc_watched;

static inline void fc_start_watch(fc_watch *watch) {
    watch->caller = pthread_self();
    watch->next_look = 0;
    atomic_init(&watch->has_stopped, 0);
    fc_watched = watch;
}

static void fc_handle_signals(fc_watch *watch) {
    /* A handler may run kernels itself, which are no part of this job. */
    fc_watched = NULL;
    const PyGILState_STATE state = PyGILState_Ensure();
    watch->has_stopped = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    fc_watched = watch;
}

static int fc_must_stop(void) {
    fc_watch *watch = fc_watched;
    if (!watch) return 0;
    if (!watch->has_stopped && pthread_equal(watch->caller, pthread_self())) {
        const int64_t now = fc_now();
        if (watch->next_look && now >= watch->next_look) fc_handle_signals(watch);
        if (now >= watch->next_look) watch->next_look = now + 200 * FC_MS;
    }
    return watch->has_stopped;
}
