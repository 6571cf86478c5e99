/* What the files of this folder share, under the loop's lock. */
#pragma once

#include "base/log.h"
#include "bucket/pins.h"
#include "delivery/offload.h"
#include "hub/storage/storage.h"
#include "net/https_worker.h"

typedef struct {
    loop *loop;
    const logger *log;
    storage *storage;
    const char *run;

    bucket_settings settings; /* each task takes a copy, since the keys are renewed */
    bucket_contents contents; /* ahead of the bucket's index while `is_unrecorded` is set */
    bool is_unrecorded;
    pin_list pins;
    bucket_health health;
    spw_error last_failure;
    bool wants_sweep; /* parts were left behind, or are said to be missing */
} mirror_state;

/* Ends the streak, or extends it. A cancelled request says nothing about the bucket. */
static inline void mirror_note_outcome(mirror_state *s, failure_streak *streak,
                                       const spw_error *outcome) {
    if (outcome->status == SPW_OK) {
        *streak = (failure_streak){0};
    } else if (outcome->status != SPW_CANCELLED) {
        streak_extend(streak, s->loop->now);
        s->last_failure = *outcome;
    }
}

/* Marks the files that nothing needs any more, as of the pins that were read last. */
static inline spw_status mirror_retire(mirror_state *s) {
    const bucket_needs needs = {&s->storage->catalog, s->pins.numbers, s->pins.count};
    return contents_retire(&s->contents, &needs, time(NULL), NULL);
}
