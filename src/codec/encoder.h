/* Turns weights into a delta's records. The bytes depend on the weights and on the ranges in
 * which they are put, not on the kernel or the number of threads. */
#pragma once

#include "codec/coverage.h"
#include "codec/journal.h"
#include "codec/segment.h"

/* All that these point to must outlive the encoder. */
typedef struct {
    codec *codec;
    const manifest *next;
    const model *base; /* NULL for an anchor */
    spw_digest base_digest;
    const coverage *held; /* if given, the only ranges of `base` that exist */
    spw_encoding encoding;
    bool without_integers; /* even for quantized weights, so that the first release can read it */
    record_sink sink;
    progress *progress;
    /* If given, a model in RAM, with `next` as its manifest, that becomes a copy of what is put.
     * Changes to the tensors that it borrows from `base` go into `undo`, if that is given. */
    model *copy;
    journal *undo;
} encoder_config;

typedef struct encoder encoder;

spw_status encoder_open(const encoder_config *config, encoder **out, spw_error *err);
void encoder_close(encoder *e);

spw_status encoder_write_header(encoder *e, spw_error *err);

/* Codes `length` units of a tensor of `next`, from `first` on. `data` is not used afterwards. */
spw_status encoder_put(encoder *e, const tensor_info *tensor, uint64_t first, uint64_t length,
                       const uint8_t *data, spw_error *err);

/* Codes every tensor. `weights` has the same tensors as `next`. */
spw_status encoder_put_model(encoder *e, const model *weights, spw_error *err);

/* Sends the segment in progress. An encoder of one shard ends with this, and sends no trailer. */
spw_status encoder_flush(encoder *e, spw_error *err);

/* Hands over the ranges that were put. The encoder can then only be closed. */
coverage encoder_take_coverage(encoder *e);

/* Checks that every element was put once, and sends the trailer. Ranges that start or end inside
 * a digest's chunk need a `copy`. */
spw_status encoder_finish(encoder *e, spw_delta_stats *stats, spw_error *err);

/* All the steps above, for a whole model. */
spw_status encode_model(const encoder_config *config, const model *weights, spw_delta_stats *stats,
                        spw_error *err);

/* Like encode_model(), but writes and syncs a new file instead of using the config's sink. */
spw_status encode_to_file(encoder_config config, const model *weights, const char *path,
                          spw_delta_stats *stats, spw_error *err);
