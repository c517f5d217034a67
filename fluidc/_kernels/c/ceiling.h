/* Nothing but multiply-adds on registers: the most arithmetic that a core can do. */

/* Enough independent sums to keep every unit busy, and few enough to stay in registers. */
#ifdef __aarch64__
enum { CEILING_CHAINS = 24 };
#else
enum { CEILING_CHAINS = 12 };
#endif

/* Adds `step` to every lane of several vectors, `rounds` times, and returns all that was added.
   `factor` is 1, which the compiler must not know. */
static double multiply_adds(ptrdiff_t rounds, double factor, double step) {
    const vec by = splat(factor), plus = splat(step);
    vec chains[CEILING_CHAINS];
    /* Chains that started equal would be merged into one. */
    UNROLL for (int c = 0; c < CEILING_CHAINS; c++) chains[c] = splat(c);
    for (ptrdiff_t round = 0; round < rounds; round++) {
        UNROLL for (int c = 0; c < CEILING_CHAINS; c++) chains[c] = chains[c] * by + plus;
    }
    vec gained = {0};
    UNROLL for (int c = 0; c < CEILING_CHAINS; c++) gained += chains[c] - splat(c);
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += gained[lane];
    return total;
}
