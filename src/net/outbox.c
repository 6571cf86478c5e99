#include "net/outbox.h"

#define KEPT_BUFFER_BYTES (128 * KIB)

void buffer_drop_front(buffer *bytes, size_t size) {
    if (size)
        memmove(bytes->data, bytes->data + size, bytes->size - size);
    bytes->size -= size;
    if (bytes->size == 0 && bytes->capacity > KEPT_BUFFER_BYTES)
        buffer_free(bytes);
}

static slice queued(const byte_queue *q) {
    return q->bytes.size ? (slice){q->bytes.data + q->taken, q->bytes.size - q->taken} : (slice){0};
}

static void take(byte_queue *q, size_t size) {
    q->taken += size;
    if (q->taken >= q->bytes.size / 2) {
        buffer_drop_front(&q->bytes, q->taken);
        q->taken = 0;
    }
}

static size_t put_frame(byte_queue *q, const message *m) {
    buffer *out = &q->bytes;
    const size_t start = out->size;
    buffer_put_u32(out, 0);
    buffer_put_u8(out, m ? (uint8_t)m->type : 0);
    if (m)
        message_encode(m, out);
    if (out->failed) {
        out->size = start;
        return 0;
    }
    element_store(out->data + start, 0, 4, out->size - start - FRAME_HEAD_BYTES);
    return out->size - start;
}

void outbox_free(outbox *o) {
    buffer_free(&o->ready.bytes);
    buffer_free(&o->jobs.bytes);
    *o = (outbox){0};
}

size_t outbox_put(outbox *o, const message *m, feature_set features) {
    const bool waits = m && (features & FEATURE_FRAGMENTS) && message_follows_jobs(m->type);
    return put_frame(waits ? &o->jobs : &o->ready, m);
}

size_t outbox_size(const outbox *o) {
    return queued(&o->ready).size + queued(&o->jobs).size;
}

/* A few small frames go as they are, which spares the receiver a buffer and a copy. */
static void move_next_jobs(outbox *o) {
    const slice all = queued(&o->jobs), next = {all.data, min_u64(all.size, FRAGMENT_BYTES)};
    if (o->is_cut || next.size < all.size)
        put_frame(&o->ready, &(message){MSG_FRAGMENT, .fragment = next});
    else
        buffer_put(&o->ready.bytes, next.data, next.size);
    if (o->ready.bytes.failed)
        return;
    o->is_cut = next.size < all.size;
    take(&o->jobs, next.size);
}

slice outbox_peek(outbox *o) {
    if (queued(&o->jobs).size && !queued(&o->ready).size)
        move_next_jobs(o);
    return queued(&o->ready);
}

void outbox_take(outbox *o, size_t size) {
    take(&o->ready, size);
}
