/* Sparrow as a contender: the library's encoder, and a follower's replica with its undo journal. */
#include "contender.h"

static spw_status keep_record(void *context, slice record, spw_error *err) {
    workspace *work = context;
    record_kind kind = record.data[0];
    buffer *part = kind == RECORD_HEADER    ? &work->delta.header
                   : kind == RECORD_TRAILER ? &work->delta.trailer
                                            : &work->delta.body;
    buffer_put(part, record.data, record.size);
    if (kind == RECORD_SEGMENT)
        buffer_put_u64(&work->segment_sizes, record.size);
    TRY(buffer_status(&work->segment_sizes, err));
    return buffer_status(part, err);
}

static void encode(workspace *work, const replica *base, const replica *next, codec *workers,
                   spw_encoding encoding) {
    encoder_config config = {.codec = workers,
                             .next = manifest_of(next),
                             .base = base ? &base->weights : NULL,
                             .encoding = encoding,
                             .sink = {keep_record, work}};
    if (base)
        config.base_digest = base->digest;
    spw_delta_stats stats;
    buffer_clear(&work->segment_sizes);
    MUST(encode_model(&config, &next->weights, &stats, &err));
}

static void encode_adaptive(workspace *work, const pair *versions, codec *workers) {
    encode(work, &versions->base, &versions->next, workers, SPW_ADAPTIVE);
}

static void encode_varint(workspace *work, const pair *versions, codec *workers) {
    encode(work, &versions->base, &versions->next, workers, SPW_VARINT);
}

static void encode_anchor(workspace *work, const pair *versions, codec *workers) {
    encode(work, NULL, &versions->next, workers, SPW_ADAPTIVE);
}

void sparrow_stage(workspace *work, replica *follower) {
    const size_t count = work->segment_sizes.size / sizeof(uint64_t);
    reader body = reader_of(buffer_slice(&work->delta.body));
    buffer_clear(&work->segments);
    for (size_t i = 0; i < count; i++) {
        slice segment = read_slice(&body, element_load(work->segment_sizes.data, i, 8));
        buffer_put(&work->segments, &segment, sizeof segment);
    }
    MUST(buffer_status(&work->segments, &err));

    spw_digest expected;
    MUST(replica_begin_applying(follower, buffer_slice(&work->delta.header), &err));
    MUST(applier_feed(follower->applier, (const slice *)work->segments.data, count, &err));
    MUST(trailer_read(buffer_slice(&work->delta.trailer), &expected, &err));
    MUST(replica_check_applied(follower, &expected, &err));
}

static void apply(workspace *work, replica *follower) {
    sparrow_stage(work, follower);
    replica_commit(follower);
}

const contender sparrow_adaptive = {
    .name = "Sparrow", .threads = 1, .encode = encode_adaptive, .apply = apply};
const contender sparrow_two_threads = {
    .name = "Sparrow, two threads", .threads = 2, .encode = encode_adaptive, .apply = apply};
const contender sparrow_varint = {
    .name = "Sparrow, varint", .threads = 1, .encode = encode_varint, .apply = apply};
const contender sparrow_anchor = {
    .name = "anchor", .threads = 1, .encode = encode_anchor, .apply = apply};
