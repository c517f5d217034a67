/* The allocator behind every array that a run makes. Large blocks are kept for reuse, because
   faulting in fresh pages costs more than most operators do. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { POOL_ALIGN = 64, POOL_SMALLEST = 1 << 16, POOL_SLOTS = 1024, POOL_RUNS = 32 };
static const size_t POOL_ALWAYS_KEPT = 16 << 20, POOL_HUGE_PAGE = 2 << 20;

/* Stands just before the data. `mapped` is 0 for a block from malloc. */
typedef struct {
    char *start;
    size_t mapped, size;
    int is_arena;
} pool_header;

static struct {
    pthread_mutex_t lock;
    pool_header idle[POOL_SLOTS]; /* oldest first */
    size_t count, idle_bytes, limit, used, lowest, highest, needs[POOL_RUNS], held[POOL_RUNS], runs, colour;
    int running;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static pool_header pool_remove(size_t i) {
    pool_header block = pool.idle[i];
    memmove(pool.idle + i, pool.idle + i + 1, (--pool.count - i) * sizeof block);
    pool.idle_bytes -= block.mapped;
    return block;
}

static void pool_trim(size_t bytes, size_t count) {
    while (pool.idle_bytes > bytes || pool.count > count) {
        pool_header block = pool_remove(0);
        munmap(block.start, block.mapped);
    }
}

static pool_header pool_map(size_t size) {
    size_t grain = 4096; /* an eighth or so of the size, so that similar sizes share blocks */
    while (grain * 16 <= size) grain *= 2;
    size_t mapped = (size + grain - 1) / grain * grain;
    for (int attempt = 0; attempt < 2; attempt++) {
        pool_trim(attempt ? 0 : pool.limit, POOL_SLOTS);
        char *start = mmap(0, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        if (start == MAP_FAILED) continue;
#ifdef MADV_HUGEPAGE
        if (mapped >= POOL_HUGE_PAGE) madvise(start, mapped, MADV_HUGEPAGE);
#endif
        return (pool_header){start, mapped, 0};
    }
    return (pool_header){0};
}

/* What a block counts for in the needs of a run. An arena may be far larger than its request. */
static size_t pool_charge(pool_header block) { return block.is_arena ? block.size : block.mapped; }

/* An arena that is too small is replaced, so that batches of all sizes come to share one. */
static pool_header pool_take(size_t needed, int is_arena) {
    size_t best = POOL_SLOTS, outgrown = POOL_SLOTS;
    for (size_t i = 0; i < pool.count; i++) {
        const size_t mapped = pool.idle[i].mapped;
        if (pool.idle[i].is_arena != is_arena || (!is_arena && mapped > 2 * needed)) continue;
        if (mapped < needed) outgrown = i;
        else if (best == POOL_SLOTS || mapped <= pool.idle[best].mapped) best = i;
    }
    if (best < POOL_SLOTS) return pool_remove(best);
    if (is_arena && outgrown < POOL_SLOTS) {
        const pool_header block = pool_remove(outgrown);
        munmap(block.start, block.mapped);
    }
    return pool_map(needed);
}

static void *pool_allocate(size_t size, int is_arena) {
    if (size > SIZE_MAX / 4) return NULL;
    pool_header block = {0};
    size_t offset = POOL_ALIGN;
    if (size < POOL_SMALLEST) {
        block.start = malloc(size + 2 * POOL_ALIGN);
        offset = 2 * POOL_ALIGN - (uintptr_t)block.start % POOL_ALIGN;
    } else {
        pthread_mutex_lock(&pool.lock);
        /* Staggered, so that the arrays of one kernel do not all compete for the same cache sets. */
        offset += pool.colour++ * 5 % 32 * POOL_ALIGN;
        block = pool_take(size + 33 * POOL_ALIGN, is_arena);
        block.size = size, block.is_arena = is_arena;
        if (block.start) pool.used += pool_charge(block);
        if (pool.used > pool.highest) pool.highest = pool.used;
        pthread_mutex_unlock(&pool.lock);
    }
    if (!block.start) return NULL;
    block.size = size;
    ((pool_header *)(block.start + offset))[-1] = block;
    return block.start + offset;
}

static void *pool_malloc(void *context, size_t size) { return pool_allocate(size, !!context); }

static void pool_free(void *context, void *data, size_t size) {
    if (!data) return;
    pool_header block = ((pool_header *)data)[-1];
    if (!block.mapped) {
        free(block.start);
        return;
    }
    pthread_mutex_lock(&pool.lock);
    pool.used -= pool_charge(block);
    pool.idle[pool.count++] = block;
    pool.idle_bytes += block.mapped;
    pool_trim(pool.running ? SIZE_MAX : pool.limit, POOL_SLOTS - 1);
    pthread_mutex_unlock(&pool.lock);
}

static void *pool_calloc(void *context, size_t count, size_t size) {
    if (size && count > SIZE_MAX / size) return NULL;
    void *data = pool_malloc(context, count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

static void *pool_realloc(void *context, void *data, size_t size) {
    void *moved = pool_malloc(context, size);
    if (moved && data) {
        size_t old = ((pool_header *)data)[-1].size;
        memcpy(moved, data, old < size ? old : size);
        pool_free(context, data, old);
    }
    return moved;
}

static void pool_begin_run(void) {
    pthread_mutex_lock(&pool.lock);
    if (!pool.running++) pool.lowest = pool.highest = pool.used;
    pthread_mutex_unlock(&pool.lock);
}

static size_t pool_second_largest(const size_t *sizes) {
    size_t first = 0, second = 0;
    for (int i = 0; i < POOL_RUNS; i++) {
        if (sizes[i] > second) second = sizes[i] < first ? sizes[i] : first;
        if (sizes[i] > first) first = sizes[i];
    }
    return second;
}

/* Keep enough for the second hungriest of the last runs, so one huge request leaves nothing. A
   training step may be many runs, as PyTorch's layers are, each of which holds memory until its
   gradient. So also keep what was recently held between runs, and has come back since. */
static void pool_end_run(void) {
    pthread_mutex_lock(&pool.lock);
    if (pool.running) pool.running--;
    pool.held[pool.runs % POOL_RUNS] = pool.lowest;
    pool.needs[pool.runs++ % POOL_RUNS] = pool.highest - pool.lowest;
    const size_t need = pool_second_largest(pool.needs), held = pool_second_largest(pool.held);
    pool.limit = POOL_ALWAYS_KEPT + need + need / 2 + (held > pool.lowest ? held - pool.lowest : 0);
    pool.lowest = pool.highest = pool.used;
    pool_trim(pool.limit, POOL_SLOTS);
    pthread_mutex_unlock(&pool.lock);
}

static int pool_has_surplus(void) {
    return __atomic_load_n(&pool.limit, __ATOMIC_RELAXED) > POOL_ALWAYS_KEPT;
}

static void pool_lock(void) { pthread_mutex_lock(&pool.lock); }
static void pool_unlock(void) { pthread_mutex_unlock(&pool.lock); }
static void pool_in_child(void) {
    pool.running = 0;
    pool_unlock();
}

#ifdef __SANITIZE_ADDRESS__
/* No padding and no reuse, which would hide an overrun or a use after free. */
static void *exact_malloc(void *context, size_t size) { return malloc(size); }
static void *exact_calloc(void *context, size_t count, size_t size) { return calloc(count, size); }
static void *exact_realloc(void *context, void *data, size_t size) { return realloc(data, size); }
static void exact_free(void *context, void *data, size_t size) { free(data); }

#define POOL_FUNCTIONS exact_malloc, exact_calloc, exact_realloc, exact_free
#else
#define POOL_FUNCTIONS pool_malloc, pool_calloc, pool_realloc, pool_free
#endif

/* For arrays, and for arenas, which have a context. */
static PyDataMem_Handler pool_handlers[] = {
    {"fluidc", 1, {NULL, POOL_FUNCTIONS}}, {"fluidc", 1, {&pool, POOL_FUNCTIONS}}};

static PyObject *pool_create(int for_arenas) {
    if (!for_arenas) pthread_atfork(pool_lock, pool_unlock, pool_in_child);
    return PyCapsule_New(pool_handlers + for_arenas, "mem_handler", NULL);
}
