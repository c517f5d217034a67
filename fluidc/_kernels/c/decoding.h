/* Row kernels that choose and look up. Ids and positions are whole numbers, held as reals. */

/* 1 if operand 2 is, or if any element of the line is not in [s0, s1). */
LINE_KERNEL(outside, 3, int found = *line[2] != 0;
            for (ptrdiff_t j = 0; j < cols; j++) {
                const real x = line[1][j * view[1].step];
                found |= !(x >= s0 && x < s1);
            }
            *line[0] = found;)

/* Line number `id` of operand 1, which has s0 lines. Zeros if it has no such line, or for id s1. */
LINE_KERNEL(take, 3, const real id = *line[2];
            if (id >= 0 && id < s0 && id != s1)
                memcpy(line[0], line[1] + (ptrdiff_t)id * cols, cols * sizeof(real));
            else memset(line[0], 0, cols * sizeof(real));)

/* The same of a table of 8-bit integers. */
LINE_KERNEL(take_codes, 3, const real id = *line[2];
            if (id >= 0 && id < s0 && id != s1) {
                const int8_t *codes = (const int8_t *)line[1] + (ptrdiff_t)id * cols;
                EACH_VECTOR(OUT(0, LANEWISE(i < n ? codes[j + i] : 0)))
            } else memset(line[0], 0, cols * sizeof(real));)

enum { SCANNED = 8 * LANES };

/* The start of the first block from `start` on with an `x * factor + offset` that is NaN or above
   `bound`; `count` if there is none. */
INLINE ptrdiff_t block_above(const real *x, ptrdiff_t start, ptrdiff_t count, real factor,
                             real offset, real bound) {
    for (; start + SCANNED <= count; start += SCANNED) {
        bits below = (bits)(ZERO == ZERO);
        UNROLL for (int v = 0; v < SCANNED; v += LANES)
            below &= (bits)(load(x + start + v, LANES) * factor + offset <= bound);
        if (sum_of(choose(below, ZERO, splat(1))) != 0) break;
    }
    return start;
}

/* NaN ranks first, so that it shows in the result. */
INLINE int outranks(real score, real other) {
    return score > other || (score != score && other == other);
}

/* The position of the first largest `x * s0`, where s0 is 1 or -1. */
LINE_KERNEL(first_best, 2, const real *x = line[1]; real best = x[0] * s0; ptrdiff_t found = 0;
            for (ptrdiff_t j = 0; (j = block_above(x, j, cols, s0, 0, best)) < cols;)
                for (const ptrdiff_t stop = MIN(j + SCANNED, cols); j < stop; j++)
                    if (outranks(x[j] * s0, best)) best = x[j] * s0, found = j;
            *line[0] = found;)

/* How many of a line's running sums, without the last, are at most a draw. Operand 2 holds the
   draws, as doubles. */
LINE_KERNEL(sample, 3, double draw, total = 0; ptrdiff_t passed = 0;
            memcpy(&draw, line[2], sizeof draw);
            for (ptrdiff_t j = 0; j < cols - 1; j++) passed += (total += line[1][j]) <= draw;
            *line[0] = passed;)

/* The best continuations so far, best first. Of equals, the earlier one wins. */
typedef struct {
    real *scores, *tokens, *parents;
    ptrdiff_t kept, most;
} ranking;

INLINE void enter(ranking *r, real score, ptrdiff_t token, ptrdiff_t parent) {
    if (r->kept == r->most && !outranks(score, r->scores[r->most - 1])) return;
    ptrdiff_t k = r->kept < r->most ? r->kept++ : r->most - 1;
    for (; k && outranks(score, r->scores[k - 1]); k--)
        r->scores[k] = r->scores[k - 1], r->tokens[k] = r->tokens[k - 1],
        r->parents[k] = r->parents[k - 1];
    r->scores[k] = score, r->tokens[k] = token, r->parents[k] = parent;
}

/* (totals, tokens, parents) from (log-probabilities, totals, finished), with a line for each beam.
   A finished beam repeats the token s0 at no cost, and any other at the cost s1. Its
   log-probabilities are not read. */
static void choose_beams_kernel(const fc_call *call) {
    const ptrdiff_t beams = call->line_count, words = call->cols, end = call->scalars[0];
    for (ptrdiff_t row = 0; row < call->rows; row++) {
        real *at[6];
        for (int k = 0; k < 6; k++)
            at[k] = (real *)(call->operands[k].data + row * call->operands[k].row);
        ranking best = {at[0], at[1], at[2], 0, beams};
        for (ptrdiff_t beam = 0; beam < beams; beam++) {
            const real *x = at[3] + beam * words, total = at[4][beam];
            if (at[5][beam] != 0) {
                for (ptrdiff_t j = 0; j < words; j = j >= beams && j < end ? end : j + 1) {
                    enter(&best, j == end ? total : total + (real)call->scalars[1], j, beam);
                    if (j >= beams && j >= end) break;
                }
                continue;
            }
            for (ptrdiff_t j = 0; j < words;) {
                if (best.kept == beams) j = block_above(x, j, words, 1, total, at[0][beams - 1]);
                for (const ptrdiff_t stop = MIN(j + SCANNED, words); j < stop; j++)
                    enter(&best, total + x[j], j, beam);
            }
        }
    }
}
