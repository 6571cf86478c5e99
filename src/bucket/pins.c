#include "bucket/pins.h"

#include "base/text.h"
#include "bucket/rebuild.h"

#include <inttypes.h>
#include <stdio.h>

static object_key pin_key(int64_t number) {
    object_key key;
    snprintf(key.text, sizeof key.text, PINS_FOLDER "%012" PRId64, number);
    return key;
}

/* A list that is too long fails, since retention must not run on a part of it. */
static spw_status take_name(void *context, const char *name, spw_error *err) {
    pin_list *pins = context;
    uint64_t number;
    if (!text_to_u64(name, &number) || number >= INT64_MAX)
        return SPW_OK;
    if (pins->count == MAX_PINS)
        return FAIL(err, SPW_REFUSED, "it has more than the limit of %d pins", MAX_PINS);
    pins->numbers[pins->count++] = (int64_t)number;
    return SPW_OK;
}

spw_status pins_read(const s3_session *s, pin_list *out, spw_error *err) {
    out->count = 0;
    return s3_list(s, PINS_FOLDER, take_name, out, err);
}

/* The hub reads the pins before it deletes a retired file. So a pin is sure to count if it was
 * there before any of its files was retired. */
static spw_status check_retained(const s3_session *s, int64_t number, spw_error *err) {
    bucket_index index = {0};
    spw_status status = rebuild_read_index(s, &index, err);
    contents_drop_retired(&index.contents, INT64_MAX);
    if (status == SPW_OK)
        status = rebuild_check(&index.contents, number, err);
    index_free(&index);
    return status;
}

static spw_status is_pinned(const s3_session *s, int64_t number, bool *found, size_t *count,
                            spw_error *err) {
    pin_list pins;
    TRY(pins_read(s, &pins, err));
    *found = false;
    *count = pins.count;
    for (size_t i = 0; i < pins.count; i++)
        *found |= pins.numbers[i] == number;
    return SPW_OK;
}

spw_status pins_add(const s3_session *s, int64_t number, spw_error *err) {
    bool found;
    size_t count;
    TRY(is_pinned(s, number, &found, &count, err));
    if (found)
        return SPW_OK;
    if (count == MAX_PINS)
        return FAIL(err, SPW_REFUSED, "it has the limit of %d pins", MAX_PINS);
    TRY(check_retained(s, number, err));
    TRY(s3_put(s, pin_key(number).text, (slice){0}, NULL, NULL, err));
    const spw_status status = check_retained(s, number, err);
    if (status != SPW_OK)
        s3_delete(s, pin_key(number).text, NULL);
    return status;
}

spw_status pins_remove(const s3_session *s, int64_t number, spw_error *err) {
    bool found;
    size_t count;
    TRY(is_pinned(s, number, &found, &count, err));
    if (!found)
        return FAIL(err, SPW_INVALID, "version %" PRId64 " is not pinned", number);
    return s3_delete(s, pin_key(number).text, err);
}
