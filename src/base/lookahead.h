/* Asks for a block's weights before they are needed.
 *
 * A core can have only so many reads of memory under way. Left alone, a scan waits for memory, and
 * the work on its changes then leaves memory idle. So every loop fetches a little as it goes, and
 * the scan fetches only what they have left. A line takes about 5 ns, or 15 cycles, to come, and
 * each loop asks for about as many as come while it runs. */
#pragma once

#include "base/bytes.h"

#define LINE_BYTES ((size_t)64)
#define FETCH_AHEAD_BYTES 2048

/* Lines that came sooner could leave the cache again before they are used. */
#define LONGEST_LEAD_BYTES (128 * KIB)

/* Offsets are in bytes. All zeros fetches nothing. */
typedef struct {
    const uint8_t *base, *next; /* the same, unless two versions are compared */
    size_t size;
    size_t at, end; /* what may be fetched now */
} lookahead;

static inline lookahead lookahead_start(const uint8_t *base, const uint8_t *next, size_t size) {
    return (lookahead){base, next, size, 0, min_u64(size, 2 * LONGEST_LEAD_BYTES)};
}

/* An address past the end of the weights does no harm, but C has no such pointer. */
ALWAYS_INLINE void fetch_lines(const uint8_t *start, size_t offset, size_t lines) {
    for (size_t line = 0; line < lines; line++)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((const void *)((uintptr_t)start + offset + line * LINE_BYTES));
}

/* Fetches `lines` of the base, and as many of the next version if `both`. */
ALWAYS_INLINE void lookahead_fetch(lookahead *ahead, size_t lines, bool both) {
    if (ahead->at >= ahead->end)
        return;
    fetch_lines(ahead->base, ahead->at, lines);
    if (both)
        fetch_lines(ahead->next, ahead->at, lines);
    ahead->at += lines * LINE_BYTES;
}

/* A scan's part: it moves `step` bytes for each group of 64 elements. */
typedef struct {
    const uint8_t *base, *next;
    size_t at, step;
} scan_pace;

/* For a scan that ends ahead of its tile, and never at under a quarter of its own speed. */
ALWAYS_INLINE scan_pace lookahead_pace(lookahead *ahead, const uint8_t *tile, size_t groups,
                                       unsigned width) {
    const size_t start = (size_t)(tile - ahead->base), size = groups * LINE_BYTES * width;
    ahead->end = min_u64(ahead->size, start + LONGEST_LEAD_BYTES);
    const size_t at = max_u64(ahead->at, start + FETCH_AHEAD_BYTES);
    const size_t wanted =
        max_u64(start + size + FETCH_AHEAD_BYTES, min_u64(at + size / 4, ahead->end));
    ahead->at = max_u64(at, wanted);
    return (scan_pace){ahead->base, ahead->next, at, (ahead->at - at) / max_u64(groups, 1)};
}

ALWAYS_INLINE void pace_fetch(scan_pace *scan, unsigned width, bool both) {
    fetch_lines(scan->base, scan->at, width);
    if (both)
        fetch_lines(scan->next, scan->at, width);
    scan->at += scan->step;
}
