#include "codec/coverage.h"

#include <stdlib.h>

typedef struct {
    uint64_t begin, end;
} range;

/* The ranges are sorted, and no two are adjacent. */
struct covered_ranges {
    range *ranges;
    size_t count, capacity;
};

spw_status coverage_open(coverage *c, const manifest *m, spw_error *err) {
    *c = (coverage){m, calloc(m->tensor_count + 1, sizeof *c->tensors)};
    return c->tensors ? SPW_OK : FAIL_MEMORY(err);
}

static size_t first_after(const struct covered_ranges *covered, uint64_t begin) {
    size_t low = 0, high = covered->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (covered->ranges[middle].begin <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

spw_status coverage_add(coverage *c, const block *b, spw_error *err) {
    struct covered_ranges *covered = &c->tensors[b->tensor - c->manifest->tensors];
    if (!ARRAY_RESERVE(covered->ranges, covered->capacity, covered->count))
        return FAIL_MEMORY(err);
    range added = {b->first, b->first + b->length}, *ranges = covered->ranges;
    size_t from = first_after(covered, added.begin), to = from;
    if ((from && ranges[from - 1].end > added.begin) ||
        (to < covered->count && ranges[to].begin < added.end))
        return FAIL(err, SPW_FORMAT, "part of tensor \"%s\" is given twice", b->tensor->name);
    if (from && ranges[from - 1].end == added.begin)
        added.begin = ranges[--from].begin;
    if (to < covered->count && ranges[to].begin == added.end)
        added.end = ranges[to++].end;
    if (from == to && covered->count == MAX_OPEN_RANGES)
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" comes in more pieces than the limit of %d",
                    b->tensor->name, MAX_OPEN_RANGES);
    memmove(ranges + from + 1, ranges + to, (covered->count - to) * sizeof *ranges);
    ranges[from] = added;
    covered->count += from + 1 - to;
    return SPW_OK;
}

bool coverage_has(const coverage *c, const tensor_info *tensor, const block *b) {
    const struct covered_ranges *covered = &c->tensors[tensor - c->manifest->tensors];
    size_t after = first_after(covered, b->first);
    return after && covered->ranges[after - 1].end >= b->first + b->length;
}

spw_status coverage_check_complete(const coverage *c, spw_error *err) {
    for (size_t i = 0; i < c->manifest->tensor_count; i++) {
        const tensor_info *tensor = &c->manifest->tensors[i];
        const struct covered_ranges *covered = &c->tensors[i];
        uint64_t length = covered->count ? covered->ranges[0].end - covered->ranges[0].begin : 0;
        if (length != tensor_length(tensor))
            return FAIL(err, SPW_FORMAT, "%s of tensor \"%s\" is missing", length ? "part" : "all",
                        tensor->name);
    }
    return SPW_OK;
}

void coverage_close(coverage *c) {
    for (size_t i = 0; c->tensors && i < c->manifest->tensor_count; i++)
        free(c->tensors[i].ranges);
    free(c->tensors);
    *c = (coverage){0};
}
