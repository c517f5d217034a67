/* Exact products of floats that are whole numbers within 255 of zero, such as 8-bit codes less their
   zero point. Two such products take one instruction, where floats take two. */
#include <stdint.h>
#include <string.h>

#include "kernels.h"

/* No sum of this many terms overflows. A block of a has room for this many elements. */
enum { FC_INT16_DEEPEST = 8192, FC_INT16_TILE_ROWS = 6, FC_INT16_BLOCK = 6 * FC_INT16_DEEPEST };

static inline ptrdiff_t fc_int16_column_bytes(ptrdiff_t k) { return (k + 1) / 2 * 4; }

/* Whatever is no such number gives some integer, without undefined behaviour. */
static inline int16_t fc_whole_number(float x) {
    const float shifted = x + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    return (int16_t)bits;
}

/* Each panel is [pairs of rows][columns][2], padded with zeros. */
static inline void fc_pack_pairs(char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row,
                                 ptrdiff_t b_col, ptrdiff_t panel) {
    for (ptrdiff_t left = 0; left < n; left += panel) {
        int16_t *own = (int16_t *)(packed + left * fc_int16_column_bytes(k));
        memset(own, 0, panel * fc_int16_column_bytes(k));
        for (ptrdiff_t i = 0; i < k; i++)
            for (ptrdiff_t j = 0; j < panel && left + j < n; j++)
                own[(i / 2 * panel + j) * 2 + i % 2] =
                    fc_whole_number(((const float *)b)[i * b_row + (left + j) * b_col]);
    }
}

/* Each kernel is int16_kernel.h, given the lanes of its vectors, the vectors of a panel, and
   DOT(sums, b, a), which adds the products of each lane's two halves. */
#if defined __x86_64__
#include <immintrin.h>

#define OWN(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
#define LANES 8
#define VECTORS 2
/* Left to itself, the compiler multiplies a whole tile before it adds, and has no registers for that. */
#define DOT(sums, b, a)                                                                               \
    ({                                                                                                \
        ints products;                                                                                \
        __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(b), "x"(a)); \
        sums;                                                                                         \
    })
#include "int16_kernel.h"

#define OWN(name) name##_avx512_vnni
#define TARGET __attribute__((target("avx2,avx512f,avx512bw,avx512vnni")))
#define LANES 16
#define VECTORS 4
#define DOT(sums, b, a) (ints) _mm512_dpwssd_epi32((__m512i)sums, (__m512i)b, (__m512i)a)
#include "int16_kernel.h"
#endif

/* It has the widest kernel's shape, so that any machine can test that. */
#define OWN(name) name##_plain
#define TARGET
#define LANES 16
#define VECTORS 4
#define DOT(sums, b, a)                                                     \
    ({                                                                      \
        typedef uint32_t words __attribute__((vector_size(sizeof(ints))));  \
        const ints low = ((ints)((words)b << 16) >> 16) * ((ints)((words)a << 16) >> 16); \
        (ints)((words)sums + (words)low + (words)((b >> 16) * (a >> 16)));  \
    })
#include "int16_kernel.h"

typedef struct {
    const char *name;
    ptrdiff_t panel;
    void (*pack)(char *, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t);
    void (*multiply)(const fc_product *);
} fc_int16_kernel;

/* Those that this CPU can run, best first; returns their count. */
static inline int fc_int16_kernels(fc_int16_kernel kernels[3]) {
    int count = 0;
#define OFFER(name, panel) kernels[count++] = (fc_int16_kernel){#name, panel, fc_pack_##name, fc_multiply_##name}
#if defined __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) OFFER(avx512_vnni, 64);
    if (__builtin_cpu_supports("avx2")) OFFER(avx2, 16);
#endif
    OFFER(plain, 64);
#undef OFFER
    return count;
}
