/* status: how the run is going. */
#include "base/thread.h"
#include "checkpoint/json.h"
#include "cli/commands.h"
#include "cli/status_text.h"
#include "client/query.h"

#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define WATCH_EVERY_SECONDS 1
/* --watch reports an unreachable hub within seconds, but keeps trying as long as other clients. */
#define WATCH_ATTEMPT_MS 3000
#define WATCH_PATIENCE_MS 3600000

/* Redraws the screen, leaving out the lines that would scroll the top out of view. */
static spw_status redraw(const json_t *status, const struct winsize *screen, spw_error *err) {
    char *text;
    size_t size;
    FILE *memory = open_memstream(&text, &size);
    if (!memory)
        return FAIL_MEMORY(err);
    status_write_text(status, memory);
    if (fclose(memory) != 0)
        return FAIL_MEMORY(err);
    fputs("\033[H\033[J", stdout);
    size_t rows = 2; /* reserved for the cursor and the "more does not fit" note */
    for (const char *line = text; *line;) {
        const size_t length = strcspn(line, "\n");
        rows += 1 + (screen->ws_col && length ? (length - 1) / screen->ws_col : 0);
        if (screen->ws_row && rows > screen->ws_row) {
            puts("(more does not fit)");
            break;
        }
        printf("%.*s\n", (int)length, line);
        line += length + 1;
    }
    free(text);
    return SPW_OK;
}

static spw_status print(const arguments *args, json_t *status, spw_error *err) {
    struct winsize screen;
    if (args->text[FLAG_JSON])
        return console_print_json(json_incref(status), err);
    if (args->text[FLAG_WATCH] && ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) == 0)
        return redraw(status, &screen, err);
    status_write_text(status, stdout);
    if (args->text[FLAG_WATCH])
        putchar('\n');
    return SPW_OK;
}

static spw_status show(const arguments *args, uint32_t timeout_ms, spw_error *err) {
    buffer answer = {0};
    json_t *status;
    spw_status outcome = query_status(args->text[FLAG_HUB], timeout_ms, &answer, err);
    if (outcome == SPW_OK)
        outcome = json_parse_object(buffer_slice(&answer), &status, err);
    buffer_free(&answer);
    TRY(outcome);
    outcome = print(args, status, err);
    json_decref(status);
    if (outcome == SPW_OK && fflush(stdout) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot write to standard output");
    return outcome;
}

/* `answer_ms` is how long the last answer took. */
static spw_status watch(const arguments *args, int64_t answer_ms, spw_error *err) {
    const int64_t given = (int64_t)args->number[FLAG_TIMEOUT];
    int64_t answered_at = clock_ms();
    for (bool away = false;;) {
        sleep(WATCH_EVERY_SECONDS);
        const int64_t asked_at = clock_ms();
        const spw_status status = show(args, (uint32_t)(WATCH_ATTEMPT_MS + answer_ms), err);
        if (status == SPW_OK) {
            answered_at = clock_ms();
            answer_ms = answered_at - asked_at;
        } else if ((status != SPW_UNREACHABLE && status != SPW_TIMEOUT) ||
                   clock_ms() - answered_at > (given ? given : WATCH_PATIENCE_MS)) {
            return status;
        } else if (!away) {
            console_log(NULL, err->message);
        }
        away = status != SPW_OK;
    }
}

spw_status run_status(const arguments *args, spw_error *err) {
    console_release_signals(); /* there is nothing to clean up */
    const int64_t asked_at = clock_ms();
    TRY(show(args, (uint32_t)args->number[FLAG_TIMEOUT], err));
    return args->text[FLAG_WATCH] ? watch(args, clock_ms() - asked_at, err) : SPW_OK;
}
