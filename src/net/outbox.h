/* The frames that a connection has yet to send. It does no I/O.
 *
 * A job or a result can take a minute on a thin link. So those frames wait in a queue of their own,
 * which leaves in small FRAGMENT frames, and any other frame goes out between two of them. */
#pragma once

#include "protocol/message.h"

#define FRAME_HEAD_BYTES 5
#define FRAGMENT_BYTES (16 * KIB - FRAME_HEAD_BYTES) /* with its head, one TLS record */

typedef struct {
    buffer bytes;
    size_t taken;
} byte_queue;

/* All zeros is an empty outbox. */
typedef struct {
    byte_queue ready, jobs;
    bool is_cut; /* the last fragment may have ended within a frame */
} outbox;

void outbox_free(outbox *o);

/* A NULL message is a heartbeat. Returns the frame's size, or zero if memory ran out. */
size_t outbox_put(outbox *o, const message *m, feature_set features);
size_t outbox_size(const outbox *o);
/* The bytes to send next. They stay first until they are taken, though they may move. */
slice outbox_peek(outbox *o);
void outbox_take(outbox *o, size_t size);

/* Also frees a large buffer once it is empty. */
void buffer_drop_front(buffer *bytes, size_t size);
