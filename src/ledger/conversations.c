/* A conversation's next turn goes to the actor that ran its last, whose engine has its prefix
 * cached. It never waits for that actor while another could start it. */
#include "ledger/state.h"

#include <math.h>
#include <stdlib.h>

/* How far into a queue an actor looks for its own conversations. */
#define LOOK_AHEAD 256

struct home {
    uint64_t conversation, actor;
};

void conversations_note_grant(ledger *l, const job *j) {
    conversations *c = &l->conversations;
    if (!j->conversation)
        return;
    struct home *home = map_get(&c->homes, j->conversation);
    if (!home) {
        if (!c->ring && !(c->ring = calloc(LEDGER_KEPT_CONVERSATIONS, sizeof *c->ring))) {
            l->out_of_memory = true;
            return;
        }
        home = &c->ring[c->count++ % LEDGER_KEPT_CONVERSATIONS];
        map_remove(&c->homes, home->conversation);
        l->out_of_memory |= !map_put(&c->homes, j->conversation, home);
    }
    *home = (struct home){j->conversation, j->row.actor};
}

void conversations_free(conversations *c) {
    map_free(&c->homes);
    free(c->ring);
}

static bool can_run(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && actor_has(a, b->row.min_version) && !actor_has_faults(a);
}

/* The least backlog of an actor with a free slot, or infinity. */
static double least_backlog_ms(const ledger *l, const batch *b, pace fleet) {
    double least = INFINITY;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (can_run(l, a, b) && actor_load(a) < actor_slots(l, a))
            least = fmin(least, estimate_forecast(l, a, b->row.min_version, fleet).base_ms);
    }
    return least;
}

void conversations_send_home(ledger *l, batch *b, pace fleet) {
    const double least_ms = least_backlog_ms(l, b, fleet);
    job *j = b->queue.first;
    for (uint32_t seen = 0; j && seen < LOOK_AHEAD; seen++) {
        job *next = j->next;
        const struct home *home = map_get(&l->conversations.homes, j->conversation);
        actor *a = home && !j->row.attempts ? map_get(&l->actors_by_id, home->actor) : NULL;
        if (a && can_run(l, a, b) &&
            actor_load(a) < actor_slots(l, a) + (isinf(least_ms) ? actor_spare_grants(a) : 0) &&
            trust_room(l, a, b) > 0 &&
            estimate_forecast(l, a, b->row.min_version, fleet).base_ms <=
                least_ms + fleet.duration_ms)
            lease_grant(l, j, a);
        j = next;
    }
}
