#include "net/parcel.h"

#include <stdlib.h>

/* Pieces may overtake their hashes by this many. */
#define MAX_UNHASHED 4096
/* This bounds the hashing that holds up a turn of the loop. */
#define SCAN_PIECES 128
#define ANNOUNCE_BACKLOG (64 * KIB)
#define ANNOUNCE_BATCH 64
#define ANNOUNCE_WAIT_MS 100

/* Below `hashed`, the hash is the true one. From there on it is that of what arrived. */
struct piece {
    sha256 hash;
    bool present;
};

spw_status parcel_open(uint64_t id, file *f, parcel **out, spw_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) {
        file_close(f);
        return FAIL_MEMORY(err);
    }
    **out = (parcel){.id = id, .file = *f, .references = 1, .leftover_bytes = f->size};
    *f = (file){0};
    return SPW_OK;
}

parcel *parcel_retain(parcel *p) {
    p->references++;
    return p;
}

void parcel_release(parcel **holder) {
    parcel *p = *holder;
    *holder = NULL;
    if (!p || --p->references)
        return;
    file_close(&p->file);
    free(p->pieces);
    free(p);
}

bool parcel_has(const parcel *p, size_t index) {
    return index < p->capacity && p->pieces[index].present;
}

size_t parcel_piece_bytes(const parcel *p, size_t index) {
    return p->sealed ? min_u64(PIECE_BYTES, p->size - index * PIECE_BYTES) : PIECE_BYTES;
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

static spw_status hash_from_file(const parcel *p, size_t index, size_t size, sha256 *hash,
                                 spw_error *err) {
    uint8_t data[PIECE_BYTES];
    TRY(file_read(&p->file, index * PIECE_BYTES, data, size, err));
    *hash = sha256_of((slice){data, size});
    return SPW_OK;
}

bool parcel_scan(parcel *p, uint64_t size, bool final) {
    size_t count = (size + (final ? PIECE_BYTES - 1 : 0)) / PIECE_BYTES;
    for (size_t budget = SCAN_PIECES; p->hashed < count && !parcel_failed(p); budget--) {
        if (budget == 0)
            return false;
        size_t bytes = min_u64(PIECE_BYTES, size - p->hashed * PIECE_BYTES);
        if (reserve(p, p->hashed) &&
            hash_from_file(p, p->hashed, bytes, &p->pieces[p->hashed].hash, &p->failure) == SPW_OK)
            p->pieces[p->hashed++].present = true;
        p->ready = p->hashed;
    }
    if (final && !parcel_failed(p)) {
        p->sealed = true;
        p->size = size;
    }
    return true;
}

/* Hashes cross the WAN for every follower, and one alone takes a packet four times its size.
 * Batches start at one and double, so the first pieces are not held up. */
static bool is_worth_announcing(const parcel *p, const announcer *state) {
    size_t untold = p->ready - state->told;
    return parcel_complete(p) || (untold && (untold >= min_u64(state->told, ANNOUNCE_BATCH) ||
                                             clock_ms() - state->told_at >= ANNOUNCE_WAIT_MS));
}

void parcel_announce(const parcel *p, announcer *state, conn *to) {
    while (!state->finished && is_worth_announcing(p, state) &&
           conn_backlog(to) < ANNOUNCE_BACKLOG) {
        state->told_at = clock_ms();
        size_t count = min_u64(p->ready - state->told, MAX_HASHES);
        state->finished = parcel_complete(p) && state->told + count == p->ready;
        sha256 hashes[MAX_HASHES];
        for (size_t i = 0; i < count; i++)
            hashes[i] = p->pieces[state->told++].hash;
        const uint64_t size = state->finished ? p->size : 0;
        conn_send(to, &(message){MSG_HASHES, .hashes = {p->id, size, hashes, count}});
    }
}

static void advance(parcel *p) {
    while (p->ready < p->hashed && p->pieces[p->ready].present)
        p->ready++;
}

static void learn_hash(parcel *p, const sha256 *hash) {
    size_t index = p->hashed++, bytes = parcel_piece_bytes(p, index);
    struct piece *piece = &p->pieces[index];
    if (piece->present) {
        piece->present = sha256_equal(&piece->hash, hash);
        p->forged |= !piece->present;
    } else if (index * PIECE_BYTES + bytes <= p->leftover_bytes) {
        piece->present = hash_from_file(p, index, bytes, &piece->hash, NULL) == SPW_OK &&
                         sha256_equal(&piece->hash, hash);
        p->seen = piece->present ? max_u64(p->seen, index + 1) : p->seen;
    }
    piece->hash = *hash;
}

spw_status parcel_take_hashes(parcel *p, const msg_hashes *hashes, spw_error *err) {
    const uint64_t size = hashes->size, total = p->hashed + hashes->count;
    if (p->sealed || total > MAX_PIECES || (size && (size - 1) / PIECE_BYTES + 1 != total))
        return message_malformed(err);
    if (parcel_failed(p) || !reserve(p, total))
        return SPW_OK;
    p->sealed = size != 0;
    p->size = size;
    for (size_t i = 0; i < hashes->count; i++)
        learn_hash(p, &hashes->items[i]);
    advance(p);
    return SPW_OK;
}

void parcel_take_piece(parcel *p, size_t index, slice data) {
    if (parcel_failed(p) || parcel_has(p, index) ||
        index >= p->hashed + (p->sealed ? 0 : MAX_UNHASHED) || !reserve(p, index))
        return;
    struct piece *piece = &p->pieces[index];
    sha256 hash = sha256_of(data);
    if (index < p->hashed && !sha256_equal(&hash, &piece->hash)) {
        p->forged = true;
        return;
    }
    if (file_write(&p->file, index * PIECE_BYTES, data.data, data.size, &p->failure) != SPW_OK)
        return;
    *piece = (struct piece){hash, true};
    p->seen = max_u64(p->seen, index + 1);
    advance(p);
}
