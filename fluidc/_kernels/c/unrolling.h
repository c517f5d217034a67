/* For tiles whose sizes are constants once they are inlined. */
#define FC_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define FC_EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define FC_EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif
#define FC_MIN(a, b) ((a) < (b) ? (a) : (b))
