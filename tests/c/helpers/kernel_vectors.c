#include "kernel_vectors.h"

#include "checkpoint/dtype.h"
#include "seeded.h"

#include <stdio.h>
#include <stdlib.h>

/* Around the sizes of vectors, groups, runs of 16 groups, and the tile. */
static const size_t lengths[] = {1,
                                 15,
                                 16,
                                 31,
                                 33,
                                 63,
                                 64,
                                 65,
                                 127,
                                 128,
                                 1000,
                                 1023,
                                 1024,
                                 1025,
                                 4097,
                                 TILE_ELEMENTS - 1,
                                 TILE_ELEMENTS};
static const double shares[] = {0, 0.002, 0.07, 0.5, 1};
static const char *const floats[] = {"BF16", "F16", "F32", "F8_E4M3", "F8_E5M2", "F8_E8M0"};

#define FIRST ((uint32_t)(5 * TILE_ELEMENTS))

/* Misaligned bytes that end where their allocation does, so that a sanitizer sees any overrun. */
static uint8_t *allocate(size_t size) {
    uint8_t *memory = malloc(size + 1);
    if (!memory)
        abort();
    return memory + 1;
}

static bool finds_changes(const kernel *k, seeded *random, unsigned width, size_t length,
                          double share) {
    static uint32_t wanted[TILE_ELEMENTS];
    uint8_t *base = allocate(length * width), *next = allocate(length * width);
    seeded_fill(random, base, length * width);
    memcpy(next, base, length * width);
    size_t count = 0;
    for (uint32_t i = 0; i < length; i++) {
        if (seeded_fraction(random) < share) {
            next[i * width + seeded_below(random, width)] ^= 1U << seeded_below(random, 8);
            wanted[count++] = FIRST + i;
        }
    }
    uint32_t *found = calloc(count + POSITION_SLACK, sizeof *found);
    bool right = found && k->find_changes(base, next, length, width, FIRST, found) == count &&
                 memcmp(found, wanted, count * sizeof *found) == 0;
    free(found);
    free(base - 1);
    free(next - 1);
    return right;
}

static bool lists_set_bits(const kernel *k, seeded *random, size_t length, double share) {
    static uint32_t wanted[TILE_ELEMENTS];
    uint64_t bitmap[TILE_GROUPS] = {0};
    size_t count = 0;
    for (uint32_t i = 0; i < length; i++) {
        if (seeded_fraction(random) < share) {
            bitmap[i / 64] |= (uint64_t)1 << i % 64;
            wanted[count++] = i;
        }
    }
    uint32_t *found = calloc(count + POSITION_SLACK, sizeof *found);
    bool right = found && k->list_set_bits(bitmap, (length + 63) / 64, found) == count &&
                 memcmp(found, wanted, count * sizeof *found) == 0;
    free(found);
    return right;
}

/* A tile as the naive model sees it, and some of its elements. */
typedef struct {
    uint32_t earlier[CLASS_LIMIT], totals[CLASS_LIMIT];
    size_t count;
    uint32_t positions[TILE_ELEMENTS], ranks[TILE_ELEMENTS];
    uint8_t classes[TILE_ELEMENTS];
} ranking;

static classifier random_sorter(seeded *random, const dtype *type) {
    classifier sorter = {.width = type->width,
                         .exponent_shift = type->exponent_shift,
                         .exponent_mask = (uint8_t)((1U << type->exponent_bits) - 1)};
    sorter.lowest = (uint8_t)seeded_below(random, sorter.exponent_mask);
    const double rise = seeded_fraction(random);
    for (unsigned i = 1; i < WINDOW_EXPONENTS; i++)
        sorter.class_of[i] = (uint8_t)min_u64(
            CLASS_LIMIT - 1, sorter.class_of[i - 1] + (unsigned)(seeded_fraction(random) < rise));
    return sorter;
}

/* Exponents lie in and around the window, but for some outliers. Or else they are all the same,
 * which makes the counts as large as they can be. */
static void fill_tile(seeded *random, const classifier *sorter, uint8_t *base, size_t length) {
    const bool alike = seeded_below(random, 6) == 0;
    const uint64_t field = (uint64_t)sorter->exponent_mask << sorter->exponent_shift;
    for (size_t i = 0; i < length; i++) {
        uint64_t bits = seeded_next(random);
        uint64_t exponent = sorter->lowest + (alike ? 9 : seeded_below(random, 20) - 2);
        if (alike || seeded_below(random, 10))
            bits = (bits & ~field) | (exponent << sorter->exponent_shift & field);
        element_store(base, i, sorter->width, bits);
    }
}

static void rank_naively(ranking *r, seeded *random, const classifier *sorter, const uint8_t *base,
                         size_t length, double share) {
    r->count = 0;
    for (unsigned class = 0; class < CLASS_LIMIT; class++) {
        r->earlier[class] = (uint32_t)seeded_below(random, FIRST);
        r->totals[class] = 0;
    }
    for (uint32_t i = 0; i < length || i % GROUP_ELEMENTS; i++) {
        uint64_t bits = i < length ? element_load(base, i, sorter->width) : 0;
        uint64_t exponent = bits >> sorter->exponent_shift & sorter->exponent_mask;
        uint8_t class = sorter->class_of[min_u64(max_u64(exponent, sorter->lowest) - sorter->lowest,
                                                 WINDOW_EXPONENTS - 1)];
        if (i < length && seeded_fraction(random) < share) {
            r->positions[r->count] = i;
            r->classes[r->count] = class;
            r->ranks[r->count++] = r->earlier[class] + r->totals[class];
        }
        r->totals[class]++;
    }
}

static bool same_words(const uint32_t *a, const uint32_t *b, size_t count) {
    return memcmp(a, b, count * sizeof *a) == 0;
}

static bool selects(const kernel *k, tile_index *index, const ranking *r, const uint32_t *moves) {
    enum {
        ROOM = TILE_ELEMENTS + (size_t)2 * CLASS_LIMIT + CLASS_SLACK
    };
    static uint32_t ranks[ROOM], differences[ROOM], wanted[2][ROOM], found[2][ROOM];
    parsed_changes changes = {.ranks = ranks, .differences = differences, .classes = CLASS_LIMIT};
    size_t count = 0, ends[CLASS_LIMIT];
    for (size_t class = 0, at = 0; class < CLASS_LIMIT; class++) {
        changes.next[class] = at;
        changes.earlier[class] = r->earlier[class];
        for (size_t i = 0; i < r->count; i++) {
            if (r->classes[i] != class)
                continue;
            ranks[at] = r->ranks[i];
            wanted[1][count] = differences[at++] = moves[i];
            wanted[0][count++] = FIRST + r->positions[i];
        }
        ends[class] = at;
        ranks[at++] = r->earlier[class] + r->totals[class]; /* the next tile's first */
        ranks[at++] = UINT32_MAX;
    }
    bool right = k->select(index, &changes, FIRST, found[0], found[1]) == count;
    for (size_t class = 0; class < CLASS_LIMIT; class++)
        right &= changes.next[class] == ends[class] && changes.earlier[class] == ranks[ends[class]];
    return right && same_words(found[0], wanted[0], count) &&
           same_words(found[1], wanted[1], count);
}

static bool picks_and_codes(const kernel *k, const ranked_changes *changes, size_t count,
                            unsigned class) {
    static uint32_t gaps[TILE_ELEMENTS + CLASS_SLACK], differences[TILE_ELEMENTS + CLASS_SLACK],
        ranks[TILE_ELEMENTS + CLASS_SLACK];
    static uint8_t bits[TILE_ELEMENTS * 16];
    size_t picked = k->pick_class(changes, count, class, gaps, differences);
    if (picked) {
        bit_writer out = {.at = bits, .limit = bits + sizeof bits - BITS_SLACK};
        k->put_class(&out, gaps, differences, picked, ranks);
        bit_reader in = {.data = bits, .limit = 8 * (size_t)(out.at - bits) + out.pending_count};
        uint64_t after = k->get_class(&in, ranks, differences, picked, &(lookahead){0});
        if (after != ranks[picked - 1] + 1 || in.position != in.limit)
            return false;
    }
    size_t matched = 0;
    for (size_t i = 0; i < count; i++) {
        if (changes->classes[i] != class)
            continue;
        if (ranks[matched] != changes->ranks[i] || differences[matched] != changes->differences[i])
            return false;
        matched++;
    }
    return matched == picked;
}

/* Gives each chosen element a difference that fits its width, and is mostly small. */
static void change_tile(seeded *random, const ranking *r, unsigned width, uint8_t *next,
                        uint32_t *differences) {
    for (size_t i = 0; i < r->count; i++) {
        uint64_t most = seeded_below(random, 8) ? 1 : ((uint64_t)1 << (8 * width - 1)) - 1;
        uint32_t size = (uint32_t)(1 + seeded_below(random, most));
        differences[i] = seeded_below(random, 2) ? size : -size;
        size_t at = r->positions[i];
        element_store(next, at, width, element_load(next, at, width) + differences[i]);
    }
}

/* Returns the name of the call that went wrong, if one did. */
static const char *check_tile(const kernel *k, const ranking *wanted, const uint32_t *differences,
                              ranked_changes *changes, size_t length) {
    static tile_index index;
    static uint32_t found[TILE_ELEMENTS + POSITION_SLACK];
    const size_t count = wanted->count;
    index.ahead = lookahead_start(changes->base, changes->next, length * changes->sorter.width);
    if (k->scan_tile(changes->base, changes->next, length, &changes->sorter, &index, FIRST,
                     found) != count ||
        !same_words(index.totals, wanted->totals, CLASS_LIMIT))
        return "scan_tile";
    for (size_t i = 0; i < count; i++)
        if (found[i] != FIRST + wanted->positions[i])
            return "scan_tile";
    k->rank(&index, changes, 0, count);
    if (memcmp(changes->classes, wanted->classes, count) != 0 ||
        !same_words(changes->ranks, wanted->ranks, count) ||
        !same_words(changes->differences, differences, count))
        return "rank";
    memset(&index, 0xFF, sizeof index);
    index.ahead = lookahead_start(changes->base, changes->base, 0);
    k->index_tile(changes->base, length, &changes->sorter, &index);
    for (unsigned class = 0; class < CLASS_LIMIT; class++) {
        if (changes->earlier[class] != wanted->earlier[class] + wanted->totals[class])
            return "rank";
        if (index.totals[class] != wanted->totals[class])
            return "index_tile";
        if (!picks_and_codes(k, changes, count, class))
            return "pick_class, put_class or get_class";
    }
    return selects(k, &index, wanted, differences) ? NULL : "select";
}

static const char *ranks_and_selects(const kernel *k, seeded *random, const dtype *type,
                                     size_t length, double share) {
    static ranking wanted, found;
    static uint32_t wanted_differences[TILE_ELEMENTS], found_differences[TILE_ELEMENTS];
    const classifier sorter = random_sorter(random, type);
    uint8_t *base = allocate(length * type->width), *next = allocate(length * type->width);
    fill_tile(random, &sorter, base, length);
    rank_naively(&wanted, random, &sorter, base, length, share);
    memcpy(next, base, length * type->width);
    change_tile(random, &wanted, type->width, next, wanted_differences);

    ranked_changes changes = {.base = base,
                              .next = next,
                              .positions = wanted.positions,
                              .classes = found.classes,
                              .ranks = found.ranks,
                              .differences = found_differences};
    ranked_changes_sort_by(&changes, sorter);
    memcpy(changes.earlier, wanted.earlier, sizeof wanted.earlier);
    const char *fault = check_tile(k, &wanted, wanted_differences, &changes, length);
    free(base - 1);
    free(next - 1);
    return fault;
}

static const char *describe(const char *call, unsigned width, size_t length, double share) {
    static char text[160];
    snprintf(text, sizeof text, "%s is wrong for %zu elements of %u bytes, a share of %g taken",
             call, length, width, share);
    return text;
}

static const char *fault_at(const kernel *k, seeded *random, size_t length, double share) {
    for (unsigned width = 1; width <= 8; width *= 2)
        if (!finds_changes(k, random, width, length, share))
            return describe("find_changes", width, length, share);
    if (!lists_set_bits(k, random, length, share))
        return describe("list_set_bits", 0, length, share);
    for (size_t i = 0; i < 3 * COUNT_OF(floats); i++) {
        const dtype *type = dtype_named(floats[i / 3]);
        const char *call = ranks_and_selects(k, random, type, length, share);
        if (call)
            return describe(call, type->width, length, share);
    }
    return NULL;
}

const char *kernel_first_fault(const kernel *k) {
    seeded random = {1};
    const char *fault = NULL;
    for (size_t i = 0; !fault && i < COUNT_OF(lengths); i++)
        for (size_t j = 0; !fault && j < COUNT_OF(shares); j++)
            fault = fault_at(k, &random, lengths[i], shares[j]);
    return fault;
}
