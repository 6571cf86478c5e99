#include "hub/status/timeline.h"

#define SHOWN_FOLLOWERS 48
#define SHOWN_VERSIONS 48

static json_t *describe_lane(const lane *l, int64_t from, bool of_phases) {
    json_t *spans = json_array();
    for (uint64_t i = l->count - min_u64(l->count, LANE_SPANS); i < l->count; i++) {
        const span *s = &l->spans[i % LANE_SPANS];
        if (s->ended < from)
            continue;
        json_t *label =
            of_phases ? json_string(phase_name((phase)s->label)) : json_integer(s->label);
        json_array_append_new(spans, json_pack("[I,I,o]", (json_int_t)(s->began - from),
                                               (json_int_t)(s->ended - from), label));
    }
    return spans;
}

static json_t *describe_track(const activity *a, const track *t, int64_t from) {
    return json_pack("{s:s,s:o,s:o,s:o,s:o}", "name", t->name, "left",
                     t->seen_in_turn == a->turn ? json_null() : json_integer(t->seen_at - from),
                     "transfer", describe_lane(&t->transfer, from, false), "staged",
                     describe_lane(&t->staged, from, false), "generation",
                     describe_lane(&t->generation, from, false));
}

static json_t *describe_versions(const catalog *s) {
    json_t *versions = json_array();
    for (size_t i = s->count - min_u64(s->count, SHOWN_VERSIONS); i < s->count; i++) {
        const spw_version *v = &s->entries[i].version;
        json_array_append_new(versions, json_pack("{s:I,s:I,s:I}", "number", (json_int_t)v->number,
                                                  "delta_bytes", (json_int_t)v->delta_bytes,
                                                  "dense_bytes", (json_int_t)v->dense_bytes));
    }
    return versions;
}

static json_t *describe_curve(const activity *a, spw_curve kind) {
    const reported_curve *c = jobs_curve(a->hub.jobs, kind);
    json_t *points = json_array();
    for (const curve_point *p = c->points; p < c->points + c->count; p++)
        json_array_append_new(points, json_pack("[I,f]", (json_int_t)p->step, p->value));
    return points;
}

json_t *timeline_describe(const activity *a) {
    const int64_t from = activity_recent_start(a)->at;
    const size_t shown = min_u64(a->track_count, SHOWN_FOLLOWERS);
    json_t *tracks = json_array();
    for (size_t i = 0; i < shown; i++)
        json_array_append_new(tracks, describe_track(a, a->tracks[i], from));
    return json_pack(
        "{s:I,s:o,s:o,s:o,s:I,s:o,s:o,s:o}", "length", (json_int_t)(a->latest.at - from), "phases",
        describe_lane(&a->phases, from, true), "uploads", describe_lane(&a->uploads, from, false),
        "followers", tracks, "not_shown", (json_int_t)(a->track_count - shown), "versions",
        describe_versions(a->hub.catalog), "reward", describe_curve(a, SPW_CURVE_REWARD),
        "evaluation", describe_curve(a, SPW_CURVE_EVALUATION));
}
