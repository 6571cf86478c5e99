#include "base/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

void log_line(const logger *log, const char *format, ...) {
    if (!log || !log->write)
        return;
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    text_make_printable(line);
    log->write(log->user, line);
}

spw_status progress_add(progress *work, uint64_t bytes, spw_error *err) {
    if (!work || !work->report)
        return SPW_OK;
    work->done += bytes;
    if (work->report(work->user, work->done, work->total))
        return FAIL(err, SPW_CANCELLED, "interrupted");
    return SPW_OK;
}
