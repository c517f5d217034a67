/* Products in 8-bit integers. Each column of b has a scale, and codes from -64 to 64, which are
   stored plus 64. Each row of a gets a scale of its own when it is read, so its result depends on
   no other row. If the rows of b have scales too, its balance, a is first multiplied by those.

   AVX2 adds two products in 16 bits, which such codes always fit. It is faster if it can add four.
   So where that costs little precision, a row's scale keeps the positive codes of each four, and the
   negative ones, from adding up to more than 255. All kernels that round by rows get the same, exact
   sums, and stored models rely on this rounding. int8_eights.h rounds otherwise, and is faster.

   Rows 8 to 15 of each sixteen of b are negated, as are those elements of a. That gives a row of
   positive numbers codes of both signs, which int8_eights.h has more room for. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "kernels.h"
#include "unrolling.h"

enum { FC_INT8_PANEL = 16, FC_INT8_DEEPEST = 16384, FC_INT8_ROWS = 48 };
/* A kernel may read this many bytes past the last panel. */
enum { FC_INT8_SLACK = 1024 };
enum { FC_LARGEST_WEIGHT = 64, FC_WEIGHT_OFFSET = 64 };

/* Sixteen columns of b. */
typedef struct {
    float scales[FC_INT8_PANEL];
    /* How many bytes from here the balance lies, behind the last panel; 0 if there is none. */
    int64_t to_balance, unused[7];
    uint8_t codes[][FC_INT8_PANEL][4];
} fc_int8_panel;

static inline int fc_sign_of_row(int row) { return row & 8 ? -1 : 1; }
static inline ptrdiff_t fc_padded_depth(ptrdiff_t k) { return (k + 15) / 16 * 16; }
static inline ptrdiff_t fc_int8_column_bytes(ptrdiff_t k) { return 8 + fc_padded_depth(k); }

static inline ptrdiff_t fc_int8_panels_bytes(ptrdiff_t k, ptrdiff_t n) {
    return (n + FC_INT8_PANEL - 1) / FC_INT8_PANEL * FC_INT8_PANEL * fc_int8_column_bytes(k);
}

static inline ptrdiff_t fc_int8_packed_bytes(ptrdiff_t k, ptrdiff_t n) {
    return fc_int8_panels_bytes(k, n) + k * sizeof(float) + FC_INT8_SLACK;
}

/* `packed` has zeros. The strides of the codes are `b_row` and `b_col`, and `balance` may be NULL. */
static inline void fc_pack_int8(char *packed, const int8_t *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row,
                                ptrdiff_t b_col, const float *balance, const float *scales) {
    char *const end = packed + fc_int8_panels_bytes(k, n);
    if (balance) memcpy(end, balance, k * sizeof(float));
    for (ptrdiff_t left = 0; left < n; left += FC_INT8_PANEL) {
        fc_int8_panel *panel = (fc_int8_panel *)(packed + left * fc_int8_column_bytes(k));
        const ptrdiff_t count = n - left < FC_INT8_PANEL ? n - left : FC_INT8_PANEL;
        memcpy(panel->scales, scales + left, count * sizeof(float));
        panel->to_balance = balance ? end - (char *)panel : 0;
        for (ptrdiff_t p = 0; p < k; p++)
            for (ptrdiff_t j = 0; j < count; j++)
                panel->codes[p / 4][j][p % 4] =
                    FC_WEIGHT_OFFSET + fc_sign_of_row(p) * b[p * b_row + (left + j) * b_col];
    }
}

static inline const float *fc_balance_of(const fc_product *p) {
    const int64_t distance = p->n > 0 ? ((const fc_int8_panel *)p->b)->to_balance : 0;
    return distance ? (const float *)(p->b + distance) : NULL;
}

/* A row that has no codes, since it is not finite or its range is too near a float's limits. */
static void fc_multiply_in_floats(const fc_product *p, ptrdiff_t row) {
    const float *a = (const float *)p->a + row * p->a_row, *addend = (const float *)p->addend;
    const float *balance = fc_balance_of(p);
    for (ptrdiff_t j = 0; j < p->n; j++) {
        const ptrdiff_t lane = j % FC_INT8_PANEL;
        const fc_int8_panel *panel = (const void *)(p->b + (j - lane) * fc_int8_column_bytes(p->k));
        double sum = 0;
        for (ptrdiff_t i = 0; i < p->k; i++)
            sum += (double)a[i * p->a_col] * (balance ? balance[i] : 1) * fc_sign_of_row(i) *
                   (panel->codes[i / 4][lane][i % 4] - FC_WEIGHT_OFFSET);
        ((float *)p->c)[row * p->c_row + j] =
            sum * panel->scales[lane] + (addend ? addend[row * p->addend_row + j] : 0);
    }
}

/* A row of a is its codes times `scale`. */
typedef struct {
    ptrdiff_t row;
    float scale;
    int32_t sum, fits_in_fours;
} fc_coded_row;

static inline int fc_has_codes(float bound) { return bound == 0 || (bound > 1e-20f && bound < 1e20f); }

/* The bytes for the codes of a's rows. With one row in floats, they fit on a stack of 128 KB. */
static inline ptrdiff_t fc_room_for_codes(ptrdiff_t k) {
    return FC_MIN(64 << 10, (96 << 10) - 4 * fc_padded_depth(k));
}

/* Takes a row that is padded with zeros to `depth`, and returns whether it has codes. */
typedef int (*fc_row_coder)(int8_t *codes, fc_coded_row *coded, const float *a, ptrdiff_t depth);

/* Codes up to `most` rows from `*row` on, `stride` bytes apart; returns their count. Rows that can
   have no codes are multiplied here. */
FC_INLINE ptrdiff_t fc_code_rows(const fc_product *p, ptrdiff_t *row, ptrdiff_t most, int8_t *codes,
                                 ptrdiff_t stride, fc_coded_row *coded, const fc_row_coder code_row) {
    const float *const balance = fc_balance_of(p);
    const ptrdiff_t k = p->k, step = p->a_col, depth = fc_padded_depth(k);
    _Alignas(64) float dense[depth + 1];
    ptrdiff_t count = 0;
    for (ptrdiff_t i = k; i < depth; i++) dense[i] = 0;
    for (; *row < p->m && count < most; ++*row) {
        const float *a = (const float *)p->a + *row * p->a_row;
        if (step != 1) {
            for (ptrdiff_t i = 0; i < k; i++) dense[i] = a[i * step] * (balance ? balance[i] : 1);
            a = dense;
        } else if (balance) {
            for (ptrdiff_t i = 0; i < k; i++) dense[i] = a[i] * balance[i];
            a = dense;
        } else if (k < depth) {
            a = memcpy(dense, a, k * sizeof(float));
        }
        if (code_row(codes + count * stride, coded + count, a, depth)) coded[count++].row = *row;
        else fc_multiply_in_floats(p, *row);
    }
    return count;
}

/* Each kernel that rounds by rows is int8_kernel.h, given the lanes of its vectors, the vectors of
   its tile, and DOT(sums, b, a), which adds the products of each lane's four bytes. A twin has a
   kernel's shape, with DOT in plain C. */
#define FC_PLAIN_DOT(sums, b, a)                                                       \
    ({                                                                                 \
        typedef uint32_t words __attribute__((vector_size(sizeof(ints))));             \
        ints total = sums;                                                             \
        _Pragma("GCC unroll 4") for (int shift = 0; shift < 32; shift += 8)            \
            total += ((b >> shift) & 255) * ((ints)((words)a << (24 - shift)) >> 24);  \
        total;                                                                         \
    })

#define NAME plain
#define TARGET
#define LANES 4
#define VECTORS 4
#define DOT FC_PLAIN_DOT
#define IS_PLAIN
#include "int8_kernel.h"

#if defined __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define NAME avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define VECTORS 2
/* The empty assembly keeps the compiler from regrouping the sums, for which it has no registers. */
#define WIDENED(sums, halves)                                                      \
    ({                                                                             \
        ints total = sums + (ints)_mm256_madd_epi16(halves, _mm256_set1_epi16(1)); \
        __asm__("" : "+x"(total));                                                 \
        total;                                                                     \
    })
#define PAIRS(b, a) _mm256_maddubs_epi16((__m256i)b, (__m256i)a)
#define DOT(sums, b, a) WIDENED(sums, PAIRS(b, a))
#define DOT_IN_FOURS(sums, b, a, next_b, next_a) \
    WIDENED(sums, _mm256_add_epi16(PAIRS(b, a), PAIRS(next_b, next_a)))
#include "int8_kernel.h"

#include "int8_eights.h"

/* Older compilers do not know it. */
#if __GNUC__ >= 11 || __clang_major__ >= 13
#define FC_HAS_AVX_VNNI
#define NAME avx_vnni
#define TARGET __attribute__((target("avx2,fma,avxvnni")))
#define LANES 8
#define VECTORS 2
#define DOT(sums, b, a) (ints) _mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)b, (__m256i)a)
#include "int8_kernel.h"
#endif

#define NAME avx512_vnni
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512vnni")))
#define LANES 16
#define VECTORS 4
#define DOT(sums, b, a) (ints) _mm512_dpbusd_epi32((__m512i)sums, (__m512i)b, (__m512i)a)
#include "int8_kernel.h"

#if defined FC_HAS_AVX_VNNI && defined __linux__
#define FC_HAS_AMX
#include "int8_amx.h"
#endif

#elif defined __aarch64__ && defined __linux__
#include <sys/auxv.h>

#define NAME neon_dot
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define LANES 4
#define VECTORS 4
/* It takes signed bytes on both sides, so it takes the offset off at once. */
#define OFFSET_LEFT 0
#define DOT(sums, b, a)                                                          \
    ({                                                                           \
        typedef uint8_t bytes __attribute__((vector_size(16)));                  \
        const bytes centred = (bytes)b - (uint8_t)FC_WEIGHT_OFFSET;              \
        ints total = sums;                                                       \
        __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(centred)); \
        total;                                                                   \
    })
#include "int8_kernel.h"
#endif

#define NAME avx512_twin
#define TARGET
#define LANES 16
#define VECTORS 4
#define DOT FC_PLAIN_DOT
#define IS_PLAIN
#include "int8_kernel.h"

typedef struct {
    const char *name;
    void (*multiply)(const fc_product *);
} fc_int8_kernel;

enum { FC_INT8_KERNELS = 7 };

/* Those that this CPU can run, best first; returns their count. */
static inline int fc_int8_kernels(fc_int8_kernel kernels[FC_INT8_KERNELS]) {
    int count = 0;
#if defined __x86_64__
    unsigned features = 0, unused;
    __builtin_cpu_init();
    const int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const int has_vnni =
        has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#ifdef FC_HAS_AMX
    unsigned tiles = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &tiles);
    if (has_vnni && tiles & 1 << 24 && tiles & 1 << 25)
        kernels[count++] = (fc_int8_kernel){"amx", fc_multiply_amx};
#endif
    if (has_vnni) kernels[count++] = (fc_int8_kernel){"avx512_vnni", fc_multiply_avx512_vnni};
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
#ifdef FC_HAS_AVX_VNNI
    if (has_avx2 && features & 1 << 4)
        kernels[count++] = (fc_int8_kernel){"avx_vnni", fc_multiply_avx_vnni};
#endif
    if (has_avx2) kernels[count++] = (fc_int8_kernel){"avx2_eights", fc_multiply_in_eights};
    if (has_avx2) kernels[count++] = (fc_int8_kernel){"avx2", fc_multiply_avx2};
#elif defined __aarch64__ && defined __linux__
    if (getauxval(AT_HWCAP) & 1 << 20) kernels[count++] = (fc_int8_kernel){"neon_dot", fc_multiply_neon_dot};
#endif
    kernels[count++] = (fc_int8_kernel){"plain", fc_multiply_plain};
    kernels[count++] = (fc_int8_kernel){"avx512_twin", fc_multiply_avx512_twin};
    return count;
}
