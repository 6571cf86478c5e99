/* Codes each change given the base.
 *
 * An optimizer moves every weight by a similar amount, so the chance that a rounded weight changes
 * depends on its exponent, which the receiver knows. Elements are sorted into classes by exponent,
 * and a change is located by its rank within its class. */
#include "codec/encodings.h"

/* Edges are chosen once this many changes are known, while their tiles are still in cache. */
#define CHANGES_TO_CHOOSE_CLASSES 256
#define END_MARK UINT32_MAX

/* Chooses the classes from the first `scanned` elements, and ranks the changes found in them. */
static void choose_classes_and_rank(conditioned_scanner *s, block_coder *coder, size_t scanned) {
    ranked_changes *c = &s->changes;
    const dtype *type = s->block->tensor->type;
    s->classes = classes_choose(type, c->base, c->next, scanned, coder->positions, coder->changed,
                                s->block->length / scanned);
    ranked_changes_sort_by(c, classes_sorter(&s->classes, type));
    for (size_t at = 0, from = 0, to = 0; at < scanned; at += TILE_ELEMENTS, from = to) {
        while (to < coder->changed && coder->positions[to] < at + TILE_ELEMENTS)
            to++;
        coder->kernel->index_tile(c->base + at * type->width, min_u64(TILE_ELEMENTS, scanned - at),
                                  &c->sorter, &coder->index);
        coder->kernel->rank(&coder->index, c, from, to);
    }
}

void conditioned_start(conditioned_scanner *s, block_coder *coder, const block *b,
                       const uint8_t *base, const uint8_t *next) {
    coder->index.ahead = lookahead_start(base, next, block_bytes(b));
    *s = (conditioned_scanner){.block = b,
                               .changes = {.base = base,
                                           .next = next,
                                           .positions = coder->positions,
                                           .classes = coder->classes,
                                           .ranks = coder->ranks,
                                           .differences = coder->differences}};
}

void conditioned_scan(conditioned_scanner *s, block_coder *coder, size_t at, size_t length) {
    const kernel *k = coder->kernel;
    const unsigned width = s->block->tensor->type->width;
    const uint8_t *base = s->changes.base + at * width, *next = s->changes.next + at * width;
    const size_t before = coder->changed;
    uint32_t *positions = coder->positions + before;
    if (s->classes.count) {
        coder->changed += k->scan_tile(base, next, length, &s->changes.sorter, &coder->index,
                                       (uint32_t)at, positions);
        k->rank(&coder->index, &s->changes, before, coder->changed);
        return;
    }
    coder->changed += k->find_changes(base, next, length, width, (uint32_t)at, positions);
    if (coder->changed >= (at + length < s->block->length ? CHANGES_TO_CHOOSE_CLASSES : 1))
        choose_classes_and_rank(s, coder, at + length);
}

/* The Rice parameter for a class's change count, derived from the block's total. */
static unsigned count_parameter(size_t changed, unsigned classes) {
    return bit_length(changed / classes / 2);
}

size_t conditioned_encode(const conditioned_scanner *s, block_coder *coder, uint8_t *payload) {
    bit_writer out = {.at = payload, .limit = payload + block_bytes(s->block)};
    classes_put(&out, &s->classes);
    for (unsigned class = 0; class < s->classes.count; class++) {
        size_t count = coder->kernel->pick_class(&s->changes, coder->changed, class,
                                                 coder->class_ranks, coder->class_differences);
        if (class + 1 < s->classes.count)
            bits_put_rice(&out, (uint32_t)count, count_parameter(coder->changed, s->classes.count));
        if (count)
            coder->kernel->put_class(&out, coder->class_ranks, coder->class_differences, count,
                                     coder->spare);
    }
    return bits_finish(&out, payload);
}

/* Reads every class's ranks and differences, and fills `starts` with each class's offset. */
static bool parse(block_coder *coder, const block *b, class_edges *classes,
                  size_t starts[CLASS_LIMIT]) {
    bit_reader in = block_bits(coder, b);
    *classes = classes_get(&in);
    size_t left = b->changed, start = 0;
    for (unsigned class = 0; class < classes->count; class++) {
        size_t count = class + 1 < classes->count
                           ? bits_get_rice(&in, count_parameter(b->changed, classes->count))
                           : left;
        if (count > left || bits_failed(&in))
            return false;
        if (count && coder->kernel->get_class(&in, coder->class_ranks + start,
                                              coder->class_differences + start, count,
                                              &coder->index.ahead) > b->length)
            return false;
        starts[class] = start;
        coder->class_ranks[start + count] = END_MARK;
        start += count + 1;
        left -= count;
    }
    return bits_ended(&in);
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

/* A short tile's last group is filled up with zeros, which a damaged rank can name. */
static bool lie_within(const uint32_t *positions, size_t count, size_t length) {
    for (size_t i = 0; i < count; i++)
        if (positions[i] >= length)
            return false;
    return true;
}

bool conditioned_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher) {
    class_edges classes;
    parsed_changes changes = {.ranks = coder->class_ranks, .differences = coder->class_differences};
    coder->index.ahead = lookahead_start(data, data, block_bytes(b));
    if (!parse(coder, b, &classes, changes.next))
        return false;
    changes.classes = classes.count;
    const classifier sorter = classes_sorter(&classes, b->tensor->type);
    const unsigned width = sorter.width;
    for (size_t at = 0; at < b->length && coder->changed < b->changed; at += TILE_ELEMENTS) {
        size_t length = min_u64(TILE_ELEMENTS, b->length - at);
        coder->kernel->index_tile(data + at * width, length, &sorter, &coder->index);
        uint32_t *positions = coder->positions + coder->changed;
        size_t count = coder->kernel->select(&coder->index, &changes, (uint32_t)at, positions,
                                             coder->differences);
        if (length % GROUP_ELEMENTS && !lie_within(positions, count, b->length))
            return false;
        WITH_CONSTANT_WIDTH(width, add_differences(coder, coder->differences, count, data, WIDTH));
        hasher_advance_and_fetch(hasher, (at + length) * width, &coder->index.ahead);
    }
    return coder->changed == b->changed;
}
