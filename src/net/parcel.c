#include "net/parcel.h"

#include <assert.h>
#include <stdlib.h>

/* Pieces may arrive before their hashes, but no more than this many ahead. */
#define MAX_UNHASHED 4096
/* One parcel's task hashes no more pieces than this, so that others get their turn at the disk. */
#define HASHES_PER_TASK 64
#define ANNOUNCE_BACKLOG (64 * KIB)
#define ANNOUNCE_BATCH 64
#define ANNOUNCE_WAIT_MS 100

/* Below `hashed`, the hash is the sender's. From there on it is computed from the data received. */
struct piece {
    sha256 hash;
    bool present;
    uint8_t pending_writes;
};

typedef struct piece_write {
    struct piece_write *next;
    size_t index, size;
    uint8_t data[];
} piece_write;

/* A parcel has one task at a time. It opens the file, writes pieces, and then hashes some. */
typedef struct disk_work {
    task task;
    parcel *parcel;
    bool running;
    piece_write *queued, **queue_end; /* for the next task */

    file_opener open; /* NULL once the file is open */
    const void *context;
    file file;
    disk_room room;
    piece_write *writes;
    size_t first, count;
    uint64_t end; /* in bytes, of what may be hashed */
    sha256 hashes[HASHES_PER_TASK];
    spw_error failure;
} disk_work;

/* ---- Pieces ---------------------------------------------------------------------------------- */

bool parcel_has(const parcel *p, size_t index) {
    return index < p->capacity && p->pieces[index].present;
}

size_t parcel_piece_bytes(const parcel *p, size_t index) {
    return p->sealed ? min_u64(PIECE_BYTES, p->size - index * PIECE_BYTES) : PIECE_BYTES;
}

sha256 parcel_piece_hash(const parcel *p, size_t index) {
    assert(index < p->hashed);
    return p->pieces[index].hash;
}

static bool reserve(parcel *p, size_t index) {
    size_t before = p->capacity;
    if (!ARRAY_RESERVE(p->pieces, p->capacity, index)) {
        error_set(&p->failure, SPW_NO_MEMORY, "out of memory");
        return false;
    }
    memset(p->pieces + before, 0, (p->capacity - before) * sizeof *p->pieces);
    return true;
}

static void advance(parcel *p) {
    while (p->ready < p->hashed && p->pieces[p->ready].present &&
           !p->pieces[p->ready].pending_writes)
        p->ready++;
}

/* How many leading pieces were left by an earlier attempt, and have known hashes. */
static size_t checkable(const parcel *p) {
    return p->sealed && p->size <= p->leftover_bytes
               ? p->hashed
               : min_u64(p->hashed, p->leftover_bytes / PIECE_BYTES);
}

static size_t scannable(const parcel *p) {
    return (p->scan_bytes + (p->scan_is_final ? PIECE_BYTES - 1 : 0)) / PIECE_BYTES;
}

bool parcel_waits_for_disk(const parcel *p) {
    return p->work->running;
}

bool parcel_knows_what_it_lacks(const parcel *p) {
    /* After this many bad leftover pieces in a row, stop waiting for the rest. */
    const bool may_match = !p->sealed && (p->hashed + 1) * PIECE_BYTES <= p->leftover_bytes &&
                           p->seen + MAX_WANTED_RANGES > p->hashed;
    return p->opened && p->checked >= checkable(p) && !may_match;
}

/* ---- The disk -------------------------------------------------------------------------------- */

static spw_status use_disk(disk_work *w, spw_error *err) {
    if (w->open) {
        TRY(w->open(w->context, &w->file, err));
        w->room = disk_room_read(&w->file);
    }
    for (const piece_write *piece = w->writes; piece; piece = piece->next)
        TRY(file_write(&w->file, piece->index * PIECE_BYTES, piece->data, piece->size, err));
    for (size_t i = 0; i < w->count; i++) {
        uint8_t data[PIECE_BYTES];
        const uint64_t offset = (w->first + i) * PIECE_BYTES;
        const size_t size = min_u64(PIECE_BYTES, w->end - offset);
        TRY(file_read(&w->file, offset, data, size, err));
        w->hashes[i] = sha256_of((slice){data, size});
    }
    return SPW_OK;
}

static void run_work(task *t) {
    disk_work *w = (disk_work *)t;
    use_disk(w, &w->failure);
}

static void free_writes(parcel *p, piece_write *next) {
    /* Streams that were paused get no new event, so the loop must look at them before it sleeps. */
    p->loop->busy |= next && p->loop->unwritten_bytes > MAX_UNWRITTEN_BYTES;
    for (piece_write *piece; (piece = next); free(piece)) {
        next = piece->next;
        p->pieces[piece->index].pending_writes--;
        p->loop->unwritten_bytes -= piece->size;
    }
}

static void take_scanned(parcel *p, const disk_work *w) {
    for (size_t i = 0; i < w->count && reserve(p, p->hashed); i++)
        p->pieces[p->hashed++] = (struct piece){.hash = w->hashes[i], .present = true};
}

static void take_checked(parcel *p, const disk_work *w) {
    for (size_t i = 0; i < w->count; i++) {
        struct piece *piece = &p->pieces[p->checked++];
        if (sha256_equal(&piece->hash, &w->hashes[i])) {
            piece->present = true;
            p->seen = max_u64(p->seen, p->checked);
        }
    }
}

static void on_work_done(task *t);

static void start_work(parcel *p) {
    disk_work *w = p->work;
    assert(loop_is_held(p->loop));
    if (w->running)
        return;
    w->writes = w->queued;
    w->queued = NULL;
    w->queue_end = &w->queued;
    if (parcel_failed(p)) {
        free_writes(p, w->writes);
        return;
    }
    if (p->scan_is_final && p->hashed == scannable(p)) {
        p->sealed = true;
        p->size = p->scan_bytes;
    }
    w->first = p->scan_bytes ? p->hashed : p->checked;
    w->count = min_u64((p->scan_bytes ? scannable(p) : checkable(p)) - w->first, HASHES_PER_TASK);
    if (p->loop->stopping)
        w->count = 0; /* Hashing the rest of a large file would delay shutdown by minutes. */
    w->end = p->scan_bytes ? p->scan_bytes : parcel_known_bytes(p);
    if (!w->open && !w->writes && !w->count)
        return;
    w->running = true;
    w->task = (task){.run = run_work, .done = on_work_done};
    parcel_retain(p);
    loop_submit(p->loop, WORKER_FILES, &w->task);
}

static void on_work_done(task *t) {
    disk_work *w = (disk_work *)t;
    parcel *p = w->parcel;
    w->running = false;
    free_writes(p, w->writes);
    parcel_fail(p, &w->failure);
    if (p->references == 1)
        parcel_fail(p, &(spw_error){SPW_CANCELLED, "nobody needs the file any more"});
    if (!parcel_failed(p)) {
        if (w->open) {
            p->opened = true;
            p->file = w->file;
            p->leftover_bytes = w->file.size;
            p->room = w->room;
            w->open = NULL;
        }
        (p->scan_bytes ? take_scanned : take_checked)(p, w);
        advance(p);
    }
    start_work(p);
    parcel_release(&p);
}

/* ---- Opening and closing --------------------------------------------------------------------- */

spw_status parcel_adopt(loop *l, uint64_t id, file *f, parcel **out, spw_error *err) {
    parcel *p = calloc(1, sizeof *p);
    disk_work *w = calloc(1, sizeof *w);
    if (!p || !w) {
        free(p);
        free(w);
        return FAIL_MEMORY(err);
    }
    *w = (disk_work){.parcel = p, .queue_end = &w->queued, .file = *f};
    *p = (parcel){
        .loop = l, .id = id, .references = 1, .opened = f->path != NULL, .file = *f, .work = w};
    *f = (file){0};
    *out = p;
    return SPW_OK;
}

spw_status parcel_open(loop *l, uint64_t id, file_opener open, const void *context, parcel **out,
                       spw_error *err) {
    TRY(parcel_adopt(l, id, &(file){0}, out, err));
    (*out)->work->open = open;
    (*out)->work->context = context;
    start_work(*out);
    return SPW_OK;
}

spw_status open_scratch_file(const void *folder, file *out, spw_error *err) {
    return file_create_scratch(out, folder, err);
}

parcel *parcel_retain(parcel *p) {
    assert(loop_is_held(p->loop) && p->references > 0);
    p->references++;
    return p;
}

/* Closing a large file that has been deleted frees its blocks, which can take seconds. */
static void close_file(task *t) {
    file_close(&((disk_work *)t)->file);
}

static void free_parcel(task *t) {
    parcel *p = ((disk_work *)t)->parcel;
    free(p->pieces);
    free(p->work);
    free(p);
}

void parcel_release(parcel **holder) {
    parcel *p = *holder;
    *holder = NULL;
    if (!p || --p->references)
        return;
    assert(!p->work->running && !p->work->queued);
    p->work->task = (task){.run = close_file, .done = free_parcel};
    loop_submit(p->loop, WORKER_FILES, &p->work->task);
}

/* ---- Sending --------------------------------------------------------------------------------- */

void parcel_scan(parcel *p, uint64_t size, bool final) {
    assert(p->opened && size >= p->scan_bytes && size > 0);
    p->scan_bytes = size;
    p->scan_is_final = final;
    if (p->unhashed)
        p->hashed = p->ready = scannable(p);
    start_work(p);
}

/* Hashes are batched, because one alone takes a packet four times its size for every follower.
 * Batches start at one hash and double, so the first pieces are not delayed. */
static bool is_worth_announcing(const parcel *p, const announcer *state) {
    size_t untold = p->ready - state->told;
    return parcel_complete(p) || (untold && (untold >= min_u64(state->told, ANNOUNCE_BATCH) ||
                                             clock_ms() - state->told_at >= ANNOUNCE_WAIT_MS));
}

void parcel_announce(const parcel *p, announcer *state, conn *to) {
    parcel_announce_first(p, SIZE_MAX, state, to);
}

void parcel_announce_first(const parcel *p, size_t most, announcer *state, conn *to) {
    while (!state->finished && (state->told < most || most >= p->ready) &&
           is_worth_announcing(p, state) && conn_backlog(to) < ANNOUNCE_BACKLOG) {
        state->told_at = clock_ms();
        size_t count = min_u64(min_u64(p->ready, most) - state->told, MAX_HASHES);
        state->finished = parcel_complete(p) && state->told + count == p->ready;
        sha256 hashes[MAX_HASHES];
        for (size_t i = 0; i < count; i++)
            hashes[i] = p->pieces[state->told++].hash;
        const uint64_t size = state->finished ? p->size : 0;
        conn_send(to, &(message){MSG_HASHES, .hashes = {p->id, size, hashes, count}});
    }
}

/* ---- Receiving ------------------------------------------------------------------------------- */

static void learn_hash(parcel *p, const sha256 *hash) {
    struct piece *piece = &p->pieces[p->hashed++];
    if (piece->present && !sha256_equal(&piece->hash, hash)) {
        piece->present = false;
        p->forged = true;
    }
    piece->hash = *hash;
}

spw_status parcel_take_hashes(parcel *p, const msg_hashes *hashes, spw_error *err) {
    const uint64_t size = hashes->size, total = p->hashed + hashes->count;
    if (p->sealed || p->unhashed || total > MAX_PIECES ||
        (size && (size - 1) / PIECE_BYTES + 1 != total))
        return message_malformed(err);
    if (parcel_failed(p) || !reserve(p, total))
        return SPW_OK;
    p->sealed = size != 0;
    p->size = size;
    for (size_t i = 0; i < hashes->count; i++)
        learn_hash(p, &hashes->items[i]);
    advance(p);
    start_work(p);
    return SPW_OK;
}

/* With no hash to go by, a piece only has to fit the file. False if it does not. */
static bool fit_unhashed(parcel *p, size_t index, size_t size) {
    const uint64_t end = index * PIECE_BYTES + size;
    if (end == 0 || end > p->size_limit || (p->sealed && size != parcel_piece_bytes(p, index)))
        return false;
    if (size < PIECE_BYTES) {
        p->sealed = true;
        p->size = end;
        p->hashed = index + (size > 0);
    }
    return true;
}

void parcel_take_piece(parcel *p, size_t index, slice data) {
    if (parcel_failed(p) || parcel_has(p, index) ||
        index >= p->hashed + (p->sealed ? 0 : MAX_UNHASHED) || !reserve(p, index))
        return;
    struct piece *piece = &p->pieces[index];
    const sha256 hash = p->unhashed ? (sha256){0} : sha256_of(data);
    if (p->unhashed ? !fit_unhashed(p, index, data.size)
                    : index < p->hashed && !sha256_equal(&hash, &piece->hash)) {
        p->forged = true;
        return;
    }
    piece_write *write = malloc(sizeof *write + data.size);
    if (!write) {
        error_set(&p->failure, SPW_NO_MEMORY, "out of memory");
        return;
    }
    *write = (piece_write){.index = index, .size = data.size};
    memcpy(write->data, data.data, data.size);
    *p->work->queue_end = write;
    p->work->queue_end = &write->next;
    p->loop->unwritten_bytes += data.size;
    *piece = (struct piece){hash, true, piece->pending_writes + 1};
    p->seen = max_u64(p->seen, index + 1);
    while (p->unhashed && !p->sealed && parcel_has(p, p->hashed))
        p->hashed++;
    start_work(p);
}
