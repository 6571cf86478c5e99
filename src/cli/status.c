/* status: how the run is going. */
#include "base/text.h"
#include "checkpoint/json.h"
#include "cli/commands.h"
#include "sync/query.h"

typedef struct {
    char text[80];
} cell;

/* Text from the hub is other people's, and must not drive the terminal. */
static cell cell_of(const json_t *object, const char *key, const char *format, double scale) {
    const json_t *value = json_object_get(object, key);
    cell out = {"-"};
    if (json_is_number(value))
        snprintf(out.text, sizeof out.text, format, json_number_value(value) * scale);
    else if (json_string_length(value))
        snprintf(out.text, sizeof out.text, "%s", json_string_value(value));
    text_make_printable(out.text);
    return out;
}

static cell plain(const json_t *object, const char *key) {
    return cell_of(object, key, "%.0f", 1);
}

static bytes_text size_of(const json_t *object, const char *key) {
    return human_bytes((uint64_t)json_integer_value(json_object_get(object, key)));
}

#define FOLLOWER_ROW "%-20s %-10s %-12s %7s %7s %8s %8s %8s %7s\n"

static void print_status(const json_t *status) {
    const json_t *version = json_object_get(status, "version"), *item;
    if (json_is_object(version))
        printf("version %s (step %s): %s changed, %s against %s dense\n",
               plain(version, "number").text, plain(version, "step").text,
               cell_of(version, "share_changed", "%.3f%%", 100).text,
               size_of(version, "bytes").text, size_of(version, "dense_bytes").text);
    else
        puts("no version yet");
    printf("disk: %s of %s; oldest version: %s; publisher: %s\n",
           size_of(status, "disk_bytes").text, size_of(status, "disk_limit").text,
           plain(status, "oldest_version").text, plain(status, "publisher").text);
    size_t i;
    json_array_foreach(json_object_get(status, "batches"), i, item) {
        printf("batch %s: %s waiting, %s leased, %s done, %s dropped\n", plain(item, "number").text,
               plain(item, "waiting").text, plain(item, "leased").text, plain(item, "done").text,
               plain(item, "dropped").text);
    }
    json_array_foreach(json_object_get(status, "followers"), i, item) {
        if (i == 0)
            printf("\n" FOLLOWER_ROW, "follower", "region", "relay", "active", "staged", "sync",
                   "Mbit/s", "rtt", "leases");
        printf(FOLLOWER_ROW, plain(item, "name").text, plain(item, "region").text,
               plain(item, "relay").text, plain(item, "active").text, plain(item, "staged").text,
               cell_of(item, "sync_seconds", "%.2f s", 1).text,
               cell_of(item, "bytes_per_second", "%.0f", 8e-6).text,
               cell_of(item, "round_trip_seconds", "%.0f ms", 1e3).text,
               plain(item, "leases").text);
    }
}

spw_status run_status(const arguments *args, spw_error *err) {
    console_release_signals(); /* there is nothing to clean up */
    buffer answer = {0};
    json_t *status;
    spw_status outcome =
        query_status(args->text[FLAG_HUB], (uint32_t)args->number[FLAG_TIMEOUT], &answer, err);
    if (outcome == SPW_OK)
        outcome = json_parse_object(buffer_slice(&answer), &status, err);
    buffer_free(&answer);
    TRY(outcome);
    if (args->text[FLAG_JSON])
        return console_print_json(status, err);
    print_status(status);
    json_decref(status);
    return SPW_OK;
}
