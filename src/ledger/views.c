/* Read-only views of the ledger, for status reports. */
#include "ledger/state.h"

ledger_view ledger_describe(const ledger *l) {
    ledger_view view = {.run = l->run,
                        .head = l->head,
                        .batches = l->batch_count,
                        .jobs = l->job_count,
                        .actors = l->actor_count,
                        .payload_bytes = l->payload_bytes,
                        .lease_ms = lease_length(l),
                        .accepted_tokens = l->accepted_tokens,
                        .wasted_tokens = l->wasted_tokens};
    for (size_t i = 0; i < l->actor_count; i++)
        view.able_actors += actor_is_able(l->actors[i]);
    memcpy(view.verdicts, l->verdicts, sizeof view.verdicts);
    memcpy(view.lost_leases, l->lost_leases, sizeof view.lost_leases);
    return view;
}

const ledger_run_row *ledger_run(const ledger *l) {
    return &l->run;
}

void ledger_usage(const ledger *l, double engine_ms[LEDGER_USE_COUNT]) {
    usage_so_far(l, engine_ms);
}

static bool describe_batch(const batch *b, ledger_batch_view *out) {
    if (!b)
        return false;
    *out =
        (ledger_batch_view){.row = b->row, .jobs = (uint32_t)b->count, .is_single = b->is_single};
    memcpy(out->in_state, b->in_state, sizeof out->in_state);
    return true;
}

bool ledger_batch_at(const ledger *l, size_t position, ledger_batch_view *out) {
    return position < l->batch_count && describe_batch(l->batches[position], out);
}

bool ledger_find_batch(const ledger *l, uint64_t number, ledger_batch_view *out) {
    return describe_batch(batch_find(l, number), out);
}

bool ledger_find_job(const ledger *l, uint64_t number, uint32_t index, ledger_job_row *out) {
    const batch *b = batch_find(l, number);
    if (!b || index >= b->count)
        return false;
    *out = b->jobs[index]->row;
    return true;
}

bool ledger_find_lease(const ledger *l, uint64_t holder, uint64_t lease, ledger_job_row *out) {
    const job *j = map_get(&l->jobs_by_lease, lease);
    if (!j || !j->holder || j->holder->id != holder)
        return false;
    *out = j->row;
    return true;
}

bool ledger_find_actor(const ledger *l, uint64_t id, ledger_actor_view *out) {
    const actor *a = map_get(&l->actors_by_id, id);
    if (!a)
        return false;
    *out = (ledger_actor_view){.id = a->id,
                               .report = a->report,
                               .connected = a->connected,
                               .draining = a->draining,
                               .resting = a->silent || a->resting_until > l->now ||
                                          actor_is_suspended(l, a),
                               .task = a->task,
                               .runs_the_task = a->runs_the_task,
                               .is_failing = a->strikes > 1,
                               .suspended = actor_is_suspended(l, a),
                               .leases = actor_load(a),
                               .started = a->running.count,
                               .tokens_per_second = 1000 * actor_rate(a)};
    memcpy(out->verdicts, a->verdicts, sizeof out->verdicts);
    return true;
}

#define NAME_OF(names, value) ((unsigned)(value) < COUNT_OF(names) ? (names)[value] : "unknown")

const char *ledger_policy_name(ledger_policy policy) {
    static const char *const names[] = {"default", "paper", "paper-code", "even"};
    return NAME_OF(names, policy);
}

const char *ledger_cause_name(ledger_cause cause) {
    static const char *const names[] = {"none",    "failed",   "expired", "deadline",
                                        "refused", "returned", "moved",   "discarded"};
    return NAME_OF(names, cause);
}

const char *ledger_verdict_name(ledger_verdict verdict) {
    static const char *const names[] = {"none",         "accepted",       "repeated",
                                        "no-lease",     "stale-version",  "unknown-version",
                                        "wrong-digest", "mixed-versions", "refused-by-trainer"};
    return NAME_OF(names, verdict);
}

int64_t ledger_stalled_ms(const ledger *l, uint64_t id) {
    const actor *a = map_get(&l->actors_by_id, id);
    const int64_t ms = a ? trust_unproductive_ms(l, a) : 0;
    return ms > later(lease_length(l), 2 * estimate_longest_ms(l)) ? ms : 0;
}
