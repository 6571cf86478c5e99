#include "sim_trace.h"

#include <inttypes.h>

static logger trace;

static void trace_event(int64_t now, const ledger_event *e, ledger_verdict verdict) {
    static const char *const names[] = {
        "tick",     "version",  "open",      "submit", "release",    "refuse",
        "forget",   "join",     "report",    "drain",  "disconnect", "leave",
        "progress", "transfer", "hand back", "fail",   "result"};
    _Static_assert(sizeof names / sizeof *names == LEDGER_RESULT + 1, "each kind has a name");
    const char *name = names[e->kind];
    if (e->kind == LEDGER_TICK || e->kind == LEDGER_OPEN)
        log_line(&trace, "%8" PRId64 " %s", now, name);
    else if (e->kind == LEDGER_VERSION)
        log_line(&trace, "%8" PRId64 " version %" PRIu64, now, e->weights.version);
    else if (e->kind == LEDGER_SUBMIT || e->kind == LEDGER_RELEASE || e->kind == LEDGER_REFUSE ||
             e->kind == LEDGER_FORGET)
        log_line(&trace, "%8" PRId64 " %s batch %" PRIu64 " in epoch %" PRIu64, now, name, e->batch,
                 e->epoch);
    else if (e->kind == LEDGER_JOIN || e->kind == LEDGER_REPORT)
        log_line(&trace, "%8" PRId64 " actor %" PRIu64 ": %s, active %" PRId64 ", staged %" PRId64,
                 now, e->actor, name, (int64_t)e->report.active.version, (int64_t)e->report.staged);
    else if (e->kind == LEDGER_RESULT)
        log_line(&trace,
                 "%8" PRId64 " actor %" PRIu64 ": result %" PRIu64 " from version %" PRIu64 ", %s",
                 now, e->actor, e->lease, e->used[0].version, ledger_verdict_name(verdict));
    else if (e->lease)
        log_line(&trace, "%8" PRId64 " actor %" PRIu64 ": %s %" PRIu64, now, e->actor, name,
                 e->lease);
    else
        log_line(&trace, "%8" PRId64 " actor %" PRIu64 ": %s", now, e->actor, name);
}

static void trace_step(int64_t now, const ledger_event *event, const ledger_outcome *outcome) {
    static const char *const states[] = {"waiting", "leased", "done", "dropped"};
    if (event->kind == LEDGER_TICK && !outcome->count)
        return;
    trace_event(now, event, outcome->verdict);
    for (size_t i = 0; i < outcome->count; i++) {
        const ledger_action *action = &outcome->actions[i];
        const ledger_job_row *job = &action->job;
        if (action->kind == LEDGER_SAVE_JOB)
            log_line(&trace,
                     "           job %" PRIu64 ".%" PRIu32 " %s: lease %" PRIu64 ", actor %" PRIu64
                     ", attempts %" PRIu32,
                     job->batch, job->index, states[job->state], job->lease, job->actor,
                     job->attempts);
        else if (action->kind == LEDGER_REVOKE)
            log_line(&trace, "           revoke %" PRIu64 ": %s", job->lease,
                     ledger_cause_name(action->cause));
        else if (action->kind == LEDGER_RECALL)
            log_line(&trace, "           recall %" PRIu64, job->lease);
        else if (action->kind == LEDGER_SUSPEND)
            log_line(&trace, "           suspend actor %" PRIu64, job->actor);
    }
}

static void trace_incident(const sim_incident *incident, bool begins, uint64_t actor, int64_t now) {
    const char *phase = begins ? "begins" : "ends";
    static const char *const names[] = {"crash",        "preemption", "drain",         "pause",
                                        "partition",    "slowdown",   "broken engine", "corruption",
                                        "reversion",    "garbling",   "hoarding",      "hub crash",
                                        "trainer crash"};
    if (incident->kind >= SIM_HUB_CRASH)
        log_line(&trace, "%8" PRId64 " -- %s %s", now, names[incident->kind], phase);
    else
        log_line(&trace, "%8" PRId64 " -- %s of host %" PRIu32 " (actor %" PRIu64 ") %s", now,
                 names[incident->kind], incident->host, actor, phase);
}

static spw_status step_and_trace(ledger *l, const ledger_event *event, int64_t now,
                                 ledger_outcome *out, spw_error *err) {
    const spw_status status = ledger_step(l, event, now, out, err);
    trace_step(now, event, out);
    return status;
}

void sim_trace_to(sim_scenario *scenario, logger to) {
    trace = to;
    scenario->step = step_and_trace;
    scenario->on_incident = trace_incident;
}
