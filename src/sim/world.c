/* The virtual clock, and a run from start to end. */
#include "sim/world.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Catches a ledger that keeps asking for ticks without letting time pass. */
#define MOST_WAKEUPS_AT_ONCE 10000000
/* Limits events, or a fleet preempted faster than it works would run until the stall limit. */
#define SPARE_WAKEUPS 2000000
#define WAKEUPS_EACH 200 /* per job or actor, per step */

void world_fail(world *w, spw_status status, const char *format, ...) {
    if (w->error.status != SPW_OK)
        return;
    char text[sizeof w->error.message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    error_set(&w->error, status, "seed %" PRIu64 ", at %" PRId64 " ms: %s", w->scenario->seed,
              w->now, text);
}

bool world_allocated(world *w, bool succeeded) {
    if (!succeeded)
        world_fail(w, SPW_NO_MEMORY, "out of memory");
    return succeeded;
}

void wake_after(world *w, wakeup *what, int64_t delay) {
    if (delay == SIM_FOREVER)
        wake_cancel(w, what);
    else
        world_allocated(w, timer_set(&w->wakeups, &what->timer, w->now + delay));
}

void wake_cancel(world *w, wakeup *what) {
    timer_cancel(&w->wakeups, &what->timer);
}

static spw_status check_scenario(const sim_scenario *s, spw_error *err) {
    const sim_workload *work = &s->work;
    if (!work->steps || !work->groups || !work->group_size || work->group_size > SIM_MAX_GROUP ||
        !work->most_tokens || !(work->median_tokens > 0))
        return FAIL(err, SPW_INVALID, "a workload needs steps, tokens, and groups of 1 to %d",
                    SIM_MAX_GROUP);
    if (!s->host_count || s->heartbeat_ms <= 0 || s->stall_ms <= 0 || s->train_ms < 0 ||
        s->activation_ms < 0 || s->commit_ms < 0)
        return FAIL(err, SPW_INVALID, "a scenario needs hosts, a heartbeat and a stall limit");
    for (size_t i = 0; i < s->host_count; i++) {
        const sim_host *h = &s->hosts[i];
        if (!(h->speed > 0 && h->stream_speed > 0) || !h->capacity || !h->bandwidth ||
            h->latency_ms < 0)
            return FAIL(err, SPW_INVALID, "host %zu needs speeds, a capacity and a bandwidth", i);
        if (s->links && (!s->links[i].down || !s->links[i].up))
            return FAIL(err, SPW_INVALID, "the link of host %zu needs a rate each way", i);
    }
    for (size_t i = 0; i < s->incident_count; i++) {
        const sim_incident *incident = &s->incidents[i];
        if (incident->host >= s->host_count || (unsigned)incident->kind >= SIM_INCIDENT_KINDS ||
            (incident->kind == SIM_SLOW && !(incident->factor >= 1)))
            return FAIL(err, SPW_INVALID, "incident %zu has a wrong kind, host or factor", i);
    }
    return SPW_OK;
}

static bool populate(world *w) {
    const sim_scenario *s = w->scenario;
    w->hosts = calloc(s->host_count, sizeof *w->hosts);
    w->steps = calloc(s->work.steps, sizeof *w->steps);
    w->wan.demands = calloc(s->host_count + 1, sizeof *w->wan.demands);
    w->wan.recipients = calloc(s->host_count, sizeof(recipient *));
    if (!w->hosts || !w->steps || !w->wan.demands || !w->wan.recipients || !incidents_open(w))
        return false;
    for (size_t i = 0; i < s->work.steps; i++)
        if (!(w->steps[i].prompts = calloc((size_t)s->work.groups + 1, sizeof(prompt))))
            return false;
    for (size_t i = 0; i < s->host_count; i++)
        w->hosts[i] = (host){.spec = &s->hosts[i],
                             .slowdown = 1,
                             .link = s->links ? &s->links[i] : NULL,
                             .place = s->wan ? &s->wan->places[i] : NULL,
                             .preemption_rng = random_fork((rng){~s->seed}, i)};
    return true;
}

static void free_world(world *w) {
    network_free(w);
    ledger_close(w->hub.ledger);
    for (size_t i = 0; w->hosts && i < w->scenario->host_count; i++)
        free(w->hosts[i].tasks);
    for (size_t i = 0; w->steps && i < w->scenario->work.steps; i++)
        free(w->steps[i].prompts);
    map_free(&w->hosts_by_id);
    map_free(&w->live_leases);
    timers_free(&w->wakeups);
    free(w->hub.pending);
    catalog_free(&w->hub.catalog);
    contents_free(&w->wan.bucket.contents);
    free(w->wan.demands);
    free(w->wan.recipients);
    free(w->hosts);
    free(w->steps);
    free(w->incidents);
    free(w->watched);
    free(w->speeds);
}

static uint64_t most_wakeups(const sim_scenario *s) {
    uint64_t actors_and_jobs = s->host_count + s->work.groups;
    return s->wan ? SPARE_WAKEUPS + WAKEUPS_EACH * actors_and_jobs * s->work.steps : UINT64_MAX;
}

static void run_clock(world *w) {
    uint64_t left = most_wakeups(w->scenario);
    for (size_t at_once = 0; !w->finished && w->error.status == SPW_OK; at_once++) {
        wakeup *next = (wakeup *)timers_first(&w->wakeups);
        if (!next || at_once == MOST_WAKEUPS_AT_ONCE) {
            world_fail(w, SPW_MISMATCH, "the run does not advance: time stands still");
            return;
        }
        if (left-- == 0) {
            world_fail(w, SPW_TIMEOUT, "the run does not advance: it takes too many events");
            return;
        }
        if (next->timer.at > w->now)
            at_once = 0;
        w->now = next->timer.at;
        wake_cancel(w, next);
        next->callback(w, next->owner);
    }
}

static void summarise(world *w) {
    sim_result *result = w->result;
    for (size_t i = 0; i < w->scenario->host_count; i++)
        engine_advance(w, &w->hosts[i]);
    for (size_t i = 0; i < w->scenario->work.steps; i++) {
        const step_record *s = &w->steps[i];
        result->tokens += s->tokens;
        if (result->mean_lengths)
            result->mean_lengths[i] = (double)s->tokens / (double)max_u64(1, s->sequences);
    }
    result->elapsed_ms = w->now;
    result->idle_share = 1 - w->generated_tokens / w->possible_tokens;
    result->draining_share = w->draining_tokens / w->possible_tokens;
    result->wasted_share = (w->generated_tokens - (double)result->tokens) / w->possible_tokens;
    hub_model_tally(w);
    bounds_compute(w);
}

spw_status sim_run(const sim_scenario *scenario, sim_result *result, spw_error *err) {
    TRY(check_scenario(scenario, err));
    *result = (sim_result){.mean_lengths = result->mean_lengths, .wan = result->wan};
    if (scenario->wan)
        *result->wan = (wan_result){0};
    world w = {.scenario = scenario, .result = result, .noise = {scenario->seed}};
    if (populate(&w)) {
        store_model_commit(&w, 0);
        hub_model_start(&w);
        for (size_t i = 0; i < scenario->host_count; i++)
            host_start(&w, &w.hosts[i], 0);
        trainer_model_start(&w);
        run_clock(&w);
        if (w.finished && !w.cut_short) {
            check_all_consumed(&w);
            summarise(&w);
        }
    } else {
        world_allocated(&w, false);
    }
    free_world(&w);
    return w.error.status == SPW_OK ? SPW_OK : error_copy(err, &w.error);
}
