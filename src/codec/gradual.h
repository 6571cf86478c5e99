/* Writes a delta a slice at a time, so that the replica can take steps in between. It needs RAM for
 * one slice, whatever the model's size. */
#pragma once

#include "codec/snapshot.h"

/* With no `base`, it writes an anchor of the replica's weights as they are when it is opened. With
 * one, it writes the delta from that anchor to those weights.
 *
 * An excerpt ignores the replica's weights. It has the base's header and trailer, and the blocks of
 * the chosen tensors. */
typedef struct {
    replica *replica;
    const char *base; /* an anchor's path */
    spw_digest base_digest;
    bool is_excerpt;
    slice chosen; /* a bit for each tensor */
    record_sink sink;
    bool with_integers; /* whether quantized weights may have that encoding */
} gradual_config;

typedef struct gradual_writer gradual_writer;

/* It does no I/O. All that the config points to must outlive the writer. */
spw_status gradual_open(const gradual_config *config, gradual_writer **out, spw_error *err);
/* SPW_FORMAT means that the base is damaged. */
spw_status gradual_continue(gradual_writer *w, bool *finished, spw_error *err);
void gradual_close(gradual_writer *w);

static inline bool bit_is_set(slice bits, size_t index) {
    return index / 8 < bits.size && (bits.data[index / 8] >> index % 8 & 1);
}
