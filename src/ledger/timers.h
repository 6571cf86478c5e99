/* Deadlines in a binary heap. Equal deadlines come out in the order in which they were set. */
#pragma once

#include "base/bytes.h"

/* Embedded in its owner. A zeroed timer is not set. */
typedef struct {
    int64_t at;
    uint64_t order;
    size_t place; /* in the heap, from 1 */
} timer;

/* A zeroed struct is an empty queue. */
typedef struct {
    timer **heap;
    size_t count, capacity;
    uint64_t orders;
} timer_queue;

/* False if memory ran out, which moving a timer that is already set never does. */
bool timer_set(timer_queue *queue, timer *t, int64_t at);
void timer_cancel(timer_queue *queue, timer *t);
void timers_free(timer_queue *queue);

static inline timer *timers_first(const timer_queue *queue) {
    return queue->count ? queue->heap[0] : NULL;
}
