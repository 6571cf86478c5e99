/* Every element, as byte planes under zstd. Rotating left by one bit first puts the whole
 * exponent of a BF16 or F32 into the top plane, the only one that compresses. */
#include "codec/encodings.h"

#include <stdlib.h>
/* Stable since zstd 1.4, though its name, ZSTD_c_literalCompressionMode, is for static links. */
#define LITERAL_COMPRESSION ZSTD_c_experimentalParam5
#define ENABLED 1

#define SAMPLE_RUNS 32
#define SAMPLE_RUN_BYTES 64

ALWAYS_INLINE void split(const uint8_t *restrict data, size_t length, uint8_t *restrict planes,
                         unsigned width) {
    for (size_t i = 0; i < length; i++) {
        if (width == 2) {
            /* Compilers vectorise this common case better as words. */
            const uint16_t unit = (uint16_t)element_load(data, i, 2);
            planes[i] = (uint8_t)(unit << 1 | unit >> 15);
            planes[length + i] = (uint8_t)(unit >> 7);
            continue;
        }
        for (size_t plane = 0; plane < width; plane++)
            planes[plane * length + i] =
                (uint8_t)(data[i * width + plane] << 1 |
                          data[i * width + (plane + width - 1) % width] >> 7);
    }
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
        /* A stride would otherwise turn off the Huffman codes, which are all of the gain. */
        if (!ZSTD_isError(ZSTD_CCtx_setParameter(compressor, LITERAL_COMPRESSION, ENABLED)))
            ZSTD_CCtx_setParameter(compressor, ZSTD_c_targetLength, 256);
    }
    return compressor;
}

/* Whether a sample's bytes are equal about as seldom as random ones, as a mantissa's are. */
static bool looks_random(const uint8_t *plane, size_t length) {
    const size_t samples = (size_t)SAMPLE_RUNS * SAMPLE_RUN_BYTES;
    if (length < 8 * samples)
        return false;
    uint16_t counts[256] = {0};
    size_t pairs = 0;
    for (size_t run = 0; run < SAMPLE_RUNS; run++)
        for (size_t i = 0; i < SAMPLE_RUN_BYTES; i++)
            pairs += counts[plane[run * (length / SAMPLE_RUNS) + i]]++;
    return pairs < samples * samples / 2 / 256 * 9 / 8;
}

spw_status dense_encode(block_coder *coder, const block *b, const uint8_t *next, uint8_t *payload,
                        size_t *size, spw_error *err) {
    if (!coder->compressor && !(coder->compressor = create_compressor()))
        return FAIL_MEMORY(err);
    const unsigned width = b->tensor->type->width;
    WITH_CONSTANT_WIDTH(width, split(next, b->length, coder->planes, WIDTH));
    uint8_t *out = payload;
    for (size_t i = 0; i < width; i++) {
        const uint8_t *plane = coder->planes + i * b->length;
        size_t packed = looks_random(plane, b->length)
                            ? b->length
                            : ZSTD_compress2(coder->compressor, coder->spare, sizeof coder->spare,
                                             plane, b->length);
        if (ZSTD_isError(packed))
            return FAIL(err, SPW_NO_MEMORY, "zstd failed: %s", ZSTD_getErrorName(packed));
        bool raw = packed >= b->length;
        out = varint_store(out, raw ? 0 : packed);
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
