/* A pin is an empty object that keeps one version from retention. Each call can block. */
#pragma once

#include "bucket/index.h"

#define MAX_PINS 4096

typedef struct {
    int64_t numbers[MAX_PINS]; /* in rising order */
    size_t count;
} pin_list;

spw_status pins_read(const s3_session *s, pin_list *out, spw_error *err);
/* Fails unless the bucket still retains that version. */
spw_status pins_add(const s3_session *s, int64_t number, spw_error *err);
spw_status pins_remove(const s3_session *s, int64_t number, spw_error *err);
