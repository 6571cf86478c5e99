/* The terminal: results on stdout, progress and logs on stderr, and Ctrl-C. */
#pragma once

#include "base/text.h"
#include "cli/args.h"
#include "net/https.h"

#include <jansson.h>

/* From here on SIGINT, SIGTERM and SIGHUP only set a flag, so that work can clean up. */
void console_catch_signals(void);
/* The signal that came, or zero. */
int console_interrupted(void);
spw_status console_check_interrupt(spw_error *err);
cancel_flag console_cancel_flag(void);
/* Lets those signals end the process at once again. */
void console_release_signals(void);

/* How long a wait may last before it looks for Ctrl-C. */
#define CONSOLE_POLL_MS 100

/* An spw_log_fn: one line for the event, with its time. */
void console_log(void *unused, const char *line);
/* Prints the error that ends a command. */
void console_fail(const char *why);
/* Makes both calls above write JSON that names this command. Call it before any thread starts. */
void console_log_as_json(const char *name);

/* Options whose progress shows on a terminal, and that stop at Ctrl-C. */
spw_file_options console_file_options(const arguments *args);
void console_clear_progress(void);

spw_client_options console_client_options(const arguments *args);

/* Prints one line of JSON, and releases it. */
spw_status console_print_json(json_t *value, spw_error *err);

static inline double share_of(uint64_t part, uint64_t whole) {
    return whole ? (double)part / (double)whole : 0;
}

json_t *stats_as_json(const spw_delta_stats *stats);
/* Prints share changed, bytes and ratio, and ends the line. */
void stats_print(const spw_delta_stats *stats);
/* One line, as text or JSON. */
spw_status version_print(const arguments *args, const spw_version *v, spw_error *err);
