#include "hub/jobs/faults.h"

#include <stdarg.h>
#include <stdio.h>

void faults_open(fault_log *f, const roster *r, const logger *log) {
    f->roster = r;
    f->log = log;
}

static void notify(const peer *p, const message *notice) {
    if (p && (conn_features(p->control) & FEATURE_REFUSAL))
        peer_send(p, notice);
}

/* `actor` may be NULL. */
PRINTF_LIKE(3)
static void announce(const fault_log *f, const peer *actor, const char *format, ...) {
    char line[2 * sizeof(spw_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    spw_error fitted;
    error_set(&fitted, SPW_REFUSED, "%s", line);
    message m = {.type = MSG_NOTICE};
    memcpy(m.notice, fitted.message, sizeof m.notice);
    log_line(f->log, "%s", m.notice);
    notify(f->roster->publisher, &m);
    notify(actor, &m);
}

void faults_on_join_or_leave(fault_log *f, const peer *actor) {
    f->of_peer[actor->slot] = (struct actor_faults){0};
    f->fleet_has_changed = true;
}

void faults_note(fault_log *f, const peer *actor, const char *what) {
    snprintf(f->of_peer[actor->slot].last, sizeof f->of_peer->last, "%s", what);
}

void faults_on_failure(fault_log *f, const peer *actor, const char *what, const ledger *l) {
    struct actor_faults *own = &f->of_peer[actor->slot];
    ledger_actor_view view = {0};
    ledger_find_actor(l, actor->hello.client, &view);
    faults_note(f, actor, what);
    if (view.is_failing && !own->told_failing)
        announce(f, NULL, "actor %s is rested, since its jobs keep failing: %s", actor->hello.name,
                 what);
    own->told_failing = view.is_failing;
}

void faults_on_suspension(fault_log *f, const peer *actor, ledger_cause cause) {
    struct actor_faults *own = &f->of_peer[actor->slot];
    own->hoarded = cause != LEDGER_CAUSE_REFUSED;
    if (own->hoarded)
        announce(f, actor, "actor %s is suspended, since it ends no jobs: they go to others",
                 actor->hello.name);
    else
        announce(f, actor, "actor %s is suspended, since the trainer refused a result: %s",
                 actor->hello.name, own->last);
}

static const char *task_name(const char *name) {
    return *name ? name : "(none)";
}

void faults_review_tasks(fault_log *f, const ledger *l) {
    const ledger_run_row *run = ledger_run(l);
    if (!run->trainer || (!f->fleet_has_changed && f->reviewed_epoch == run->epoch))
        return;
    const bool was_told = f->has_mixed_tasks && f->reviewed_epoch == run->epoch;
    f->fleet_has_changed = f->has_mixed_tasks = false;
    f->reviewed_epoch = run->epoch;
    const peer *first = NULL;
    const char *first_task = "";
    for (size_t i = 0; i < f->roster->count && !f->has_mixed_tasks; i++) {
        const peer *p = f->roster->peers[i];
        ledger_actor_view view;
        if (!ledger_find_actor(l, p->hello.client, &view) || !view.connected)
            continue;
        if (!view.runs_the_task && f->of_peer[p->slot].task_told_in != run->epoch) {
            f->of_peer[p->slot].task_told_in = run->epoch;
            announce(f, p, "actor %s gets no jobs: its task is %s, and the trainer's is %s",
                     p->hello.name, task_name(view.task), run->options.task);
        }
        /* An actor of the first release cannot say what it runs. */
        if (run->options.task[0] || !(conn_features(p->control) & FEATURE_TASKS))
            continue;
        if (!first) {
            first = p;
            first_task = view.task;
        }
        f->has_mixed_tasks = strcmp(view.task, first_task) != 0;
        if (f->has_mixed_tasks && !was_told)
            announce(f, NULL,
                     "the actors run different tasks, and all get jobs: %s runs %s, and %s runs "
                     "%s. Give the trainer a task",
                     first->hello.name, task_name(first_task), p->hello.name, task_name(view.task));
    }
}

static json_t *fault(const char *reason, json_t *why) {
    return json_pack("{s:s,s:o}", "reason", reason, "why", why);
}

json_t *faults_describe(const fault_log *f, const peer *actor, const ledger *l) {
    const struct actor_faults *own = &f->of_peer[actor->slot];
    const ledger_options *options = &ledger_run(l)->options;
    ledger_actor_view view;
    if (!ledger_find_actor(l, actor->hello.client, &view) || !view.connected)
        return json_null();
    if (!view.runs_the_task)
        return fault("other-task", json_sprintf("its task is %s, and the trainer's is %s",
                                                task_name(view.task), options->task));
    if (view.suspended && own->hoarded)
        return fault("hoarding", json_string("it is suspended, since it held jobs and ended none"));
    if (view.suspended)
        return fault(
            "refused",
            json_sprintf("it is suspended, since the trainer refused a result: %s", own->last));
    if (view.is_failing)
        return fault("failing", json_sprintf("its jobs keep failing: %s",
                                             *own->last ? own->last : "their leases run out"));
    const int64_t stalled_ms = ledger_stalled_ms(l, actor->hello.client);
    if (stalled_ms)
        return fault("no-results", json_sprintf("it has ended no job for %d s, with %u running",
                                                (int)(stalled_ms / 1000), view.started));
    return json_null();
}
