/* The actor's name; a count; for each version a byte of 1, its number plus one, and its digest; and
 * the payload. Counts, numbers and lengths are LEB128. */
#include "hub/jobs/stored_result.h"

void stored_result_write(const stored_result *result, buffer *out) {
    buffer_put_text(out, result->actor);
    buffer_put_varint(out, result->used_count);
    for (size_t i = 0; i < result->used_count; i++) {
        buffer_put_u8(out, 1);
        buffer_put_varint(out, result->used[i].version + 1);
        buffer_put(out, &result->used[i].digest, sizeof(spw_digest));
    }
    buffer_put_blob(out, result->payload.data, result->payload.size);
}

bool stored_result_read(slice bytes, stored_result *out) {
    reader in = reader_of(bytes);
    read_text(&in, out->actor, sizeof out->actor);
    out->used_count = read_bounded(&in, STORED_VERSIONS);
    for (size_t i = 0; i < out->used_count; i++) {
        read_u8(&in);
        out->used[i].version = read_bounded(&in, INT64_MAX) - 1;
        read_into(&in, &out->used[i].digest, sizeof(spw_digest));
    }
    out->payload = read_blob(&in);
    return reader_finished(&in);
}
