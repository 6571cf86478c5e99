#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Shortens a long message in the middle, since paths can be long and the cause comes last. */
static void compose(spw_error *err, const char *tail, const char *format, va_list args) {
    char line[8192];
    vsnprintf(line, sizeof line - sizeof err->message - 2, format, args);
    size_t length = strlen(line);
    if (tail)
        length += (size_t)snprintf(line + length, sizeof line - length, ": %s", tail);
    const int kept_head = 150, kept_tail = (int)sizeof err->message - kept_head - 4;
    if (length < sizeof err->message)
        memcpy(err->message, line, length + 1);
    else
        snprintf(err->message, sizeof err->message, "%.*s...%.*s", kept_head, line, kept_tail,
                 line + length - kept_tail);
    text_make_printable(err->message);
}

void error_set(spw_error *err, spw_status status, const char *format, ...) {
    if (!err)
        return;
    va_list args;
    va_start(args, format);
    compose(err, NULL, format, args);
    va_end(args);
    err->status = status;
}

void error_set_errno(spw_error *err, spw_status status, const char *format, ...) {
    if (!err)
        return;
    char storage[128];
    const char *cause = strerror_r(errno, storage, sizeof storage);
    va_list args;
    va_start(args, format);
    compose(err, cause, format, args);
    va_end(args);
    err->status = status;
}

void error_prefix(spw_error *err, const char *format, ...) {
    if (!err)
        return;
    va_list args;
    va_start(args, format);
    compose(err, err->message, format, args);
    va_end(args);
}
