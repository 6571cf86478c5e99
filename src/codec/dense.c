/* Every element, as byte planes under zstd. Rotating left by one bit first puts the whole
 * exponent of a BF16 or F32 into the top plane, the only one that compresses. */
#include "codec/encodings.h"
#include "codec/exponents.h"

#define SAMPLE_RUNS ((size_t)64)
#define RUN_BYTES ((size_t)64)
#define SAMPLES (SAMPLE_RUNS * RUN_BYTES)

ALWAYS_INLINE void split(const uint8_t *restrict data, size_t length, uint8_t *restrict planes,
                         unsigned width) {
    for (size_t i = 0; i < length; i++)
        for (size_t plane = 0; plane < width; plane++)
            planes[plane * length + i] =
                (uint8_t)(data[i * width + plane] << 1 |
                          data[i * width + (plane + width - 1) % width] >> 7);
}

ALWAYS_INLINE void join(const uint8_t *restrict planes, size_t length, uint8_t *restrict data,
                        unsigned width) {
    for (size_t i = 0; i < length; i++)
        for (size_t plane = 0; plane < width; plane++)
            data[i * width + plane] = (uint8_t)(planes[plane * length + i] >> 1 |
                                                planes[(plane + 1) % width * length + i] << 7);
}

/* In weights, nearly all of zstd's matches are coincidences that cost more than the bytes they
 * replace. These settings make it find little but long runs. */
static ZSTD_CCtx *create_compressor(void) {
    ZSTD_CCtx *compressor = ZSTD_createCCtx();
    if (compressor) {
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_compressionLevel, 1);
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_minMatch, 7);
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_hashLog, 6);
    }
    return compressor;
}

/* False if the plane is too short to be worth sampling, or has long runs, as padding does. */
static bool take_sample(const uint8_t *plane, size_t length, byte_sample *sample) {
    *sample = (byte_sample){0};
    if (length < 4 * SAMPLES)
        return false;
    for (size_t i = 0; i < SAMPLE_RUNS; i++) {
        const uint8_t *run = plane + (length - RUN_BYTES) * i / (SAMPLE_RUNS - 1);
        if (memcmp(run, run + 1, RUN_BYTES - 1) == 0)
            return false;
        for (size_t at = 0; at < RUN_BYTES; at++)
            sample->counts[run[at]]++;
    }
    return true;
}

/* Whether two of its bytes are equal about as seldom as random ones, as in a mantissa. */
static bool looks_random(const byte_sample *sample) {
    uint64_t equal = 0;
    for (size_t value = 0; value < 256; value++)
        equal += (uint64_t)sample->counts[value] * sample->counts[value];
    return equal - SAMPLES < SAMPLES * SAMPLES / 256 * 17 / 16;
}

/* Compresses into the coder's `spare`. Returns a size, which is `length` or more if that does not
 * pay, or one of zstd's errors. */
static size_t compress_plane(block_coder *coder, const uint8_t *plane, size_t length) {
    byte_sample sample;
    if (take_sample(plane, length, &sample)) {
        if (looks_random(&sample))
            return length;
        const size_t size =
            exponents_compress(plane, length, &sample, coder->pairs, (uint8_t *)coder->spare);
        if (size)
            return size;
    }
    return ZSTD_compress2(coder->compressor, coder->spare, sizeof coder->spare, plane, length);
}

/* Hashes each chunk while it is in the cache. */
static void split_words(block_coder *coder, const block *b, const uint8_t *next, uint8_t *low,
                        range_hasher *hasher) {
    lookahead ahead = lookahead_start(next, next, block_bytes(b));
    for (size_t at = 0; at < b->length; at += TILE_ELEMENTS) {
        const size_t length = min_u64(TILE_ELEMENTS, b->length - at);
        coder->kernel->split_words(next + 2 * at, length, low + at, coder->planes + b->length + at);
        ahead.at = 2 * (at + length);
        ahead.end = ahead.size;
        hasher_advance_and_fetch(hasher, ahead.at, &ahead);
    }
}

spw_status dense_encode(block_coder *coder, const block *b, const uint8_t *next,
                        range_hasher *hasher, uint8_t *payload, size_t *size, spw_error *err) {
    if (!coder->compressor && !(coder->compressor = create_compressor()))
        return FAIL_MEMORY(err);
    const unsigned width = b->tensor->type->width;
    /* The low bytes of 16-bit weights seldom compress, so they go straight to where they stay. */
    uint8_t *lowest = width == 2 ? payload + 1 : coder->planes;
    if (width == 2)
        split_words(coder, b, next, lowest, hasher);
    else
        WITH_CONSTANT_WIDTH(width, split(next, b->length, coder->planes, WIDTH));
    uint8_t *out = payload;
    for (size_t i = 0; i < width; i++) {
        const uint8_t *plane = i ? coder->planes + i * b->length : lowest;
        size_t packed = compress_plane(coder, plane, b->length);
        if (ZSTD_isError(packed))
            return FAIL(err, SPW_NO_MEMORY, "zstd failed: %s", ZSTD_getErrorName(packed));
        bool raw = packed >= b->length;
        out = varint_store(out, raw ? 0 : packed);
        if (!raw || plane != out)
            memcpy(out, raw ? plane : (const uint8_t *)coder->spare, raw ? b->length : packed);
        out += raw ? b->length : packed;
    }
    *size = (size_t)(out - payload);
    return SPW_OK;
}

spw_status dense_decode(block_coder *coder, const block *b, uint8_t *data, spw_error *err) {
    if (!coder->decompressor && !(coder->decompressor = ZSTD_createDCtx()))
        return FAIL_MEMORY(err);
    const unsigned width = b->tensor->type->width;
    reader in = reader_of(b->payload);
    for (size_t i = 0; i < width; i++) {
        uint8_t *plane = coder->planes + i * b->length;
        slice frame = read_blob(&in);
        if (frame.size == 0)
            read_into(&in, plane, b->length);
        else if (ZSTD_decompressDCtx(coder->decompressor, plane, b->length, frame.data,
                                     frame.size) != b->length)
            in.failed = true;
    }
    if (!reader_finished(&in))
        return FAIL(err, SPW_FORMAT, "a dense block is damaged");
    WITH_CONSTANT_WIDTH(width, join(coder->planes, b->length, data, WIDTH));
    return SPW_OK;
}
