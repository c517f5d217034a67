/* Flushing denormal numbers to zero, for one thread and for a while. */
#include <stdint.h>

#if defined __x86_64__
#include <xmmintrin.h>
static const uint64_t FC_FLUSH_BITS = 0x8040; /* flush-to-zero and denormals-are-zero */
static inline uint64_t fc_float_mode(void) { return _mm_getcsr(); }
static inline void fc_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined __aarch64__
static const uint64_t FC_FLUSH_BITS = 1 << 24;
static inline uint64_t fc_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void fc_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
static const uint64_t FC_FLUSH_BITS = 0;
static inline uint64_t fc_float_mode(void) { return 0; }
static inline void fc_set_float_mode(uint64_t mode) { (void)mode; }
#endif

/* Returns the mode to restore. */
static inline uint64_t fc_flush_denormals(void) {
    uint64_t mode = fc_float_mode();
    fc_set_float_mode(mode | FC_FLUSH_BITS);
    return mode;
}
