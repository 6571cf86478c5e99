#include "store/damage.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

#define MAX_TEXT (2 * PATH_MAX)

const char *damage_kind_name(damage_kind kind) {
    static const char *const names[DAMAGE_KINDS] = {"anchor", "delta", "record", "ledger",
                                                    "credential"};
    return names[kind];
}

void damage_found(damage_log *d, damage_kind kind, const char *format, ...) {
    char text[MAX_TEXT];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    d->found[kind]++;
    error_set(&d->last, SPW_FORMAT, "%s", text);
    log_line(d->log, "found a damaged file: %s", text);
}

void damage_mended(damage_log *d, damage_kind kind, const char *format, ...) {
    char text[MAX_TEXT];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    d->mended[kind]++;
    log_line(d->log, "mended: %s. Check the disk", text);
}
