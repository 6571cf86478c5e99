#include "cli/console.h"

#include "base/thread.h"
#include "checkpoint/digest.h"
#include "protocol/url.h"

#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define MAX_LINE_BYTES 1024 /* JSON's escapes can triple it */
#define LOG_PATIENCE_MS 1000
#define PROGRESS_AFTER_MS 500
#define PROGRESS_EVERY_MS 100

static const int stopping[] = {SIGINT, SIGTERM, SIGHUP};
static atomic_int caught;
static atomic_bool progress_shown;
static bool logs_json;
static char json_log_command[32];

static void note_signal(int number) {
    caught = number;
}

void console_catch_signals(void) {
    /* A second signal takes the default action, for when cleaning up is stuck. */
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = (int)SA_RESETHAND};
    for (size_t i = 0; i < COUNT_OF(stopping); i++) {
        struct sigaction inherited;
        sigaction(stopping[i], NULL, &inherited);
        if (stopping[i] != SIGHUP || inherited.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(stopping[i], &action, NULL);
    }
    /* A closed pipe and a file size limit become ordinary write errors. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* If it were left ignored, a child's exit status would be lost. */
    signal(SIGCHLD, SIG_DFL);
}

int console_interrupted(void) {
    return caught;
}

static bool is_interrupted(const void *unused) {
    (void)unused;
    return caught;
}

cancel_flag console_cancel_flag(void) {
    return (cancel_flag){is_interrupted, NULL};
}

spw_status console_check_interrupt(spw_error *err) {
    return caught ? FAIL(err, SPW_CANCELLED, "interrupted") : SPW_OK;
}

void console_release_signals(void) {
    for (size_t i = 0; i < COUNT_OF(stopping); i++)
        signal(stopping[i], SIG_DFL);
}

void console_clear_progress(void) {
    if (atomic_exchange(&progress_shown, false))
        fputs("\r\033[K", stderr);
}

void console_log_as_json(const char *name) {
    snprintf(json_log_command, sizeof json_log_command, "%.*s", (int)strcspn(name, "=:"), name);
    text_make_printable(json_log_command);
    logs_json = true;
}

typedef struct {
    char text[48];
} time_text;

static time_text utc_now(void) {
    struct timespec now;
    struct tm parts;
    time_text out;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(out.text, sizeof out.text, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    snprintf(out.text + length, sizeof out.text - length, ".%03ldZ", now.tv_nsec / 1000000);
    return out;
}

/* Writes at most PIPE_BUF bytes at once, so a pipe that polls as writable does not block. */
static void write_line(const char *message, bool is_failure) {
    char line[PIPE_BUF];
    size_t length;
    if (logs_json) {
        json_t *event = json_pack("{s:s,s:s,s:s,s:s}", "time", utc_now().text, "level",
                                  is_failure ? "error" : "info", "command", json_log_command,
                                  "message", message);
        length = json_dumpb(event, line, sizeof line - 1, JSON_ENSURE_ASCII);
        json_decref(event);
    } else {
        length = (size_t)snprintf(line, sizeof line, "%s %s",
                                  is_failure ? "sparrow:" : utc_now().text, message);
    }
    if (length == 0 || length >= sizeof line)
        return;
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}

static bool log_has_room(int wait_ms) {
    return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, wait_ms) != 0;
}

/* Drops lines when stderr is full. A hub logs from its loop, and must not block on a reader. */
static void write_event(const char *message, bool is_failure) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static uint64_t dropped;
    char text[MAX_LINE_BYTES];
    pthread_mutex_lock(&lock);
    if (dropped && log_has_room(is_failure ? LOG_PATIENCE_MS : 0)) {
        snprintf(text, sizeof text, "lines dropped while the log was not read: %" PRIu64, dropped);
        write_line(text, false);
        dropped = 0;
    }
    if (!dropped && log_has_room(LOG_PATIENCE_MS)) {
        snprintf(text, sizeof text, "%s", message);
        text_make_printable(text);
        url_hide_tokens(text);
        console_clear_progress();
        write_line(text, is_failure);
    } else {
        dropped++;
    }
    pthread_mutex_unlock(&lock);
}

void console_log(void *unused, const char *line) {
    (void)unused;
    write_event(line, false);
}

void console_fail(const char *why) {
    write_event(why, true);
}

static int show_progress(void *unused, uint64_t done, uint64_t total) {
    (void)unused;
    static int64_t due;
    int64_t now = clock_ms();
    if (due == 0)
        due = now + PROGRESS_AFTER_MS;
    if (now >= due && !logs_json && isatty(STDERR_FILENO)) {
        due = now + PROGRESS_EVERY_MS;
        fprintf(stderr, "\r\033[K%3.0f%%  %s of %s", 100 * share_of(done, total),
                human_bytes(done).text, human_bytes(total).text);
        progress_shown = true;
    }
    return caught;
}

spw_file_options console_file_options(const arguments *args) {
    return (spw_file_options){.size = sizeof(spw_file_options),
                              .threads = (uint32_t)args->number[FLAG_THREADS],
                              .encoding = (spw_encoding)args->number[FLAG_ENCODING],
                              .log = console_log,
                              .progress = show_progress};
}

spw_client_options console_client_options(const arguments *args) {
    return (spw_client_options){.size = sizeof(spw_client_options),
                                .hub = args->text[FLAG_HUB],
                                .name = args->text[FLAG_NAME],
                                .seed = args->text[FLAG_SEED],
                                .log = console_log,
                                .threads = (uint32_t)args->number[FLAG_THREADS],
                                .streams = (uint32_t)args->number[FLAG_STREAMS],
                                .timeout_ms = (uint32_t)args->number[FLAG_TIMEOUT],
                                .encoding = (spw_encoding)args->number[FLAG_ENCODING],
                                .region = args->text[FLAG_REGION],
                                .relay = args->text[FLAG_RELAY],
                                .advertise = args->text[FLAG_ADVERTISE]};
}

spw_status console_print_json(json_t *value, spw_error *err) {
    if (!value)
        return FAIL_MEMORY(err);
    json_dumpf(value, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(value);
    return SPW_OK;
}

json_t *stats_as_json(const spw_delta_stats *stats) {
    return json_pack("{s:s,s:I,s:I,s:f,s:I,s:I,s:f}", "digest", digest_hex(&stats->digest).text,
                     "elements", (json_int_t)stats->elements, "changed", (json_int_t)stats->changed,
                     "share_changed", share_of(stats->changed, stats->elements), "delta_bytes",
                     (json_int_t)stats->delta_bytes, "dense_bytes", (json_int_t)stats->dense_bytes,
                     "ratio", share_of(stats->dense_bytes, stats->delta_bytes));
}

void stats_print(const spw_delta_stats *stats) {
    printf("%.3f%% changed, %" PRIu64 " bytes, ratio %.1fx to %s dense\n",
           100 * share_of(stats->changed, stats->elements), stats->delta_bytes,
           share_of(stats->dense_bytes, stats->delta_bytes), human_bytes(stats->dense_bytes).text);
}

spw_status version_print(const arguments *args, const spw_version *v, spw_error *err) {
    const spw_delta_stats stats = {.digest = v->digest,
                                   .elements = v->elements,
                                   .changed = v->changed,
                                   .dense_bytes = v->dense_bytes,
                                   .delta_bytes = v->delta_bytes};
    if (args->text[FLAG_JSON]) {
        json_t *out =
            json_pack("{s:I,s:I}", "version", (json_int_t)v->number, "step", (json_int_t)v->step);
        json_object_update_new(out, stats_as_json(&stats));
        return console_print_json(out, err);
    }
    printf("version %" PRId64 ": digest %s, ", v->number, digest_hex(&v->digest).text);
    stats_print(&stats);
    return SPW_OK;
}
