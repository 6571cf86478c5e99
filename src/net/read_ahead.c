#include "net/read_ahead.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Beyond this for a whole loop, each receiver has only one piece waiting. */
#define SHARED_BYTES (16 * MIB)

typedef struct piece_run {
    task task;
    parcel *parcel;
    uint64_t first;
    size_t bytes, sent_bytes;
    bool loaded;
    atomic_bool abandoned; /* the worker reads this without the lock */
    spw_error failure;
    uint8_t data[];
} piece_run;

static void free_run(piece_run *run) {
    run->parcel->loop->read_ahead_bytes -= run->bytes;
    parcel_release(&run->parcel);
    free(run);
}

static void load(task *t) {
    piece_run *run = (piece_run *)t;
    if (!run->abandoned)
        file_read(&run->parcel->file, run->first * PIECE_BYTES, run->data, run->bytes,
                  &run->failure);
}

static void on_loaded(task *t) {
    piece_run *run = (piece_run *)t;
    run->loaded = true;
    parcel_fail(run->parcel, &run->failure);
    if (run->abandoned)
        free_run(run);
}

size_t read_ahead_room(const read_ahead *r, const loop *l) {
    if (l->read_ahead_bytes >= SHARED_BYTES)
        return read_ahead_is_empty(r);
    return r->runs[1] ? 0 : SIZE_MAX;
}

void read_ahead_add(read_ahead *r, parcel *p, uint64_t first, size_t count) {
    assert(!r->runs[1] && count > 0 && first + count <= p->ready);
    const size_t bytes = (count - 1) * PIECE_BYTES + parcel_piece_bytes(p, first + count - 1);
    piece_run *run = malloc(sizeof *run + bytes);
    if (!run) {
        error_set(&p->failure, SPW_NO_MEMORY, "out of memory");
        return;
    }
    *run = (piece_run){{.run = load, .done = on_loaded}, parcel_retain(p), first, .bytes = bytes};
    r->runs[r->runs[0] != NULL] = run;
    p->loop->read_ahead_bytes += bytes;
    loop_submit(p->loop, WORKER_FILES, &run->task);
}

bool read_ahead_is_loading(const read_ahead *r) {
    return r->runs[0] && !r->runs[0]->loaded;
}

bool read_ahead_peek(const read_ahead *r, msg_piece *out) {
    const piece_run *run = r->runs[0];
    if (!run || !run->loaded || parcel_failed(run->parcel))
        return false;
    const slice data = {run->data + run->sent_bytes,
                        min_u64(PIECE_BYTES, run->bytes - run->sent_bytes)};
    *out = (msg_piece){run->parcel->id, run->first + run->sent_bytes / PIECE_BYTES, data};
    return true;
}

static void drop_run(read_ahead *r) {
    if (r->runs[0]->loaded)
        free_run(r->runs[0]);
    else
        r->runs[0]->abandoned = true;
    *r = (read_ahead){{r->runs[1], NULL}};
}

void read_ahead_drop_piece(read_ahead *r) {
    r->runs[0]->sent_bytes += PIECE_BYTES;
    if (r->runs[0]->sent_bytes >= r->runs[0]->bytes)
        drop_run(r);
}

void read_ahead_clear(read_ahead *r) {
    while (!read_ahead_is_empty(r))
        drop_run(r);
}
