/* A job's result as the ledger's file stores it. This is part of LEDGER_FORMAT, and must not follow
 * changes to the protocol's messages. */
#pragma once

#include "ledger/ledger.h"

#define STORED_ACTOR_NAME 64
#define STORED_VERSIONS 256

typedef struct {
    char actor[STORED_ACTOR_NAME + 1];
    ledger_weights used[STORED_VERSIONS];
    size_t used_count;
    slice payload;
} stored_result;

void stored_result_write(const stored_result *result, buffer *out);

/* The payload points into `bytes`. False if they are damaged. */
bool stored_result_read(slice bytes, stored_result *out);
