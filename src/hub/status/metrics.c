/* Every metric is a field of the status, so the two cannot disagree. docs/reference/watching.md
 * lists the names: add to them, but change none. */
#include "hub/status/metrics.h"

#include "base/text.h"
#include "protocol/limits.h"

#include <stdio.h>

/* A field that is an object gives one sample for each of its keys, as the value of `label`. */
typedef struct {
    const char *name, *key, *label, *help;
} metric;

static const metric of_run[] = {
    {"uptime_seconds", "uptime_seconds", NULL, "Time since the hub started."},
    {"disk_bytes", "disk_bytes", NULL, "What the stored versions take."},
    {"disk_limit_bytes", "disk_limit_bytes", NULL, "The most that the stored versions may take."},
    {"disk_checked_bytes_total", "checked_bytes", NULL, "What the background check has read."},
    {"sent_bytes_total", "sent_bytes", "purpose",
     "Weights that the hub sent: for steps, for joins, and to its bucket."},
    {"damage_found_total", "damage_found", "kind", "Damaged files that the hub found."},
    {"damage_mended_total", "damage_mended", "kind", "Those that it replaced or did without."},
    {"phase_seconds_total", "total_seconds", "phase",
     "The trainer's time, by what it did or waited for."},
    {"results_accepted_total", "accepted", NULL, "Results that the hub accepted."},
    {"results_refused_total", "refused", "reason", "Results that the hub or the trainer refused."},
    {"leases_lost_total", "lost_leases", "reason", "Leases that ended without a result."},
    {"tokens_accepted_total", "accepted_tokens", NULL, "Tokens in accepted results."},
    {"tokens_wasted_total", "wasted_tokens", NULL, "Tokens made under leases that were lost."},
};

static const metric of_version[] = {
    {"version", "number", NULL, "The newest version's number."},
    {"version_delta_bytes", "delta_bytes", NULL, "The size of the newest version's delta."},
    {"version_dense_bytes", "dense_bytes", NULL, "The size of the newest version's weights."},
    {"version_changed_ratio", "share_changed", NULL, "The share of weights that it changed."},
    {"version_age_seconds", "age_seconds", NULL, "Time since the newest version was committed."},
};

static const metric of_capacity = {"capacity_used_ratio", "share", NULL,
                                   "An estimate of the share of the engines' capacity in use."};
static const metric of_reward = {"reward", "value", NULL, "The last batch's mean reward."};
static const metric of_evaluation = {"evaluation", "value", NULL,
                                     "The last evaluation's mean reward."};

static const metric of_bucket[] = {
    {"bucket_version", "version", NULL, "The newest version that a new hub could resume from."},
    {"bucket_stored_bytes", "stored_bytes", NULL, "What the run's files take in the bucket."},
};

static const metric of_follower[] = {
    {"follower_active_version", "active", NULL, "The version in its engine."},
    {"follower_staged_version", "staged", NULL, "The newest version that it has verified."},
    {"follower_sync_seconds", "sync_seconds", NULL,
     "From the start of its staged version's upload until it was staged."},
    {"follower_bandwidth_bytes_per_second", "bytes_per_second", NULL,
     "The rate at which versions reach it."},
    {"follower_round_trip_seconds", "round_trip_seconds", NULL, "Its round trip to the hub."},
    {"follower_sent_bytes_total", "sent_bytes", NULL, "Bytes of versions that the hub sent it."},
    {"follower_received_bytes_total", "received_bytes", "source", "Its weights, by their source."},
    {"follower_leases", "leases", NULL, "The jobs that it holds."},
    {"follower_tokens_per_second", "tokens_per_second", NULL, "Its speed while it has jobs."},
    {"follower_results_accepted_total", "accepted", NULL, "Its results that the hub accepted."},
    {"follower_results_refused_total", "refused", "reason", "Its results that were refused."},
};

static void put(buffer *out, const char *text) {
    buffer_put(out, text, strlen(text));
}

static void put_heading(buffer *out, const char *name, const char *help) {
    char lines[320];
    snprintf(lines, sizeof lines, "# HELP sparrow_%s %s\n# TYPE sparrow_%s %s\n", name, help, name,
             text_ends_with(name, "_total") ? "counter" : "gauge");
    put(out, lines);
}

/* Returns the separator for the next. */
static const char *put_label(buffer *out, const char *separator, const char *label,
                             const char *value) {
    char shown[MAX_NAME + 1];
    snprintf(shown, sizeof shown, "%s", value ? value : "");
    text_make_printable(shown);
    put(out, separator);
    put(out, label);
    put(out, "=\"");
    for (const char *c = shown; *c; c++) {
        if (*c == '"' || *c == '\\')
            put(out, "\\");
        buffer_put(out, c, 1);
    }
    put(out, "\"");
    return ",";
}

/* `follower` and `label` may be NULL. */
static void put_sample(buffer *out, const char *name, const json_t *follower, const char *label,
                       const char *label_value, double value) {
    static const char *const identifying[] = {"name", "id", "region"};
    const char *separator = "{";
    put(out, "sparrow_");
    put(out, name);
    for (size_t i = 0; follower && i < COUNT_OF(identifying); i++)
        separator = put_label(out, separator, identifying[i],
                              json_string_value(json_object_get(follower, identifying[i])));
    if (label)
        put_label(out, separator, label, label_value);
    char end[40];
    snprintf(end, sizeof end, "%s %.15g\n", follower || label ? "}" : "", value);
    put(out, end);
}

/* An unknown value produces no sample. */
static void put_field(buffer *out, const metric *m, const json_t *object, const json_t *follower) {
    json_t *field = json_object_get(object, m->key), *value;
    const char *key;
    if (json_is_number(field))
        put_sample(out, m->name, follower, NULL, NULL, json_number_value(field));
    json_object_foreach(field, key, value) {
        put_sample(out, m->name, follower, m->label, key, json_number_value(value));
    }
}

static void put_metrics(buffer *out, const metric *metrics, size_t count, const json_t *object) {
    for (const metric *m = metrics; m < metrics + count; m++) {
        put_heading(out, m->name, m->help);
        put_field(out, m, object, NULL);
    }
}

static void put_jobs(buffer *out, const json_t *batches) {
    static const char *const states[] = {"waiting", "leased", "done", "dropped"};
    put_heading(out, "jobs", "Jobs of the batches that the trainer has not released.");
    for (size_t s = 0; s < COUNT_OF(states); s++) {
        double jobs = 0;
        for (size_t i = 0; i < json_array_size(batches); i++)
            jobs += json_number_value(json_object_get(json_array_get(batches, i), states[s]));
        put_sample(out, "jobs", NULL, "state", states[s], jobs);
    }
}

static void put_reasons(buffer *out, const json_t *followers, const char *name, const char *key,
                        const char *help) {
    size_t i;
    const json_t *follower;
    put_heading(out, name, help);
    json_array_foreach(followers, i, follower) {
        const json_t *reason = json_object_get(json_object_get(follower, key), "reason");
        if (reason)
            put_sample(out, name, follower, "reason", json_string_value(reason), 1);
    }
}

static void put_followers(buffer *out, const json_t *followers) {
    size_t i;
    const json_t *follower;
    put_heading(out, "followers", "Followers that are connected, actors included.");
    put_sample(out, "followers", NULL, NULL, NULL, (double)json_array_size(followers));
    for (const metric *m = of_follower; m < of_follower + COUNT_OF(of_follower); m++) {
        put_heading(out, m->name, m->help);
        json_array_foreach(followers, i, follower) {
            put_field(out, m, follower, follower);
        }
    }
    put_reasons(out, followers, "follower_behind", "behind",
                "Is 1 for as long as it is behind for this reason.");
    put_reasons(out, followers, "follower_fault", "fault",
                "Is 1 for as long as it is at fault for this reason.");
}

static void put_bucket(buffer *out, const json_t *bucket) {
    const char *state = json_string_value(json_object_get(bucket, "state"));
    put_heading(out, "bucket_state", "Is 1 for as long as the bucket is in this state.");
    if (state)
        put_sample(out, "bucket_state", NULL, "state", state, 1);
    put_metrics(out, of_bucket, COUNT_OF(of_bucket), bucket);
}

void metrics_write(const json_t *status, buffer *out) {
    out->failed |= !status;
    put_heading(out, "build_info", "Is 1, and names the hub's release.");
    put_sample(out, "build_info", NULL, "release", spw_release(), 1);
    put_heading(out, "publisher_connected", "Is 1 while a trainer is connected.");
    put_sample(out, "publisher_connected", NULL, NULL, NULL,
               json_is_string(json_object_get(status, "publisher")));
    put_heading(out, "mixed_tasks", "Is 1 while actors with different tasks all get jobs.");
    put_sample(out, "mixed_tasks", NULL, NULL, NULL,
               json_is_true(json_object_get(status, "mixed_tasks")));
    put_metrics(out, of_run, COUNT_OF(of_run), status);
    put_metrics(out, of_version, COUNT_OF(of_version), json_object_get(status, "version"));
    put_metrics(out, &of_capacity, 1, json_object_get(status, "capacity"));
    put_metrics(out, &of_reward, 1, json_object_get(status, "reward"));
    put_metrics(out, &of_evaluation, 1, json_object_get(status, "evaluation"));
    put_bucket(out, json_object_get(status, "bucket"));
    put_jobs(out, json_object_get(status, "batches"));
    put_followers(out, json_object_get(status, "followers"));
}
