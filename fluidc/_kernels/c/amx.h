/* Getting Intel's matrix unit ready. It has eight tiles, each of 16 lines of 64 bytes. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux makes a process ask, as the tiles enlarge its signal frames. So we ask only when needed. */
static int fc_may_use_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static atomic_int answer;
    if (!answer) answer = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? -1 : 1;
    return answer > 0;
}

typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t line_bytes[16];
    uint8_t lines[16];
} fc_tile_shapes;

static const fc_tile_shapes fc_whole_tiles = {
    1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

/* Loading the shapes takes as long as a small product, so a thread keeps them. It looks each time,
   since another library may have changed them. */
static inline void fc_shape_tiles(void) {
    fc_tile_shapes loaded;
    __asm__ volatile("sttilecfg %0" : "=m"(loaded));
    if (memcmp(&loaded, &fc_whole_tiles, sizeof loaded))
        __asm__ volatile("ldtilecfg %0" ::"m"(fc_whole_tiles));
}
