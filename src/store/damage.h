/* Counts the damage that a hub has found in its folder, and tells its log. One thread at a time may
 * use it. */
#pragma once

#include "base/log.h"

typedef enum {
    DAMAGE_ANCHOR,
    DAMAGE_DELTA,
    DAMAGE_RECORD,
    DAMAGE_LEDGER,
    DAMAGE_CREDENTIAL,
    DAMAGE_KINDS
} damage_kind;

typedef struct {
    const logger *log;
    uint64_t found[DAMAGE_KINDS], mended[DAMAGE_KINDS];
    spw_error last; /* its message is the last finding, or is empty */
} damage_log;

const char *damage_kind_name(damage_kind kind);

/* The text names the file. */
void damage_found(damage_log *d, damage_kind kind, const char *format, ...) PRINTF_LIKE(3);
/* The file was replaced, or the hub now does without it. The text says which. */
void damage_mended(damage_log *d, damage_kind kind, const char *format, ...) PRINTF_LIKE(3);
