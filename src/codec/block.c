#include "codec/block.h"

#include "codec/encodings.h"

#include <stdlib.h>

const char *block_encoding_name(block_encoding encoding) {
    static const char *const names[] = {"same", "conditioned", "varint", "dense", "integer"};
    return names[encoding];
}

spw_status codec_open(codec *c, unsigned threads, spw_error *err) {
    *c = (codec){0};
    TRY(pool_open(threads, &c->workers, err));
    c->coders = aligned_alloc(_Alignof(block_coder), pool_size(c->workers) * sizeof *c->coders);
    if (!c->coders) {
        codec_close(c);
        return FAIL_MEMORY(err);
    }
    for (unsigned i = 0; i < pool_size(c->workers); i++) {
        c->coders[i].kernel = kernel_active();
        c->coders[i].compressor = NULL;
        c->coders[i].decompressor = NULL;
    }
    return SPW_OK;
}

void codec_close(codec *c) {
    for (unsigned i = 0; c->coders && i < pool_size(c->workers); i++) {
        ZSTD_freeCCtx(c->coders[i].compressor);
        ZSTD_freeDCtx(c->coders[i].decompressor);
    }
    free(c->coders);
    pool_close(c->workers);
    *c = (codec){0};
}

/* One pass, a tile at a time, so that memory is read once. `scanner` may be NULL. */
static void scan(block_coder *coder, const block *b, const uint8_t *base, const uint8_t *next,
                 range_hasher *hasher, conditioned_scanner *scanner) {
    const unsigned width = b->tensor->type->width;
    for (size_t at = 0; at < b->length; at += TILE_ELEMENTS) {
        size_t length = min_u64(TILE_ELEMENTS, b->length - at);
        if (scanner)
            conditioned_scan(scanner, coder, at, length);
        else
            coder->changed +=
                coder->kernel->find_changes(base + at * width, next + at * width, length, width,
                                            (uint32_t)at, coder->positions + coder->changed);
        hasher_advance_and_fetch(hasher, (at + length) * width,
                                 scanner ? &coder->index.ahead : NULL);
    }
}

static uint8_t *room_for_trial(block_coder *coder, const block *b, uint8_t *out) {
    return b->payload.size == SIZE_MAX ? out : coder->payload;
}

static void keep_if_smaller(block *b, block_encoding encoding, const uint8_t *payload, size_t size,
                            uint8_t *out) {
    if (size >= b->payload.size)
        return;
    if (payload != out)
        memcpy(out, payload, size);
    b->encoding = encoding;
    b->payload.size = size;
}

spw_status block_encode(block_coder *coder, block *b, spw_encoding wanted, const uint8_t *base,
                        const uint8_t *next, range_hasher *hasher, uint8_t *out, spw_error *err) {
    const dtype *type = b->tensor->type;
    conditioned_scanner scanner;
    conditioned_start(&scanner, coder, b, base, next);
    bool conditioned = wanted == SPW_ADAPTIVE && type->exponent_bits;
    coder->changed = 0;
    if (base)
        scan(coder, b, base, next, hasher, conditioned ? &scanner : NULL);
    b->changed = base ? coder->changed : b->length;
    b->encoding = BLOCK_SAME;
    b->payload = (slice){out, 0};

    bool sparse = base && wanted != SPW_DENSE;
    if (sparse && b->changed == 0)
        return SPW_OK;
    b->payload.size = SIZE_MAX;
    if (sparse && conditioned)
        keep_if_smaller(b, BLOCK_CONDITIONED, out, conditioned_encode(&scanner, coder, out), out);
    if (sparse && wanted == SPW_ADAPTIVE && b->may_be_integer)
        keep_if_smaller(b, BLOCK_INTEGER, out, integer_encode(coder, b, base, next, out), out);
    /* Varint and dense coding are tried only where they could be smaller. */
    if (sparse && b->payload.size > b->changed * (1U + type->width)) {
        uint8_t *trial = room_for_trial(coder, b, out);
        keep_if_smaller(b, BLOCK_VARINT, trial, varint_encode(coder, b, next, trial), out);
    }
    if (!sparse || (wanted == SPW_ADAPTIVE && b->payload.size > block_bytes(b) / 16)) {
        size_t size;
        uint8_t *trial = room_for_trial(coder, b, out);
        TRY(dense_encode(coder, b, next, hasher, trial, &size, err));
        keep_if_smaller(b, BLOCK_DENSE, trial, size, out);
    }
    hasher_advance(hasher, block_bytes(b));
    return SPW_OK;
}

ALWAYS_INLINE void overwrite(block_coder *coder, uint8_t *data, const uint8_t *next,
                             unsigned width) {
    for (size_t i = 0, count = coder->changed; i < count; i++) {
        size_t at = coder->positions[i];
        element_store(coder->old_values, i, width, element_load(data, at, width));
        element_store(data, at, width, element_load(next, at, width));
    }
}

void block_overwrite(block_coder *coder, uint8_t *data, const uint8_t *next, unsigned width) {
    WITH_CONSTANT_WIDTH(width, overwrite(coder, data, next, WIDTH));
}

bit_reader block_bits(block_coder *coder, const block *b) {
    memcpy(coder->payload, b->payload.data, b->payload.size);
    memset(coder->payload + b->payload.size, 0, BITS_SLACK);
    return (bit_reader){.data = coder->payload, .limit = 8 * b->payload.size};
}

ALWAYS_INLINE void write_in_order(block_coder *coder, const block *b, uint8_t *data,
                                  const uint32_t *differences, const uint8_t *values,
                                  range_hasher *hasher, unsigned width) {
    const uint32_t *positions = coder->positions;
    uint8_t *old_values = coder->old_values;
    const size_t count = b->changed, span = CHUNK_BYTES / width;
    for (size_t i = 0, end = span; i < count; end += span) {
        for (; i < count && positions[i] < end; i++) {
            const uint64_t old = element_load(data, positions[i], width);
            element_store(data, positions[i], width,
                          differences ? old + differences[i] : element_load(values, i, width));
            element_store(old_values, i, width, old);
        }
        hasher_advance(hasher, min_u64(end, b->length) * width);
    }
    coder->changed = count;
}

void block_write_in_order(block_coder *coder, const block *b, uint8_t *data,
                          const uint32_t *differences, const uint8_t *values,
                          range_hasher *hasher) {
    WITH_CONSTANT_WIDTH(b->tensor->type->width,
                        write_in_order(coder, b, data, differences, values, hasher, WIDTH));
}

static spw_status decode_dense(block_coder *coder, const block *b, uint8_t *data, bool undoable,
                               spw_error *err) {
    if (!undoable)
        return dense_decode(coder, b, data, err);
    const unsigned width = b->tensor->type->width;
    TRY(dense_decode(coder, b, coder->next, err));
    coder->changed =
        coder->kernel->find_changes(data, coder->next, b->length, width, 0, coder->positions);
    block_overwrite(coder, data, coder->next, width);
    return SPW_OK;
}

spw_status block_decode(block_coder *coder, const block *b, uint8_t *data, bool undoable,
                        range_hasher *hasher, spw_error *err) {
    coder->changed = 0;
    if (b->encoding == BLOCK_DENSE)
        TRY(decode_dense(coder, b, data, undoable, err));
    if ((b->encoding == BLOCK_CONDITIONED && !conditioned_decode(coder, b, data, hasher)) ||
        (b->encoding == BLOCK_INTEGER && !integer_decode(coder, b, data, hasher)) ||
        (b->encoding == BLOCK_VARINT && !varint_decode(coder, b, data, hasher)))
        return FAIL(err, SPW_FORMAT, "a %s block is damaged", block_encoding_name(b->encoding));
    hasher_advance(hasher, block_bytes(b));
    return SPW_OK;
}
