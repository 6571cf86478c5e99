/* The encodings that are compared. */
#pragma once

#include "pair.h"

/* One delta. Its parts are sent one after another, so nobody pays for joining them. */
typedef struct {
    buffer header, trailer; /* Sparrow's records, for everyone: tensor names, shapes and digests */
    buffer table;           /* a peer's numbers for each tensor */
    buffer body, values;
} message;

/* Memory that is kept from round to round, so that only the first pays for it. */
typedef struct {
    message delta;
    buffer segment_sizes, segments;
    buffer positions, gaps, gathered, plain;
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
} workspace;

typedef struct {
    const char *name;
    unsigned threads;
    bool peer, compresses;
    /* Fills the empty `work->delta`. */
    void (*encode)(workspace *work, const pair *versions, codec *workers);
    /* Applies `work->delta`, and dies unless the result has the digest in its trailer. */
    void (*apply)(workspace *work, replica *follower);
} contender;

extern const contender sparrow_adaptive, sparrow_two_threads, sparrow_varint, sparrow_anchor;
extern const contender peer_int32, peer_paper, peer_pulse, peer_nemo, peer_slime;

/* All of Sparrow's `apply` but the commit, which is when a follower builds its patch. */
void sparrow_stage(workspace *work, replica *follower);

/* The `apply` of int32 + value without its header and digest. */
void int32_scatter(const workspace *work, replica *follower);

static inline void scatter(uint16_t *weights, const int32_t *indices, const uint16_t *values,
                           size_t count) {
    for (size_t i = 0; i < count; i++)
        weights[indices[i]] = values[i];
}

static inline uint64_t message_bytes(const message *m) {
    return DELTA_PREAMBLE_BYTES + m->header.size + m->table.size + m->body.size + m->values.size +
           m->trailer.size;
}

static inline void message_clear(message *m) {
    m->header.size = m->table.size = m->body.size = m->values.size = m->trailer.size = 0;
}
