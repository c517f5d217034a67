/* The numbers of NumPy's `Generator(PCG64(key)).random`, without the microseconds that making a
   generator takes. Seeded programs depend on each bit of them. */
#include <stddef.h>
#include <stdint.h>

typedef unsigned __int128 fc_wide;

static inline uint32_t fc_hashed(uint32_t word, uint32_t *constant, uint32_t multiplier) {
    word ^= *constant;
    word *= *constant *= multiplier;
    return word ^ (word >> 16);
}

/* As `SeedSequence(key).generate_state(4, uint64)`. */
static inline void fc_expand_key(uint64_t key, uint64_t seeds[4]) {
    uint32_t pool[4] = {key, key >> 32}, constant = 0x43b0d7e5;
    for (int i = 0; i < 4; i++) pool[i] = fc_hashed(pool[i], &constant, 0x931e8875);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (from == to) continue;
            pool[to] = 0xca01f9dd * pool[to] - 0x4973f715 * fc_hashed(pool[from], &constant, 0x931e8875);
            pool[to] ^= pool[to] >> 16;
        }
    constant = 0x8b51f9dd;
    for (int i = 0; i < 4; i++) {
        seeds[i] = fc_hashed(pool[2 * i % 4], &constant, 0x58f38ded);
        seeds[i] |= (uint64_t)fc_hashed(pool[(2 * i + 1) % 4], &constant, 0x58f38ded) << 32;
    }
}

static inline void fc_draw(double *out, ptrdiff_t count, uint64_t key) {
    const fc_wide multiplier = (fc_wide)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645;
    uint64_t seeds[4];
    fc_expand_key(key, seeds);
    const fc_wide increment = ((fc_wide)seeds[2] << 64 | seeds[3]) << 1 | 1;
    fc_wide state = (increment + ((fc_wide)seeds[0] << 64 | seeds[1])) * multiplier + increment;
    for (ptrdiff_t i = 0; i < count; i++) {
        state = state * multiplier + increment;
        const uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
        const unsigned turn = state >> 122;
        out[i] = ((folded >> turn | folded << (-turn & 63)) >> 11) * 0x1p-53;
    }
}
