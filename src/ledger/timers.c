#include "ledger/timers.h"

#include <stdlib.h>

static bool before(const timer *a, const timer *b) {
    return a->at != b->at ? a->at < b->at : a->order < b->order;
}

static void put(timer_queue *queue, size_t place, timer *t) {
    queue->heap[place - 1] = t;
    t->place = place;
}

/* Moves `t` up or down the heap to where it belongs, starting from the vacant `place`. */
static void sift(timer_queue *queue, size_t place, timer *t) {
    for (; place > 1 && before(t, queue->heap[place / 2 - 1]); place /= 2)
        put(queue, place, queue->heap[place / 2 - 1]);
    for (size_t child; (child = 2 * place) <= queue->count; place = child) {
        if (child < queue->count && before(queue->heap[child], queue->heap[child - 1]))
            child++;
        if (!before(queue->heap[child - 1], t))
            break;
        put(queue, place, queue->heap[child - 1]);
    }
    put(queue, place, t);
}

bool timer_set(timer_queue *queue, timer *t, int64_t at) {
    if (!t->place) {
        if (!ARRAY_RESERVE(queue->heap, queue->capacity, queue->count))
            return false;
        t->place = ++queue->count;
    }
    t->at = at;
    t->order = queue->orders++;
    sift(queue, t->place, t);
    return true;
}

void timer_cancel(timer_queue *queue, timer *t) {
    if (!t->place)
        return;
    timer *last = queue->heap[--queue->count];
    if (last != t)
        sift(queue, t->place, last);
    t->place = 0;
}

void timers_free(timer_queue *queue) {
    free(queue->heap);
    *queue = (timer_queue){0};
}
