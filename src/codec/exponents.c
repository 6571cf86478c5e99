#include "codec/exponents.h"

#include "codec/kernels/kernel.h"

/* A table that is not itself compressed has no higher symbol. In BF16, that is any weight below 4.
 */
#define HIGHEST_SYMBOL 128
#define LONGEST_CODE 11
#define PART_BYTES (128 * KIB)
#define STREAMS 4
#define PART_HEAD_BYTES 3
#define LITERALS_HEAD_BYTES 5

/* A symbol's share is how many of the longest codes would fit in the place of its own. */
typedef struct {
    uint8_t symbols[HIGHEST_SYMBOL + 1];
    unsigned count, highest;
    unsigned shares[HIGHEST_SYMBOL + 1];
    unsigned total;
} code_shape;

/* The sample misses rare exponents, so all from the lowest to the highest get a code, and zero. */
static bool list_symbols(const uint8_t *plane, size_t length, code_shape *shape) {
    const byte_range range = kernel_active()->range_of_bytes(plane, length);
    if (range.highest == 0 || range.highest > HIGHEST_SYMBOL)
        return false;
    *shape = (code_shape){.count = 1, .highest = range.highest};
    for (unsigned symbol = range.lowest; symbol <= range.highest; symbol++)
        shape->symbols[shape->count++] = (uint8_t)symbol;
    return true;
}

/* Starts with the longest codes, and keeps shortening the one that gains most for the room that it
 * takes. The longest always fits, so no room is left over. */
static void choose_shares(const byte_sample *sample, code_shape *shape) {
    unsigned *shares = shape->shares;
    shape->total = 1U << LONGEST_CODE;
    for (unsigned i = 0; i < shape->count; i++)
        shares[i] = 1;
    for (unsigned room = shape->total - shape->count; room;) {
        unsigned best = 0;
        uint64_t best_gain = 0;
        for (unsigned i = 0; i < shape->count; i++) {
            const uint64_t gain = (2 * (uint64_t)sample->counts[shape->symbols[i]] + 1)
                                      << LONGEST_CODE >>
                                  trailing_zeros(shares[i]);
            if (shares[i] <= room && shares[i] < shape->total / 2 && gain > best_gain) {
                best = i;
                best_gain = gain;
            }
        }
        room -= shares[best];
        shares[best] *= 2;
    }
    /* The format wants the longest codes to have a share of one. */
    unsigned all = 0;
    for (unsigned i = 0; i < shape->count; i++)
        all |= shares[i];
    for (unsigned i = 0; i < shape->count; i++)
        shares[i] >>= trailing_zeros(all);
    shape->total >>= trailing_zeros(all);
}

/* A stream is read backwards, so the later symbol is lower. */
static void fill_tables(const code_shape *shape, code_tables *codes) {
    uint64_t *singles = codes->singles;
    for (unsigned share = 1, taken = 0; share < shape->total; share *= 2) {
        for (unsigned i = 0; i < shape->count; i++) {
            if (shape->shares[i] != share)
                continue;
            singles[shape->symbols[i]] = (uint64_t)taken << (64 - trailing_zeros(shape->total)) |
                                         trailing_zeros(shape->total / share);
            taken += share;
        }
    }
    for (const uint8_t *later = shape->symbols; later < shape->symbols + shape->count; later++) {
        const uint64_t low_length = (uint8_t)singles[*later], low = singles[*later] - low_length;
        for (const uint8_t *each = shape->symbols; each < shape->symbols + shape->count; each++) {
            codes->pairs[*later << 8 | *each] =
                singles[*each] + (low >> singles[*each] % 64) + low_length;
        }
    }
}

/* Four bits for each symbol but the highest, whose share is what the others leave. */
static uint8_t *put_table(const code_shape *shape, uint8_t *out) {
    const unsigned listed = shape->highest, bytes = (listed + 1) / 2;
    *out++ = (uint8_t)(127 + listed);
    memset(out, 0, bytes);
    for (unsigned i = 0; i + 1 < shape->count; i++) {
        const unsigned symbol = shape->symbols[i];
        out[symbol / 2] |= (uint8_t)(bit_length(shape->shares[i]) << (symbol % 2 ? 0 : 4));
    }
    return out + bytes;
}

static uint8_t *put_stream(const uint8_t *symbols, size_t count, const code_tables *codes,
                           uint8_t *start) {
    bit_writer out = {.at = start, .limit = start + 2 * count + 1};
    kernel_active()->put_backwards(&out, symbols, count, codes);
    bits_put(&out, 1, 1);
    return start + bits_finish(&out, start);
}

/* Three sizes, and then four streams that each have a quarter of the symbols. */
static uint8_t *put_streams(const uint8_t *symbols, size_t length, const code_tables *codes,
                            uint8_t *sizes) {
    const size_t quarter = (length + STREAMS - 1) / STREAMS;
    uint8_t *out = sizes + (STREAMS - 1) * sizeof(uint16_t);
    for (size_t i = 0; i < STREAMS; i++) {
        uint8_t *start = out;
        out =
            put_stream(symbols + i * quarter, min_u64(quarter, length - i * quarter), codes, start);
        if (i + 1 < STREAMS)
            element_store(sizes, i, sizeof(uint16_t), (uint64_t)(out - start));
    }
    return out;
}

size_t exponents_compress(const uint8_t *plane, size_t length, const byte_sample *sample,
                          uint64_t pairs[PAIR_TABLE_ENTRIES], uint8_t *out) {
    code_shape shape;
    if (!list_symbols(plane, length, &shape))
        return 0;
    choose_shares(sample, &shape);
    code_tables codes = {.pairs = pairs};
    fill_tables(&shape, &codes);

    /* The magic number, and a frame of one segment whose size takes four bytes. */
    static const uint8_t head[] = {0x28, 0xB5, 0x2F, 0xFD, 0xA0};
    memcpy(out, head, sizeof head);
    element_store(out + sizeof head, 0, 4, length);
    uint8_t *at = out + sizeof head + 4;
    /* The parts are zstd's blocks. They are of one size, so that none is too short for 4 streams.
     */
    const size_t parts = (length + PART_BYTES - 1) / PART_BYTES;
    for (size_t part = 0; part < parts; part++) {
        const size_t from = length * part / parts, count = length * (part + 1) / parts - from;
        uint8_t *body = at + PART_HEAD_BYTES + LITERALS_HEAD_BYTES;
        uint8_t *end =
            put_streams(plane + from, count, &codes, part ? body : put_table(&shape, body));
        /* Coded literals, with a table of their own or the last part's, and sizes of 18 bits. */
        const uint64_t literals =
            (part ? 3 : 2) | 3 << 2 | count << 4 | (uint64_t)(end - body) << 22;
        *end++ = 0; /* no matches follow */
        const uint64_t size = (uint64_t)(end - at) - PART_HEAD_BYTES;
        if (size >= count)
            return 0;
        const uint64_t is_last = part + 1 == parts, is_compressed = 2 << 1;
        element_store(at, 0, 8, is_last | is_compressed | size << 3 | literals << 24);
        at = end;
    }
    return (size_t)(at - out);
}
