/* Who gets which job. */
#include "ledger/state.h"

/* A pass looks at every actor, so large fleets get one for many events. */
#define ACTORS_PER_MILLISECOND 100

void schedule_soon(ledger *l) {
    int64_t gap = (int64_t)l->actor_count / ACTORS_PER_MILLISECOND;
    l->schedule_due = earlier(l->schedule_due, later(l->now, l->scheduled_at + gap));
}

static bool can_take(ledger *l, const actor *a, const batch *b) {
    if (!actor_is_able(a) || a->silent || a->report.active.version < b->row.min_version)
        return false;
    if (a->resting_until > l->now) {
        l->schedule_due = earlier(l->schedule_due, a->resting_until);
        return false;
    }
    return actor_load(a) < (a->strikes > 1 ? 1 : a->report.capacity);
}

void schedule_if_due(ledger *l) {
    if (l->schedule_due > l->now)
        return;
    l->scheduled_at = l->now;
    l->schedule_due = LEDGER_NEVER;
    actors_forget_absent(l);
    for (size_t i = 0; i < l->batch_count; i++) {
        batch *b = l->batches[i];
        for (uint32_t before = 0; b->queue.count && b->queue.count != before;) {
            before = b->queue.count;
            for (size_t k = 0; k < l->actor_count && b->queue.first; k++)
                if (can_take(l, l->actors[k], b))
                    lease_grant(l, b->queue.first, l->actors[k]);
        }
    }
}
