/* Tells the library's caller about things that do not stop the work. */
#pragma once

#include "base/error.h"

/* With no `write`, lines are dropped. */
typedef struct {
    spw_log_fn write;
    void *user;
} logger;

void log_line(const logger *log, const char *format, ...) PRINTF_LIKE(2);

/* Counts bytes of work for a progress callback. A NULL progress is allowed everywhere. */
typedef struct {
    int (*report)(void *user, uint64_t done, uint64_t total);
    void *user;
    uint64_t done, total;
} progress;

/* SPW_CANCELLED if the callback asks to stop. */
spw_status progress_add(progress *work, uint64_t bytes, spw_error *err);
