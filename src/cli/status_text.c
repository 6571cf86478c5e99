#include "cli/status_text.h"

#include "base/bytes.h"
#include "base/text.h"

#include <locale.h>
#include <stdlib.h>
#include <wchar.h>

#define MOST_EXPLAINED 10

typedef struct {
    char text[320];
} cell;

static double number_of(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* Text from the hub is untrusted, so it must not reach the terminal with control characters. */
static cell printable(const char *text) {
    cell out;
    snprintf(out.text, sizeof out.text, "%s", text && *text ? text : "-");
    text_make_printable(out.text);
    return out;
}

static cell cell_of(const json_t *object, const char *key, const char *format, double scale) {
    const json_t *value = json_object_get(object, key);
    cell out = printable(json_string_value(value));
    if (json_is_number(value))
        snprintf(out.text, sizeof out.text, format, json_number_value(value) * scale);
    return out;
}

static cell plain(const json_t *object, const char *key) {
    return cell_of(object, key, "%.0f", 1);
}

static bytes_text size_of(const json_t *object, const char *key) {
    return human_bytes((uint64_t)json_integer_value(json_object_get(object, key)));
}

static double sum_of(json_t *counts) {
    const char *key;
    json_t *count;
    double sum = 0;
    json_object_foreach(counts, key, count) {
        sum += json_number_value(count);
    }
    return sum;
}

/* As in "3 stale-version, 1 no-lease". What rounds to nothing is left out. */
static void write_counts(json_t *counts, const char *unit, double scale, FILE *to) {
    const char *key, *separator = "";
    json_t *count;
    json_object_foreach(counts, key, count) {
        if (json_number_value(count) * scale <= 0.5)
            continue;
        fprintf(to, "%s%.0f%s %s", separator, json_number_value(count) * scale, unit,
                printable(key).text);
        separator = ", ";
    }
    if (!*separator)
        fputs("none", to);
}

/* ---- The run --------------------------------------------------------------------------------- */

static void write_bottleneck(const json_t *status, FILE *to) {
    const json_t *slow = json_object_get(status, "bottleneck");
    json_t *recent = json_object_get(status, "recent_seconds");
    fprintf(to, "bottleneck  %s: %s\n", plain(slow, "phase").text, plain(slow, "why").text);
    fprintf(to, "time        now %s; in the last %.0f s, ", plain(status, "phase").text,
            sum_of(recent));
    write_counts(recent, "%", sum_of(recent) > 0 ? 100 / sum_of(recent) : 0, to);
    fputc('\n', to);
}

static void write_capacity(const json_t *status, FILE *to) {
    const json_t *capacity = json_object_get(status, "capacity");
    if (!json_is_object(capacity))
        return;
    fprintf(to, "capacity    about %s in use; unused: ",
            cell_of(capacity, "share", "%.0f%%", 100).text);
    write_counts(json_object_get(capacity, "unused"), "%", 100, to);
    fputc('\n', to);
    if (json_is_string(json_object_get(capacity, "advice")))
        fprintf(to, "advice      %s\n", plain(capacity, "advice").text);
}

static void write_rewards(const json_t *status, FILE *to) {
    static const char *const keys[] = {"reward", "evaluation"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *latest = json_object_get(status, keys[i]);
        if (json_is_object(latest))
            fprintf(to, "%-11s %s at step %s\n", keys[i], cell_of(latest, "value", "%.4g", 1).text,
                    plain(latest, "step").text);
    }
}

static void write_versions(const json_t *status, FILE *to) {
    const json_t *v = json_object_get(status, "version");
    if (!json_is_object(v)) {
        fputs("version     none yet\n", to);
        return;
    }
    fprintf(to, "version     %s (step %s): %s changed, %s against %s dense",
            plain(v, "number").text, plain(v, "step").text,
            cell_of(v, "share_changed", "%.3f%%", 100).text, size_of(v, "delta_bytes").text,
            size_of(v, "dense_bytes").text);
    if (json_is_number(json_object_get(v, "age_seconds")))
        fprintf(to, ", %s s ago", plain(v, "age_seconds").text);
    fprintf(to, "\ndisk        %s of %s, from version %s on\n", size_of(status, "disk_bytes").text,
            size_of(status, "disk_limit_bytes").text, plain(status, "oldest_version").text);
}

/* A hub of the first release does not count these. */
static void write_sent(const json_t *status, FILE *to) {
    const json_t *sent = json_object_get(status, "sent_bytes"),
                 *base = json_object_get(status, "base");
    if (sent)
        fprintf(to, "sent        %s for steps, %s for joins\n", size_of(sent, "steps").text,
                size_of(sent, "joins").text);
    if (json_is_string(json_object_get(base, "repository")))
        fprintf(to, "base        %s at %.12s\n", plain(base, "repository").text,
                plain(base, "revision").text);
}

static void write_bucket(const json_t *status, FILE *to) {
    const json_t *bucket = json_object_get(status, "bucket"), *f;
    if (!json_is_object(bucket))
        return;
    fprintf(to, "bucket      %s is %s, at version %s: %s sent, %s stored\n",
            plain(bucket, "url").text, plain(bucket, "state").text, plain(bucket, "version").text,
            size_of(json_object_get(status, "sent_bytes"), "bucket").text,
            size_of(bucket, "stored_bytes").text);
    if (json_is_string(json_object_get(bucket, "why")))
        fprintf(to, "bucket      %s\n", plain(bucket, "why").text);
    size_t i, found = 0;
    json_array_foreach(json_object_get(status, "followers"), i, f) {
        if (json_is_string(json_object_get(f, "bucket_failure")) && ++found <= MOST_EXPLAINED)
            fprintf(to, "bucket      %s could not read it: %s\n", plain(f, "name").text,
                    plain(f, "bucket_failure").text);
    }
}

static void write_damage(const json_t *status, FILE *to) {
    json_t *found = json_object_get(status, "damage_found");
    if (sum_of(found) == 0)
        return;
    fputs("damage      found: ", to);
    write_counts(found, "", 1, to);
    fputs("; mended: ", to);
    write_counts(json_object_get(status, "damage_mended"), "", 1, to);
    fprintf(to, "; last: %s\n", plain(status, "last_damage").text);
}

static void write_jobs(const json_t *status, FILE *to) {
    size_t i;
    const json_t *b;
    json_array_foreach(json_object_get(status, "batches"), i, b) {
        fprintf(to, "batch       %s: %s of %.0f done, %s leased, %s waiting, %s dropped\n",
                plain(b, "number").text, plain(b, "done").text,
                number_of(b, "done") + number_of(b, "leased") + number_of(b, "waiting") +
                    number_of(b, "dropped"),
                plain(b, "leased").text, plain(b, "waiting").text, plain(b, "dropped").text);
    }
    fprintf(to, "results     %s accepted; refused: ", plain(status, "accepted").text);
    write_counts(json_object_get(status, "refused"), "", 1, to);
    fputs("; leases lost: ", to);
    write_counts(json_object_get(status, "lost_leases"), "", 1, to);
    fputc('\n', to);
}

/* `key` is "behind" or "fault". */
static void write_reasons(const json_t *followers, const char *key, FILE *to) {
    size_t i, found = 0;
    const json_t *f;
    json_array_foreach(followers, i, f) {
        const json_t *reason = json_object_get(f, key);
        if (json_is_object(reason) && ++found <= MOST_EXPLAINED)
            fprintf(to, "%-12s%s: %s\n", key, plain(f, "name").text, plain(reason, "why").text);
    }
    if (found > MOST_EXPLAINED)
        fprintf(to, "%-12sand %zu more\n", key, found - MOST_EXPLAINED);
}

static void write_task(const json_t *status, FILE *to) {
    if (json_is_string(json_object_get(status, "task")))
        fprintf(to, "task        %s\n", plain(status, "task").text);
    else if (json_is_true(json_object_get(status, "mixed_tasks")))
        fputs("task        the actors run different tasks, and the trainer names none\n", to);
}

/* ---- The fleet ------------------------------------------------------------------------------- */

static const struct {
    const char *title, *key;
    const char *format; /* NULL for text */
    double scale;
} columns[] = {
    {"follower", "name", NULL, 0},
    {"region", "region", NULL, 0},
    {"source", "source", NULL, 0},
    {"state", "state", NULL, 0},
    {"active", "active", "%.0f", 1},
    {"staged", "staged", "%.0f", 1},
    {"tokens/s", "tokens_per_second", "%.0f", 1},
    {"Mbit/s", "bytes_per_second", "%.1f", 8e-6},
    {"rtt", "round_trip_seconds", "%.0f ms", 1e3},
    {"sync", "sync_seconds", "%.2f s", 1},
    {"leases", "leases", "%.0f", 1},
    {"refused", "refused", "%.0f", 1},
    {"from hub", "sent_bytes", "%.1f MB", 1e-6},
    {"behind", "behind", NULL, 0},
    {"invitation", "invitation", NULL, 0},
    {"release", "release", NULL, 0},
};

/* A NULL follower gives the column's title. */
static cell table_cell(const json_t *follower, size_t column) {
    const char *key = columns[column].key;
    if (!follower)
        return printable(columns[column].title);
    if (strcmp(key, "source") == 0 && strcmp(plain(follower, key).text, "relay") == 0)
        return plain(follower, "relay");
    if (strcmp(key, "behind") == 0)
        return plain(json_object_get(follower, key), "reason");
    if (strcmp(key, "refused") == 0) {
        cell out;
        snprintf(out.text, sizeof out.text, "%.0f", sum_of(json_object_get(follower, key)));
        return out;
    }
    const char *format = columns[column].format;
    return format ? cell_of(follower, key, format, columns[column].scale) : plain(follower, key);
}

static size_t width_of(const cell *c) {
    wchar_t wide[sizeof c->text];
    size_t length = mbstowcs(wide, c->text, COUNT_OF(wide));
    int width = length == (size_t)-1 ? -1 : wcswidth(wide, length);
    return width < 0 ? strlen(c->text) : (size_t)width;
}

static void write_row(const json_t *follower, const size_t *widths, FILE *to) {
    for (size_t column = 0; column < COUNT_OF(columns); column++) {
        const cell c = table_cell(follower, column);
        const int gap = (int)(widths[column] - width_of(&c));
        if (column + 1 == COUNT_OF(columns))
            fprintf(to, "%s\n", c.text);
        else if (columns[column].format)
            fprintf(to, "%*s%s  ", gap, "", c.text);
        else
            fprintf(to, "%s%*s  ", c.text, gap, "");
    }
}

static void write_fleet(const json_t *followers, FILE *to) {
    /* Names are UTF-8 whatever the user's locale, and some characters take two columns. */
    setlocale(LC_CTYPE, "C.UTF-8");
    size_t widths[COUNT_OF(columns)] = {0};
    /* The index after the last follower gives NULL, so the titles are measured too. */
    for (size_t i = 0; i <= json_array_size(followers); i++) {
        for (size_t column = 0; column < COUNT_OF(columns); column++) {
            const cell c = table_cell(json_array_get(followers, i), column);
            widths[column] = max_u64(widths[column], width_of(&c));
        }
    }
    fputc('\n', to);
    write_row(NULL, widths, to);
    for (size_t i = 0; i < json_array_size(followers); i++)
        write_row(json_array_get(followers, i), widths, to);
}

void status_write_text(const json_t *status, FILE *to) {
    const json_t *followers = json_object_get(status, "followers");
    write_bottleneck(status, to);
    write_capacity(status, to);
    write_reasons(followers, "fault", to);
    write_task(status, to);
    write_reasons(followers, "behind", to);
    write_versions(status, to);
    write_rewards(status, to);
    write_sent(status, to);
    write_bucket(status, to);
    write_damage(status, to);
    write_jobs(status, to);
    fprintf(to, "publisher   %s\n", plain(status, "publisher").text);
    fprintf(to, "releases    hub %s, publisher %s\n", plain(status, "release").text,
            plain(status, "publisher_release").text);
    fprintf(to, "page        %s\n", plain(status, "page").text);
    if (json_array_size(followers))
        write_fleet(followers, to);
}
