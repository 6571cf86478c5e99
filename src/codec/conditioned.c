/* Codes each change given the base.
 *
 * An optimizer moves every weight by about as much, so the chance that a rounded one changes
 * follows from its exponent, which the receiver knows. Elements are sorted into classes by
 * exponent, and a change is placed by its rank within its class. */
#include "codec/encodings.h"
#include "codec/list.h"

/* Edges are chosen once this many changes are known, while their tiles are still in cache. */
#define PILOT_CHANGES 256
#define END_MARK UINT32_MAX

void conditioned_rank(conditioned_ranker *r, block_coder *coder, size_t scanned) {
    const dtype *type = r->block->tensor->type;
    const size_t length = r->block->length;
    if (r->classes.count == 0) {
        if (coder->changed < (scanned < length ? PILOT_CHANGES : 1))
            return;
        r->classes = classes_choose(type, r->base, r->next, scanned, coder->positions,
                                    coder->changed, length / scanned);
        r->sorter = classes_sorter(&r->classes, type);
    }
    for (; r->indexed < scanned; r->indexed += TILE_ELEMENTS) {
        size_t end = coder->changed;
        if (r->indexed + TILE_ELEMENTS < scanned)
            for (end = r->ranked;
                 end < coder->changed && coder->positions[end] < r->indexed + TILE_ELEMENTS;)
                end++;
        coder->kernel->index_tile(
            r->base + r->indexed * type->width, min_u64(TILE_ELEMENTS, length - r->indexed),
            &r->sorter, &coder->index, tile_after(r->base, r->indexed, length, type->width));
        coder->kernel->rank(&coder->index, r->earlier, coder->positions + r->ranked,
                            end - r->ranked, coder->classes + r->ranked, coder->ranks + r->ranked,
                            tile_after(r->next, r->indexed, length, type->width));
        for (unsigned class = 0; class < CLASS_LIMIT; class++)
            r->earlier[class] += coder->index.totals[class];
        r->ranked = end;
    }
}

/* Class c then lies from starts[c] to starts[c + 1]. */
ALWAYS_INLINE void sort_by_class(const conditioned_ranker *r, block_coder *coder, unsigned width,
                                 size_t starts[CLASS_LIMIT + 1]) {
    const size_t changed = coder->changed;
    const uint8_t *base = r->base, *next = r->next;
    size_t ends[CLASS_LIMIT];
    starts[0] = 0;
    for (unsigned class = 0; class < CLASS_LIMIT; class++) {
        uint32_t count = 0;
        for (size_t i = 0; i < changed; i++)
            count += coder->classes[i] == class;
        ends[class] = starts[class];
        starts[class + 1] = starts[class] + count;
    }
    for (size_t i = 0; i < changed; i++) {
        size_t to = ends[coder->classes[i]]++;
        coder->class_ranks[to] = coder->ranks[i];
        coder->class_differences[to] =
            (uint32_t)pattern_difference(base, next, coder->positions[i], width);
    }
}

/* Overwrites both lists. */
static void put_class(bit_writer *out, uint32_t *restrict ranks, uint32_t *restrict differences,
                      size_t count, uint32_t *restrict spare) {
    uint32_t *gaps = spare;
    gaps[0] = ranks[0];
    for (size_t i = 1; i < count; i++)
        gaps[i] = ranks[i] - ranks[i - 1] - 1;
    list_put(out, gaps, count, ranks);

    for (size_t at = 0; at < count; at += 32) {
        unsigned run = (unsigned)min_u64(32, count - at);
        uint32_t signs = 0;
        for (unsigned i = 0; i < run; i++)
            signs |= differences[at + i] >> 31 << i;
        bits_put(out, signs, run);
    }
    for (size_t i = 0; i < count; i++)
        differences[i] = difference_size((int32_t)differences[i]);
    list_put(out, differences, count, spare);
}

/* Both sides derive the parameter for the classes' counts from the block's. */
static unsigned count_parameter(size_t changed, unsigned classes) {
    return bit_length(changed / classes / 2);
}

size_t conditioned_encode(const conditioned_ranker *r, block_coder *coder, uint8_t *payload) {
    size_t starts[CLASS_LIMIT + 1];
    WITH_CONSTANT_WIDTH(r->sorter.width, sort_by_class(r, coder, WIDTH, starts));
    bit_writer out = {.at = payload, .limit = payload + block_bytes(r->block)};
    classes_put(&out, &r->classes);
    for (unsigned class = 0; class < r->classes.count; class++) {
        size_t start = starts[class], count = starts[class + 1] - start;
        if (class + 1 < r->classes.count)
            bits_put_rice(&out, (uint32_t)count, count_parameter(coder->changed, r->classes.count));
        if (count)
            put_class(&out, coder->class_ranks + start, coder->class_differences + start, count,
                      coder->ranks);
    }
    if (out.at == out.limit)
        return SIZE_MAX;
    element_store(out.at, 0, 1, out.pending);
    return (size_t)(out.at - payload) + (out.pending_count > 0);
}

static void get_class(bit_reader *in, uint32_t *restrict ranks, uint32_t *restrict differences,
                      size_t count) {
    list_get(in, ranks, count);
    uint64_t after = 0;
    for (size_t i = 0; i < count; i++) {
        after += (uint64_t)ranks[i] + 1;
        ranks[i] = (uint32_t)after - 1;
    }
    if (after > BLOCK_MAX_LENGTH)
        bits_fail(in);

    bit_reader signs = *in;
    bits_skip(in, count);
    list_get(in, differences, count);
    for (size_t at = 0; at < count; at += 32) {
        unsigned run = (unsigned)min_u64(32, count - at);
        uint32_t negative = bits_get(&signs, run);
        for (unsigned i = 0; i < run; i++)
            differences[at + i] =
                negative >> i & 1 ? ~differences[at + i] : differences[at + i] + 1;
    }
}

/* Reads every class's ranks and differences, and says where each class's begin. */
static bool parse(block_coder *coder, const block *b, class_edges *classes,
                  size_t starts[CLASS_LIMIT]) {
    memcpy(coder->payload, b->payload.data, b->payload.size);
    memset(coder->payload + b->payload.size, 0, BITS_SLACK);
    bit_reader in = {.data = coder->payload, .limit = 8 * b->payload.size};
    *classes = classes_get(&in);
    size_t left = b->changed, start = 0;
    for (unsigned class = 0; class < classes->count; class++) {
        size_t count = class + 1 < classes->count
                           ? bits_get_rice(&in, count_parameter(b->changed, classes->count))
                           : left;
        if (count > left || bits_failed(&in))
            return false;
        if (count)
            get_class(&in, coder->class_ranks + start, coder->class_differences + start, count);
        starts[class] = start;
        coder->class_ranks[start + count] = END_MARK;
        start += count + 1;
        left -= count;
    }
    return !bits_failed(&in) && in.limit - in.position < 8;
}

ALWAYS_INLINE void add_differences(block_coder *coder, const uint32_t *differences, size_t count,
                                   uint8_t *data, unsigned width) {
    const uint32_t *positions = coder->positions + coder->changed;
    uint8_t *old_values = coder->old_values + coder->changed * width;
    for (size_t i = 0; i < count; i++) {
        uint64_t old = element_load(data, positions[i], width);
        element_store(data, positions[i], width, old + differences[i]);
        element_store(old_values, i, width, old);
    }
    coder->changed += count;
}

bool conditioned_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher) {
    class_edges classes;
    size_t next[CLASS_LIMIT];
    if (!parse(coder, b, &classes, next))
        return false;
    const classifier sorter = classes_sorter(&classes, b->tensor->type);
    const unsigned width = sorter.width;
    uint32_t earlier[CLASS_LIMIT] = {0};
    for (size_t at = 0; at < b->length && coder->changed < b->changed; at += TILE_ELEMENTS) {
        size_t length = min_u64(TILE_ELEMENTS, b->length - at);
        read_ahead ahead = tile_after(data, at, b->length, width);
        coder->kernel->index_tile(data + at * width, length, &sorter, &coder->index, ahead);
        ahead.at = ahead.end;
        for (unsigned class = 0; class < classes.count; class++) {
            uint32_t *positions = coder->positions + coder->changed;
            size_t count = coder->kernel->select(&coder->index, class, earlier[class],
                                                 coder->class_ranks + next[class], (uint32_t)at,
                                                 positions, &ahead);
            if (count && positions[count - 1] >= b->length)
                return false;
            WITH_CONSTANT_WIDTH(
                width,
                add_differences(coder, coder->class_differences + next[class], count, data, WIDTH));
            next[class] += count;
            earlier[class] += coder->index.totals[class];
        }
        hasher_advance(hasher, (at + length) * width);
    }
    return coder->changed == b->changed;
}
