/* Run-time choice of instruction set. Compiled without any target flags. */
#include "kernels.h"

#define OFFER(isa)                                                              \
    do {                                                                        \
        extern const fc_kernels fc_##isa##_32, fc_##isa##_64;                   \
        variants[count++] = (fc_variant){#isa, &fc_##isa##_32, &fc_##isa##_64}; \
    } while (0)

int fc_usable_variants(fc_variant variants[3]) {
    int count = 0;
#if defined __x86_64__
    /* These built-ins also check that the operating system saves the wide registers. */
    __builtin_cpu_init();
    int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        OFFER(avx512);
    if (has_avx2) OFFER(avx2);
#endif
#if defined __aarch64__
    OFFER(neon);
#else
    OFFER(baseline);
#endif
    return count;
}
