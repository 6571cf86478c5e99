/* plan: what a fleet and its links would give, in simulation. */
#include "sim/plan.h"
#include "cli/commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define WEEK_SECONDS (7 * 24 * 3600.0)

static json_t *figure(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *timeline_as_json(const wan_result *run) {
    static const char *const phases[WAN_PHASE_COUNT] = {"train", "extract", "fetch",
                                                        "stage", "pause",   "generate"};
    json_t *spans = json_array();
    for (const wan_span *s = run->timeline; s < run->timeline + run->span_count; s++)
        json_array_append_new(spans, json_pack("{s:s,s:f,s:f}", "phase", phases[s->phase],
                                               "start_seconds", (double)s->start_ms / 1000,
                                               "end_seconds", (double)s->end_ms / 1000));
    return spans;
}

static json_t *pace_as_json(const plan_outcome *o) {
    return json_pack("{s:o,s:o,s:o,s:o}", "step_seconds", figure(o->step_seconds),
                     "tokens_per_second", figure(o->tokens_per_second), "tokens_per_usd",
                     figure(o->tokens_per_usd), "capacity_share", figure(o->capacity_share));
}

static json_t *system_as_json(const plan_system *system, const plan_outcome *o) {
    json_t *out = json_pack("{s:s,s:I}", "name", system->name, "delta_bytes",
                            (json_int_t)system->delta_bytes);
    json_object_update_new(out, pace_as_json(o));
    json_object_update_new(out,
                           json_pack("{s:o,s:o}", "uplink_bytes", figure(round(o->uplink_bytes)),
                                     "bucket_usd", figure(o->bucket_usd)));
    json_object_update_new(
        out, json_pack("{s:o,s:o,s:o,s:o}", "join_bytes", figure(round(o->join_bytes)),
                       "egress_usd", figure(o->egress_usd), "usd", figure(o->usd), "steps_per_week",
                       figure(WEEK_SECONDS / o->step_seconds)));
    json_object_update_new(
        out, json_pack("{s:o,s:o,s:o,s:s,s:o,s:o}", "gap", figure(o->gap), "sync_seconds",
                       figure(o->sync_seconds), "egress_bytes", figure(round(o->egress_bytes)),
                       "bottleneck", o->bottleneck, "least_mbit_per_second",
                       figure(o->least_mbit_per_second), "timeline", timeline_as_json(&o->run)));
    return out;
}

static const char *const changed_fields[PLAN_CHANGE_COUNT] = {"max_lag", "in_flight",
                                                              "publish_behind"};

static json_t *advice_as_json(const plan_scenario *p, const plan_report *report) {
    json_t *advice = json_array();
    for (plan_change change = 0; change < PLAN_CHANGE_COUNT; change++) {
        if (!report->helps[change])
            continue;
        const bool is_mean = change == PLAN_MORE_LAG && p->carry_steps;
        json_t *item = json_pack("{s:s,s:s}", "system", p->systems[report->fastest].name, "change",
                                 is_mean ? "mean_lag" : changed_fields[change]);
        json_object_update_new(item, pace_as_json(&report->changed[change]));
        json_array_append_new(advice, item);
    }
    return advice;
}

static json_t *report_as_json(const plan_scenario *p, const plan_report *report) {
    json_t *systems = json_array();
    for (size_t i = 0; i < p->system_count; i++)
        json_array_append_new(systems, system_as_json(&p->systems[i], &report->systems[i]));
    return json_pack("{s:i,s:O,s:o,s:o,s:o}", "format", PLAN_FORMAT, "assumed", p->assumed, "ideal",
                     pace_as_json(&report->ideal), "systems", systems, "advice",
                     advice_as_json(p, report));
}

static void print_cell(int width, int decimals, double value, const char *unit) {
    if (isfinite(value))
        printf(" %*.*f%s", width - (int)strlen(unit), decimals, value, unit);
    else
        printf(" %*s", width, "-");
}

static void print_pace(int width, const char *name, const plan_outcome *o) {
    printf("%-*s", width, name);
    print_cell(10, 1, o->step_seconds, " s");
    print_cell(9, 0, o->tokens_per_second, "");
    print_cell(10, 0, o->tokens_per_usd, "");
    print_cell(8, 0, 100 * o->capacity_share, "%");
}

static void print_system(int width, const plan_system *system, const plan_outcome *o) {
    print_pace(width, system->name, o);
    print_cell(6, 1, 100 * o->gap, "%");
    printf(" %9s", human_bytes(system->delta_bytes).text);
    print_cell(9, 1, o->sync_seconds, " s");
    printf("  %-11s  ", o->bottleneck);
    if (isnan(o->least_mbit_per_second))
        puts("no link is enough");
    else
        printf("%.*f Mbit/s\n", o->least_mbit_per_second < 10 ? 3 : 0, o->least_mbit_per_second);
}

static void print_bytes(int width, double bytes) {
    printf(" %*s", width, isfinite(bytes) ? human_bytes((uint64_t)fmin(bytes, 1e19)).text : "-");
}

static void print_costs(int width, const plan_scenario *p, const plan_report *report) {
    printf("\n%-*s %-55s %s\n", width, "", "   in a step", "   in a week");
    printf("%-*s %9s %9s %11s %11s %11s %9s %11s %11s\n", width, "system", "uplink", "egress",
           "for joins", "egress $", "all $", "egress", "egress $", "all $");
    for (size_t i = 0; i < p->system_count; i++) {
        const plan_outcome *o = &report->systems[i];
        const double steps = WEEK_SECONDS / o->step_seconds;
        printf("%-*s", width, p->systems[i].name);
        print_bytes(9, o->uplink_bytes);
        print_bytes(9, o->egress_bytes);
        print_bytes(11, o->join_bytes);
        print_cell(11, 3, o->egress_usd, "");
        print_cell(11, 3, o->usd, "");
        print_bytes(9, steps * o->egress_bytes);
        print_cell(11, 0, steps * o->egress_usd, "");
        print_cell(11, 0, steps * o->usd, "");
        putchar('\n');
    }
}

static void print_advice(const plan_scenario *p, const plan_report *report) {
    static const char *const changes[PLAN_CHANGE_COUNT] = {
        "One more version of lag", "Activating in flight", "Publishing behind training"};
    const char *separator = "\n";
    for (plan_change change = 0; change < PLAN_CHANGE_COUNT; change++) {
        if (!report->helps[change])
            continue;
        const plan_outcome *o = &report->changed[change];
        printf("%s%s would help: %s would take %.1f s a step, at %.0f%% of capacity.\n", separator,
               changes[change], p->systems[report->fastest].name, o->step_seconds,
               100 * o->capacity_share);
        separator = "";
    }
}

static void print_report(const plan_scenario *p, const plan_report *report) {
    int width = (int)strlen("system");
    for (size_t i = 0; i < p->system_count; i++)
        width = (int)max_u64((uint64_t)width, strlen(p->systems[i].name));
    printf("Simulated: %zu actor%s in %zu region%s, over %" PRIu32 " steps\n\n", p->host_count,
           p->host_count == 1 ? "" : "s", p->region_count, p->region_count == 1 ? "" : "s",
           p->work.steps);
    printf("%-*s %10s %9s %10s %8s %6s %9s %9s  %-11s  gap under %g%% from\n", width, "system",
           "step", "tokens/s", "tokens/$", "capacity", "gap", "payload", "sync", "bottleneck",
           100 * PLAN_SMALL_GAP);
    print_pace(width, "ideal", &report->ideal);
    putchar('\n');
    for (size_t i = 0; i < p->system_count; i++)
        print_system(width, &p->systems[i], &report->systems[i]);
    print_advice(p, report);
    print_costs(width, p, report);
    puts("\nThe ideal has the same machines, pauses and draining, and its weights move at once.");
    const char *name;
    json_t *value;
    json_object_foreach(p->assumed, name, value) {
        printf("Assumed, as it was not given: %s = %g\n", name, json_number_value(value));
    }
}

spw_status run_plan(const arguments *args, spw_error *err) {
    console_release_signals(); /* there is nothing to clean up */
    plan_scenario *scenario;
    TRY(plan_load(args->operands[0], &scenario, err));
    plan_report *report = calloc(1, sizeof *report);
    spw_status status = report ? plan_run(scenario, report, err) : FAIL_MEMORY(err);
    if (status == SPW_OK && args->text[FLAG_JSON])
        status = console_print_json(report_as_json(scenario, report), err);
    else if (status == SPW_OK)
        print_report(scenario, report);
    free(report);
    plan_free(scenario);
    return status;
}
