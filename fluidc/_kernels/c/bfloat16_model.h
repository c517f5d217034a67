/* The instructions of bfloat16_x86.h in plain C, after Intel's manual, so that any CPU can test its
   kernels. Each has the name and the arguments of its intrinsic. */
#include <stdlib.h>

#define FC_MODEL static __attribute__((noinline))

typedef union {
    fc_words all;
    fc_floats floats;
    uint32_t pairs[16];
    fc_bfloat16 halves[32];
} fc_register;

static inline float fc_widened(fc_bfloat16 half) {
    const union { uint32_t bits; float real; } wide = {(uint32_t)half << 16};
    return wide.real;
}

FC_MODEL fc_floats fc_model_maskz_loadu_ps(uint16_t mask, const float *from) {
    fc_floats x = {0};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) x[i] = from[i];
    return x;
}

FC_MODEL void fc_model_mask_storeu_ps(float *to, uint16_t mask, fc_floats x) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) to[i] = x[i];
}

FC_MODEL fc_words fc_model_set1_epi32(int32_t pair) {
    fc_register x;
    for (int i = 0; i < 16; i++) x.pairs[i] = pair;
    return x.all;
}

FC_MODEL fc_words fc_model_cvtne2ps_pbh(fc_floats upper, fc_floats lower) {
    const fc_register from[2] = {{.floats = lower}, {.floats = upper}};
    fc_register x;
    for (int i = 0; i < 32; i++) x.halves[i] = fc_nearest_bfloat16(from[i / 16].pairs[i % 16]) >> 16;
    return x.all;
}

FC_MODEL fc_words fc_model_permutexvar_epi16(fc_words order, fc_words from) {
    const fc_register places = {order}, source = {from};
    fc_register x;
    for (int i = 0; i < 32; i++) x.halves[i] = source.halves[places.halves[i] % 32];
    return x.all;
}

FC_MODEL fc_words fc_model_permutex2var_epi32(fc_words first, fc_words order, fc_words second) {
    const fc_register places = {order}, sources[2] = {{first}, {second}};
    fc_register x;
    for (int i = 0; i < 16; i++) x.pairs[i] = sources[places.pairs[i] / 16 % 2].pairs[places.pairs[i] % 16];
    return x.all;
}

FC_MODEL fc_floats fc_model_dpbf16_ps(fc_floats sums, fc_words a, fc_words b) {
    const fc_register x = {a}, y = {b};
    for (int i = 0; i < 16; i++)
        for (int half = 2 * i + 1; half >= 2 * i; half--)
            sums[i] += fc_widened(x.halves[half]) * fc_widened(y.halves[half]);
    return sums;
}

static _Thread_local struct {
    int has_shapes;
    union { float sums[16][16]; fc_bfloat16 halves[16][32]; } tiles[8];
} fc_model_unit;

static void fc_shape_tiles_in_model(void) { fc_model_unit.has_shapes = 1; }

FC_MODEL void fc_model_tile_zero(int tile) {
    if (!fc_model_unit.has_shapes) abort();
    memset(&fc_model_unit.tiles[tile], 0, sizeof fc_model_unit.tiles[tile]);
}

FC_MODEL void fc_model_tile_loadd(int tile, const void *from, ptrdiff_t stride) {
    for (int i = 0; i < 16; i++) memcpy(fc_model_unit.tiles[tile].sums[i], (const char *)from + i * stride, 64);
}

FC_MODEL void fc_model_tile_stored(int tile, void *to, ptrdiff_t stride) {
    for (int i = 0; i < 16; i++) memcpy((char *)to + i * stride, fc_model_unit.tiles[tile].sums[i], 64);
}

FC_MODEL void fc_model_tile_dpbf16ps(int c, int a, int b) {
    __auto_type tiles = fc_model_unit.tiles;
    for (int i = 0; i < 16; i++) {
        /* The two halves of the pairs have sums of their own. */
        float sums[32] = {0};
        for (int p = 0; p < 16; p++)
            for (int j = 0; j < 32; j++)
                sums[j] += fc_widened(tiles[a].halves[i][2 * p + j % 2]) * fc_widened(tiles[b].halves[p][j]);
        for (int j = 0; j < 16; j++) tiles[c].sums[i][j] += sums[2 * j] + sums[2 * j + 1];
    }
}
