#include "deltas.h"

#include "synthetic.h"
#include "testing.h"

#include <stdlib.h>

static spw_status keep_record(void *context, slice record, spw_error *err) {
    record_list *list = context;
    if (!ARRAY_RESERVE(list->records, list->capacity, list->count))
        return FAIL_MEMORY(err);
    buffer *copy = &list->records[list->count++];
    *copy = (buffer){0};
    buffer_put(copy, record.data, record.size);
    return buffer_status(copy, err);
}

record_sink record_list_sink(record_list *list) {
    return (record_sink){keep_record, list};
}

void record_list_free(record_list *list) {
    for (size_t i = 0; i < list->count; i++)
        buffer_free(&list->records[i]);
    free(list->records);
    *list = (record_list){0};
}

spw_delta_stats encode_delta(codec *c, const model *base, const model *next, spw_encoding encoding,
                             record_list *out) {
    encoder_config config = {.codec = c,
                             .next = &next->manifest,
                             .base = base,
                             .base_digest = base ? digest_of(base) : (spw_digest){{0}},
                             .encoding = encoding,
                             .sink = record_list_sink(out)};
    spw_delta_stats stats;
    assert_ok(encode_model(&config, next, &stats, &test_error));
    return stats;
}

spw_status stage_delta(replica *r, const record_list *delta, spw_error *err) {
    TRY(replica_begin_applying(r, buffer_slice(&delta->records[0]), err));
    for (size_t i = 1; i + 1 < delta->count; i++) {
        slice segment = buffer_slice(&delta->records[i]);
        TRY(applier_feed(r->applier, &segment, 1, err));
    }
    spw_digest expected;
    TRY(trailer_read(buffer_slice(&delta->records[delta->count - 1]), &expected, err));
    return replica_check_applied(r, &expected, err);
}

void reseal_record(buffer *record) {
    record->size -= RECORD_FRAME_BYTES - RECORD_HEAD_BYTES;
    assert_ok(record_finish(record, &test_error));
}
