/* A run as lines of text, for reading after a check has failed. */
#include "sim/world.h"

#include <inttypes.h>

static void trace_event(const world *w, const ledger_event *e, ledger_verdict verdict) {
    static const char *const names[] = {"tick",     "version", "open",  "submit",     "release",
                                        "join",     "report",  "drain", "disconnect", "leave",
                                        "progress", "fail",    "result"};
    const logger *log = &w->scenario->trace;
    const char *name = names[e->kind];
    if (e->kind == LEDGER_TICK || e->kind == LEDGER_OPEN)
        log_line(log, "%8" PRId64 " %s", w->now, name);
    else if (e->kind == LEDGER_VERSION)
        log_line(log, "%8" PRId64 " version %" PRIu64, w->now, e->weights.version);
    else if (e->kind == LEDGER_SUBMIT || e->kind == LEDGER_RELEASE)
        log_line(log, "%8" PRId64 " %s batch %" PRIu64 " in epoch %" PRIu64, w->now, name, e->batch,
                 e->epoch);
    else if (e->kind == LEDGER_JOIN || e->kind == LEDGER_REPORT)
        log_line(log, "%8" PRId64 " actor %" PRIu64 ": %s, active %" PRId64 ", staged %" PRId64,
                 w->now, e->actor, name, (int64_t)e->report.active.version,
                 (int64_t)e->report.staged);
    else if (e->kind == LEDGER_RESULT)
        log_line(log,
                 "%8" PRId64 " actor %" PRIu64 ": result %" PRIu64 " from version %" PRIu64 ", %s",
                 w->now, e->actor, e->lease, e->used[0].version, ledger_verdict_name(verdict));
    else if (e->lease)
        log_line(log, "%8" PRId64 " actor %" PRIu64 ": %s %" PRIu64, w->now, e->actor, name,
                 e->lease);
    else
        log_line(log, "%8" PRId64 " actor %" PRIu64 ": %s", w->now, e->actor, name);
}

void trace_step(const world *w, const ledger_event *event, const ledger_outcome *outcome) {
    static const char *const states[] = {"waiting", "leased", "done", "dropped"};
    const logger *log = &w->scenario->trace;
    if (!log->write || (event->kind == LEDGER_TICK && !outcome->count))
        return;
    trace_event(w, event, outcome->verdict);
    for (size_t i = 0; i < outcome->count; i++) {
        const ledger_action *action = &outcome->actions[i];
        const ledger_job_row *job = &action->job;
        if (action->kind == LEDGER_SAVE_JOB)
            log_line(log,
                     "           job %" PRIu64 ".%" PRIu32 " %s: lease %" PRIu64 ", actor %" PRIu64
                     ", attempts %" PRIu32,
                     job->batch, job->index, states[job->state], job->lease, job->actor,
                     job->attempts);
        else if (action->kind == LEDGER_REVOKE)
            log_line(log, "           revoke %" PRIu64 ": %s", job->lease,
                     ledger_cause_name(action->cause));
    }
}

void trace_incident(const world *w, const sim_incident *incident, const char *phase) {
    static const char *const names[] = {"crash",     "preemption", "drain",         "pause",
                                        "partition", "slowdown",   "broken engine", "corruption",
                                        "reversion", "hub crash",  "trainer crash"};
    const logger *log = &w->scenario->trace;
    if (incident->kind >= SIM_HUB_CRASH)
        log_line(log, "%8" PRId64 " -- %s %s", w->now, names[incident->kind], phase);
    else
        log_line(log, "%8" PRId64 " -- %s of host %" PRIu32 " (actor %" PRIu64 ") %s", w->now,
                 names[incident->kind], incident->host, w->hosts[incident->host].id, phase);
}
