/* Products whose factors are rounded to bfloat16, which is the upper half of a float32. The sums are
   float32. Here is the list of kernels; bfloat16_blocks.h has what they share. */
#include "bfloat16_blocks.h"

/* The bits of the nearest bfloat16, as a float32; a tie goes to the even one. As in the hardware, a
   denormal number becomes zero. */
static inline uint32_t fc_nearest_bfloat16(uint32_t bits) {
    const int32_t size = bits & INT32_MAX;
    const uint32_t nearest = bits + 0x7FFF + (bits >> 16 & 1), quiet_nan = bits | 0x400000;
    return (size > 0x7F800000 ? quiet_nan : size < 0x800000 ? bits & 0x80000000 : nearest) & 0xFFFF0000;
}

static inline void fc_round_floats(char *to, const char *from, ptrdiff_t count, ptrdiff_t step) {
    typedef uint32_t __attribute__((may_alias)) word;
    for (ptrdiff_t i = 0; i < count; i++) ((word *)to)[i] = fc_nearest_bfloat16(((const word *)from)[i * step]);
}

enum { FC_VECTOR_PANEL = 64, FC_MATRIX_PANEL = 32 };
typedef float fc_floats __attribute__((vector_size(64), may_alias));
typedef long long fc_words __attribute__((vector_size(64), may_alias));
typedef long long fc_stored_words __attribute__((vector_size(64), aligned(2), may_alias));

#include "bfloat16_model.h"
#define OWN(name) name##_in_model
#define TARGET
#define X86(name) fc_model_##name
#define TILE(name, ...) fc_model_tile_##name(__VA_ARGS__)
#define fc_pairs fc_words
#include "bfloat16_x86.h"

/* Older compilers do not know the instructions. */
#if defined __x86_64__ && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define FC_HAS_X86
#include <cpuid.h>
#include <immintrin.h>
#define OWN(name) name
#define TARGET __attribute__((target("avx512f,avx512bw,avx512bf16,amx-tile,amx-bf16")))
#define X86(name) _mm512_##name
#define fc_pairs __m512bh
#ifdef __linux__
#include "amx.h"
#define TILE(name, ...) _tile_##name(__VA_ARGS__)
#endif
#include "bfloat16_x86.h"

#elif defined __aarch64__ && defined __linux__ && (__GNUC__ >= 10 || __clang_major__ >= 13)
#define FC_HAS_ARM
#include <sys/auxv.h>

#include "bfloat16_arm.h"
#endif

typedef struct {
    const char *name;
    /* Whether it beats float32 on this CPU. */
    int is_faster;
    /* Roughly by how much in a large product, and in reading weights. */
    double gain, gain_on_weights;
    ptrdiff_t tile_rows, panel;
    void (*pack)(char *, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t);
    void (*multiply)(const fc_product *);
    /* Asks the operating system, if that is needed. */
    int (*is_allowed)(void);
} fc_bfloat16_kernel;

enum { FC_BFLOAT16_KERNELS = 4 };

/* Those that this CPU can run, best first; returns their count. */
static inline int fc_bfloat16_kernels(fc_bfloat16_kernel kernels[FC_BFLOAT16_KERNELS]) {
    int count = 0;
#define OFFER(...) kernels[count++] = (fc_bfloat16_kernel){__VA_ARGS__}
#define BY_MATRICES(suffix) 6, 1.5, 16, FC_MATRIX_PANEL, fc_pack_for_matrices##suffix, fc_multiply_by_matrices##suffix
#define BY_VECTORS(suffix) 2, 2, 6, FC_VECTOR_PANEL, fc_pack_for_vectors##suffix, fc_multiply_by_vectors##suffix
#if defined FC_HAS_X86
    unsigned features = 0, tiles = 0, unused;
    __builtin_cpu_init();
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &tiles);
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    if (__builtin_cpu_supports("avx512bw") && features & 1 << 5) {
#ifdef __linux__
        if (tiles & 1 << 22 && tiles & 1 << 24) OFFER("amx", 1, BY_MATRICES(), fc_may_use_tiles);
#endif
        /* Intel's cores take at least twice as long for this instruction as for float32's. */
        OFFER("avx512_bf16", !__builtin_cpu_is("intel"), BY_VECTORS());
    }
#elif defined FC_HAS_ARM
    enum { HAS_BF16 = 1 << 14, TELLS_ITS_MAKER = 1 << 11, APPLE = 0x61 };
    uint64_t identity = 0;
    if (getauxval(AT_HWCAP) & TELLS_ITS_MAKER) __asm__ volatile("mrs %0, midr_el1" : "=r"(identity));
    /* Apple's cores have the instruction, but no wider unit behind it. */
    if (getauxval(AT_HWCAP2) & HAS_BF16)
        OFFER("neon_bf16", (identity >> 24 & 255) != APPLE, 3, 2, FC_ARM_ROWS, FC_ARM_PANEL, fc_pack_on_arm,
              fc_multiply_on_arm);
#endif
    OFFER("amx_model", 0, BY_MATRICES(_in_model));
    OFFER("avx512_model", 0, BY_VECTORS(_in_model));
#undef OFFER
#undef BY_MATRICES
#undef BY_VECTORS
    return count;
}
