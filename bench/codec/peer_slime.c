/* slime: for each tensor that changed, the XOR of its bytes as one zstd frame, and its hash. */
#include "peer.h"

static bool write_xor(uint16_t *restrict out, const uint16_t *a, const uint16_t *b, size_t length) {
    uint16_t any = 0;
    for (size_t i = 0; i < length; i++) {
        out[i] = a[i] ^ b[i];
        any |= out[i];
    }
    return any != 0;
}

static void xor_in_place(uint16_t *restrict weights, const uint16_t *flips, size_t length) {
    for (size_t i = 0; i < length; i++)
        weights[i] ^= flips[i];
}

static void encode(workspace *work, const pair *versions, codec *workers) {
    (void)workers;
    const manifest *m = manifest_of(&versions->next);
    hash128 sum = 0;
    buffer_clear(&work->plain);
    for (size_t t = 0; t < m->tensor_count; t++) {
        const uint16_t *base = elements_of(&versions->base, t);
        const uint16_t *next = elements_of(&versions->next, t);
        const size_t length = tensor_length(&m->tensors[t]);
        uint16_t *flips = room_in(&work->plain, m->tensors[t].bytes);
        range_hasher hasher = tensor_hasher(&versions->next, t);
        bool changed = false;
        for (size_t at = 0; at < length; at += CHUNK_ELEMENTS) {
            size_t part = min_u64(CHUNK_ELEMENTS, length - at);
            changed |= write_xor(flips + at, base + at, next + at, part);
            hasher_advance(&hasher, (at + part) * sizeof *next);
        }
        sum += hasher.whole;
        slice plain = {(const uint8_t *)flips, m->tensors[t].bytes};
        buffer_put_varint(&work->delta.table, changed ? peer_compress(work, plain) : 0);
        if (changed)
            buffer_put(&work->delta.table, &hasher.whole, sizeof hasher.whole);
    }
    peer_seal(work, versions, sum);
}

static void apply(workspace *work, replica *follower) {
    const manifest *m = manifest_of(follower);
    reader table = peer_begin_applying(work, follower);
    reader body = reader_of(buffer_slice(&work->delta.body));
    hash128 sum = 0;
    for (size_t t = 0; t < m->tensor_count; t++) {
        range_hasher hasher = tensor_hasher(follower, t);
        slice frame = read_slice(&body, read_varint(&table));
        if (frame.size) {
            const uint16_t *flips = (const uint16_t *)peer_decompress(work, frame);
            const size_t length = tensor_length(&m->tensors[t]);
            for (size_t at = 0; at < length; at += CHUNK_ELEMENTS) {
                size_t part = min_u64(CHUNK_ELEMENTS, length - at);
                xor_in_place(elements_of(follower, t) + at, flips + at, part);
                hasher_advance(&hasher, (at + part) * sizeof *flips);
            }
            hash128 expected;
            read_into(&table, &expected, sizeof expected);
            if (hasher.whole != expected)
                die("slime's \"%s\" has the wrong hash", m->tensors[t].name);
        }
        hasher_advance(&hasher, m->tensors[t].bytes);
        sum += hasher.whole;
    }
    peer_check_applied(work, follower, sum);
}

const contender peer_slime = {.name = "slime",
                              .threads = 1,
                              .peer = true,
                              .compresses = true,
                              .encode = encode,
                              .apply = apply};
