/* Decides when a scheduling pass runs. */
#include "ledger/state.h"

/* A pass visits every actor, so in a large fleet one pass is shared by many events. */
#define ACTORS_PER_MILLISECOND 100

void schedule_by(ledger *l, int64_t at) {
    l->schedule_due = earlier(l->schedule_due, at);
}

void schedule_soon(ledger *l) {
    int64_t gap = (int64_t)l->actor_count / ACTORS_PER_MILLISECOND;
    schedule_by(l, later(l->now, l->scheduled_at + gap));
}

bool schedule_counts_on(const ledger *l, const actor *a) {
    return actor_is_able(a) && !a->silent && a->resting_until <= l->now && trust_allows_grant(l, a);
}

void schedule_if_due(ledger *l) {
    if (l->schedule_due > l->now)
        return;
    l->scheduled_at = l->now;
    l->schedule_due = LEDGER_NEVER;
    trust_review(l);
    actors_forget_absent(l);
    for (size_t i = 0; i < l->actor_count; i++)
        if (l->actors[i]->resting_until > l->now)
            schedule_by(l, l->actors[i]->resting_until);
    if (l->run.options.policy == LEDGER_POLICY_DEFAULT)
        policy_schedule(l);
    else
        baselines_schedule(l);
    usage_review(l);
}
