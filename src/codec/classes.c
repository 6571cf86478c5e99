#include "codec/classes.h"

#define EXPONENTS 256
#define SAMPLES 1024
#define CHANGE_SAMPLES 512
/* Costs are in 1/65536 of a bit. */
#define ONE_BIT ((int64_t)1 << 16)
/* The approximate cost of coding one more class's count and parameters. */
#define CLASS_COST (20 * ONE_BIT)

typedef struct {
    int64_t elements, changes;
    int64_t size_bits; /* the bit lengths of the changes' sizes, added up */
    unsigned first_exponent;
} band;

static int64_t log2_fixed(int64_t value) {
    unsigned whole = bit_length((uint64_t)value / 2);
    int64_t fraction = (value * ONE_BIT >> whole) - ONE_BIT;
    /* A parabola approximates log2 between two powers of two, to within 0.008 bits. */
    return whole * ONE_BIT + fraction + fraction * (ONE_BIT - fraction) / ONE_BIT * 347 / 1000;
}

static int64_t position_cost(const band *b) {
    return b->changes ? b->changes * (log2_fixed(b->elements) - log2_fixed(b->changes)) : 0;
}

static band merged(const band *a, const band *b) {
    return (band){a->elements + b->elements, a->changes + b->changes, a->size_bits + b->size_bits,
                  a->first_exponent};
}

/* The bits lost by giving two bands one Rice parameter for gaps, and one for sizes. */
static int64_t merge_cost(const band *a, const band *b) {
    band both = merged(a, b);
    int64_t cost = position_cost(&both) - position_cost(a) - position_cost(b);
    if (a->changes && b->changes) {
        int64_t spread = 256 * a->size_bits / a->changes - 256 * b->size_bits / b->changes;
        cost += a->changes * b->changes * spread * spread / both.changes / 2;
    }
    return cost;
}

static unsigned exponent_of(const dtype *type, uint64_t bits) {
    return (unsigned)(bits >> type->exponent_shift) & ((1U << type->exponent_bits) - 1);
}

ALWAYS_INLINE void survey(const dtype *type, unsigned width, const uint8_t *base,
                          const uint8_t *next, size_t length, const uint32_t *positions,
                          size_t changed, band bands[EXPONENTS]) {
    /* Odd strides do not keep to one column of a matrix. */
    size_t stride = changed / CHANGE_SAMPLES | 1;
    for (size_t i = 0; i < changed; i += stride) {
        band *b = &bands[exponent_of(type, element_load(base, positions[i], width))];
        uint32_t size = difference_size(pattern_difference(base, next, positions[i], width));
        b->changes += (int64_t)stride;
        b->size_bits += (int64_t)stride * (bit_length(2 * (uint64_t)size + 1) - 1);
    }
    stride = length / SAMPLES | 1;
    for (size_t i = 0; i < length; i += stride)
        bands[exponent_of(type, element_load(base, i, width))].elements += (int64_t)stride;

    /* The sample misses rare exponents, so estimate them. Weights are spread evenly near zero,
     * which gives each exponent about half as many elements as the one above it. */
    for (unsigned e = EXPONENTS; e-- > 0;) {
        band *b = &bands[e];
        int64_t expected = e + 1 < EXPONENTS ? bands[e + 1].elements / 2 : 0;
        if (stride > 1 && b->elements < 16 * (int64_t)stride && expected < 16 * (int64_t)stride)
            b->elements = (b->elements + 3 * expected) / 4;
        b->elements = b->elements > b->changes ? b->elements : b->changes;
        b->first_exponent = e;
    }
}

/* Returns the lowest exponent of the window in which edges may lie. The window ends just above all
 * but 1/64 of the changes, so that a few large outliers cannot pull it away from the rest. */
static unsigned place_window(const band bands[EXPONENTS], size_t changed) {
    unsigned top = EXPONENTS - 1;
    for (int64_t above = 0; top > 0; top--) {
        above += bands[top].changes;
        if (above * 64 > (int64_t)changed)
            break;
    }
    return (unsigned)min_u64(max_u64(top + 3, WINDOW_EXPONENTS), EXPONENTS) - WINDOW_EXPONENTS;
}

class_edges classes_choose(const dtype *type, const uint8_t *base, const uint8_t *next,
                           size_t length, const uint32_t *positions, size_t changed, size_t scale) {
    band all[EXPONENTS] = {0};
    WITH_CONSTANT_WIDTH(type->width,
                        survey(type, WIDTH, base, next, length, positions, changed, all));
    unsigned lowest = place_window(all, changed);
    band *bands = all + lowest;
    for (unsigned e = 0; e < lowest; e++)
        bands[0] = merged(&bands[0], &all[e]);
    for (unsigned e = lowest + WINDOW_EXPONENTS; e < EXPONENTS; e++)
        bands[WINDOW_EXPONENTS - 1] = merged(&bands[WINDOW_EXPONENTS - 1], &all[e]);

    /* Merge the most alike neighbours until each class left pays for itself. */
    unsigned count = WINDOW_EXPONENTS;
    int64_t costs[WINDOW_EXPONENTS];
    for (unsigned i = 0; i + 1 < count; i++)
        costs[i] = merge_cost(&bands[i], &bands[i + 1]);
    while (count > 1) {
        unsigned best = 0;
        for (unsigned i = 1; i + 1 < count; i++)
            best = costs[i] < costs[best] ? i : best;
        if (count <= CLASS_LIMIT && costs[best] * (int64_t)scale > CLASS_COST)
            break;
        bands[best] = merged(&bands[best], &bands[best + 1]);
        count--;
        for (unsigned i = best + 1; i < count; i++) {
            bands[i] = bands[i + 1];
            costs[i - 1] = costs[i];
        }
        for (unsigned i = best ? best - 1 : 0; i <= best && i + 1 < count; i++)
            costs[i] = merge_cost(&bands[i], &bands[i + 1]);
    }

    class_edges classes = {.count = count};
    for (unsigned i = 1; i < count; i++)
        classes.edges[i - 1] = (uint8_t)bands[i].first_exponent;
    return classes;
}

classifier classes_sorter(const class_edges *classes, const dtype *type) {
    classifier sorter = {.width = type->width,
                         .exponent_shift = type->exponent_shift,
                         .exponent_mask = (uint8_t)((1U << type->exponent_bits) - 1),
                         .lowest = classes->count > 1 ? classes->edges[0] - 1 : 0};
    for (unsigned i = 0; i < WINDOW_EXPONENTS; i++)
        for (unsigned edge = 0; edge + 1 < classes->count; edge++)
            sorter.class_of[i] += classes->edges[edge] <= sorter.lowest + i;
    return sorter;
}

void classes_put(bit_writer *out, const class_edges *classes) {
    bits_put(out, classes->count - 1, CLASS_PLANES);
    if (classes->count > 1)
        bits_put(out, classes->edges[0], 8);
    for (unsigned i = 1; i + 1 < classes->count; i++)
        bits_put_rice(out, classes->edges[i] - classes->edges[i - 1] - 1U, 0);
}

class_edges classes_get(bit_reader *in) {
    class_edges classes = {.count = bits_get(in, CLASS_PLANES) + 1};
    uint64_t edge = 0;
    for (unsigned i = 0; i + 1 < classes.count; i++) {
        edge += i ? (uint64_t)bits_get_rice(in, 0) + 1 : bits_get(in, 8);
        classes.edges[i] = (uint8_t)edge;
        if (edge == 0 || edge >= EXPONENTS || edge - classes.edges[0] >= WINDOW_EXPONENTS - 1)
            bits_fail(in);
    }
    return classes;
}
