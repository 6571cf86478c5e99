/* The undo journals of a replica's last steps, kept for as long as a snapshot needs them. */
#pragma once

#include "codec/journal.h"

#define MAX_HISTORY_STEPS 64

/* All zeros is an empty history. */
typedef struct {
    uint64_t era; /* grows whenever it is emptied, which ends the snapshots that were open */
    unsigned readers;
    manifest tensors; /* that the journals refer to */
    journal steps[MAX_HISTORY_STEPS];
    size_t count;
    uint64_t bytes, last_step_bytes;
} history;

/* `m` describes the replica's weights. */
spw_status history_add_reader(history *h, const manifest *m, spw_error *err);
void history_remove_reader(history *h);
void history_forget(history *h);

/* Takes the entries of a step that is being committed, if there are readers. */
void history_add_step(history *h, journal *undo, const model *next);

/* Whether another step would take it past change_budget(). The readers should then finish first. */
bool history_is_full(const history *h);
