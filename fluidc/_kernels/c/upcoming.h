/* Fetching what a loop needs next while a product computes. */
#include "kernels.h"

/* The stream of which a tile should fetch up to `lines`, or an empty one. Short streams are fetched
   here and now. */
static inline fc_stream fc_take_upcoming(fc_upcoming *upcoming, ptrdiff_t lines) {
    enum { LINES_AT_ONCE = 16 };
    for (ptrdiff_t left = LINES_AT_ONCE; upcoming && upcoming->next < upcoming->end;) {
        const fc_stream stream = *upcoming->next;
        if (stream.lines > LINES_AT_ONCE) {
            upcoming->next->data += lines * stream.stride;
            upcoming->next->lines -= lines;
            return stream;
        }
        if (stream.lines > left) break;
        for (ptrdiff_t i = 0; i < stream.lines; i++, left--)
            __builtin_prefetch(stream.data + i * stream.stride, 0, 2);
        upcoming->next++;
    }
    return (fc_stream){NULL};
}
