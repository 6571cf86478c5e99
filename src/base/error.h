/* An error is a status and a message, to which callers add context on the way up. */
#pragma once

#include "sparrow.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void error_set(spw_error *err, spw_status status, const char *format, ...) PRINTF_LIKE(3);

/* Appends the text for errno. */
void error_set_errno(spw_error *err, spw_status status, const char *format, ...) PRINTF_LIKE(3);

/* Puts "context: " before the message. */
void error_prefix(spw_error *err, const char *format, ...) PRINTF_LIKE(2);

/* These are macros so that readers and analysers see which status comes back. */
#define FAIL(err, status, ...) (error_set(err, status, __VA_ARGS__), (status))
#define FAIL_ERRNO(err, status, ...) (error_set_errno(err, status, __VA_ARGS__), (status))
#define FAIL_MEMORY(err) FAIL(err, SPW_NO_MEMORY, "out of memory")

#define TRY(call)                                                                                  \
    do {                                                                                           \
        spw_status tried_ = (call);                                                                \
        if (tried_ != SPW_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

/* Copies a saved error to `err`, which may be NULL, and returns its status. */
static inline spw_status error_copy(spw_error *err, const spw_error *from) {
    if (err)
        *err = *from;
    return from->status;
}
