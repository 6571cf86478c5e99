/* The peers that list their changes. All scan with Sparrow's kernel, and hash each chunk while it
 * is in the cache. */
#include "peer.h"

/* ---- Finding and writing changes ------------------------------------------------------------- */

typedef enum {
    NEW_VALUES,
    NEW_XOR_OLD
} value_form;

typedef struct {
    const uint32_t *positions;
    size_t count;
} changes;

/* Appends a tensor's changes to `positions` and `values`, and their number to the table. */
ALWAYS_INLINE changes scan_tensor(workspace *work, const pair *versions, size_t t, value_form form,
                                  buffer *positions, buffer *values, hash128 *sum) {
    const kernel *scanner = kernel_active();
    const uint16_t *base = elements_of(&versions->base, t), *next = elements_of(&versions->next, t);
    const size_t length = tensor_length(&manifest_of(&versions->next)->tensors[t]);
    uint32_t *found = room_in(positions, (length + POSITION_SLACK) * sizeof *found);
    uint16_t *gathered = room_in(values, length * sizeof *gathered);
    range_hasher hasher = tensor_hasher(&versions->next, t);
    size_t count = 0;
    for (size_t at = 0; at < length; at += CHUNK_ELEMENTS) {
        size_t part = min_u64(CHUNK_ELEMENTS, length - at);
        size_t end = count + scanner->find_changes((const uint8_t *)(base + at),
                                                   (const uint8_t *)(next + at), part, sizeof *next,
                                                   (uint32_t)at, found + count);
        for (; count < end; count++)
            gathered[count] = next[found[count]] ^ (form == NEW_XOR_OLD ? base[found[count]] : 0);
        hasher_advance(&hasher, (at + part) * sizeof *next);
    }
    *sum += hasher.whole;
    positions->size += count * sizeof *found;
    values->size += count * sizeof *gathered;
    buffer_put_varint(&work->delta.table, count);
    return (changes){found, count};
}

/* A span stays in the last cache. Hashing after each chunk instead made the peers a tenth slower:
 * a long run of writes keeps more misses in flight. */
#define SPAN_ELEMENTS (64 * CHUNK_ELEMENTS)

/* Takes a tensor's changes in ascending order, and hashes each span as they leave it. */
typedef struct {
    uint16_t *weights;
    size_t length, span_end;
    range_hasher *hasher;
} tensor_writer;

static tensor_writer writer_start(replica *follower, size_t t, range_hasher *hasher) {
    *hasher = tensor_hasher(follower, t);
    return (tensor_writer){elements_of(follower, t), tensor_length(hasher->tensor), SPAN_ELEMENTS,
                           hasher};
}

ALWAYS_INLINE uint16_t *writer_reach(tensor_writer *out, size_t position) {
    if (__builtin_expect(position >= out->span_end, 0)) {
        hasher_advance(out->hasher, position * sizeof *out->weights);
        out->span_end = (position / SPAN_ELEMENTS + 1) * SPAN_ELEMENTS;
    }
    return out->weights + position;
}

static hash128 writer_finish(const tensor_writer *out) {
    hasher_advance(out->hasher, out->length * sizeof *out->weights);
    return out->hasher->whole;
}

/* Appends gaps in the fewest bytes each, from `width` up, that hold them all, and notes that
 * width in the table. */
static void put_gaps(workspace *work, const uint32_t *gaps, size_t count, unsigned width) {
    uint32_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= gaps[i];
    while (width < sizeof bits && bits >> 8 * width)
        width *= 2;
    buffer_put_u8(&work->delta.table, (uint8_t)width);
    uint8_t *out = room_in(&work->plain, count * width);
    WITH_CONSTANT_WIDTH(width,
                        for (size_t i = 0; i < count; i++) element_store(out, i, WIDTH, gaps[i]));
    work->plain.size += count * width;
}

typedef struct {
    const uint8_t *data;
    size_t width;
    uint64_t mask;
} gap_array;

static gap_array take_gaps(reader *table, const uint8_t **plain, size_t count) {
    size_t width = read_u8(table);
    gap_array gaps = {*plain, width, ((uint64_t)1 << 8 * width) - 1};
    *plain += count * width;
    return gaps;
}

ALWAYS_INLINE size_t gap_at(const gap_array *gaps, size_t index) {
    return element_load(gaps->data + index * gaps->width, 0, 4) & gaps->mask;
}

/* ---- int32 + value: a flat index and the new value ------------------------------------------- */

static void int32_encode(workspace *work, const pair *versions, codec *workers) {
    (void)workers;
    hash128 sum = 0;
    for (size_t t = 0; t < manifest_of(&versions->next)->tensor_count; t++)
        scan_tensor(work, versions, t, NEW_VALUES, &work->delta.body, &work->delta.values, &sum);
    peer_seal(work, versions, sum);
}

static void int32_apply(workspace *work, replica *follower) {
    reader table = peer_begin_applying(work, follower);
    const uint32_t *indices = (const uint32_t *)work->delta.body.data;
    const uint16_t *values = (const uint16_t *)work->delta.values.data;
    hash128 sum = 0;
    for (size_t t = 0; t < manifest_of(follower)->tensor_count; t++) {
        range_hasher hasher;
        tensor_writer out = writer_start(follower, t, &hasher);
        for (size_t left = read_varint(&table); left; left--)
            *writer_reach(&out, *indices++) = *values++;
        sum += writer_finish(&out);
    }
    peer_check_applied(work, follower, sum);
}

void int32_scatter(const workspace *work, replica *follower) {
    reader table = reader_of(buffer_slice(&work->delta.table));
    const int32_t *indices = (const int32_t *)work->delta.body.data;
    const uint16_t *values = (const uint16_t *)work->delta.values.data;
    for (size_t t = 0, done = 0; t < manifest_of(follower)->tensor_count; t++) {
        size_t count = read_varint(&table);
        scatter(elements_of(follower, t), indices + done, values + done, count);
        done += count;
    }
}

const contender peer_int32 = {.name = "int32 + value",
                              .threads = 1,
                              .peer = true,
                              .encode = int32_encode,
                              .apply = int32_apply};

/* ---- The SparrowRL paper: index gaps as LEB128, and new values ------------------------------- */

#define LONGEST_VARINT_GAP 5

static void paper_encode(workspace *work, const pair *versions, codec *workers) {
    (void)workers;
    hash128 sum = 0;
    for (size_t t = 0; t < manifest_of(&versions->next)->tensor_count; t++) {
        buffer_clear(&work->positions);
        changes found =
            scan_tensor(work, versions, t, NEW_VALUES, &work->positions, &work->delta.values, &sum);
        uint8_t *start = room_in(&work->delta.body, found.count * LONGEST_VARINT_GAP), *out = start;
        for (size_t i = 0, previous = 0; i < found.count; previous = found.positions[i++])
            out = varint_store(out, found.positions[i] - previous);
        work->delta.body.size += (size_t)(out - start);
    }
    peer_seal(work, versions, sum);
}

/* Gaps of one byte and of two are both common, so a branch between them would be mispredicted. */
ALWAYS_INLINE size_t take_varint(const uint8_t **in) {
    size_t first = (*in)[0], second = (*in)[1], continues = first >> 7;
    if (__builtin_expect(!(first & second & 0x80), 1)) {
        *in += 1 + continues;
        return (first & 0x7F) | (second << 7 & -continues);
    }
    size_t value = 0;
    for (size_t shift = 0, byte = 0x80; byte & 0x80; shift += 7) {
        byte = *(*in)++;
        value |= (byte & 0x7F) << shift;
    }
    return value;
}

static void paper_apply(workspace *work, replica *follower) {
    reader table = peer_begin_applying(work, follower);
    const uint8_t *gaps = work->delta.body.data;
    const uint16_t *values = (const uint16_t *)work->delta.values.data;
    hash128 sum = 0;
    for (size_t t = 0; t < manifest_of(follower)->tensor_count; t++) {
        range_hasher hasher;
        tensor_writer out = writer_start(follower, t, &hasher);
        for (size_t left = read_varint(&table), position = 0; left; left--) {
            position += take_varint(&gaps);
            *writer_reach(&out, position) = *values++;
        }
        sum += writer_finish(&out);
    }
    peer_check_applied(work, follower, sum);
}

const contender peer_paper = {
    .name = "paper", .threads = 1, .peer = true, .encode = paper_encode, .apply = paper_apply};

/* ---- PULSE: for each tensor, row gaps, column gaps and new values; zstd over all ------------- */

static size_t row_length(const tensor_info *tensor) {
    bool has_rows = tensor->rank > 1 && tensor->shape[0];
    return tensor_length(tensor) / (has_rows ? tensor->shape[0] : 1);
}

static void pulse_encode(workspace *work, const pair *versions, codec *workers) {
    (void)workers;
    const manifest *m = manifest_of(&versions->next);
    hash128 sum = 0;
    buffer_clear(&work->plain);
    for (size_t t = 0; t < m->tensor_count; t++) {
        buffer_clear(&work->positions);
        buffer_clear(&work->gathered);
        changes found =
            scan_tensor(work, versions, t, NEW_VALUES, &work->positions, &work->gathered, &sum);
        uint32_t *row_gaps = room_in(&work->gaps, 2 * found.count * sizeof *row_gaps);
        uint32_t *column_gaps = row_gaps + found.count;
        const uint32_t columns = (uint32_t)row_length(&m->tensors[t]);
        for (uint32_t i = 0, last_row = 0, last_column = 0; i < found.count; i++) {
            uint32_t row = found.positions[i] / columns, column = found.positions[i] % columns;
            row_gaps[i] = row - last_row;
            column_gaps[i] = column - (last_column & -(uint32_t)(row == last_row));
            last_row = row;
            last_column = column;
        }
        put_gaps(work, row_gaps, found.count, sizeof(uint8_t));
        put_gaps(work, column_gaps, found.count, sizeof(uint16_t));
        buffer_put(&work->plain, work->gathered.data, work->gathered.size);
    }
    MUST(buffer_status(&work->plain, &err));
    peer_compress(work, buffer_slice(&work->plain));
    peer_seal(work, versions, sum);
}

static void pulse_apply(workspace *work, replica *follower) {
    const manifest *m = manifest_of(follower);
    reader table = peer_begin_applying(work, follower);
    const uint8_t *plain = peer_decompress(work, buffer_slice(&work->delta.body));
    hash128 sum = 0;
    for (size_t t = 0; t < m->tensor_count; t++) {
        const size_t count = read_varint(&table), columns = row_length(&m->tensors[t]);
        const gap_array row_gaps = take_gaps(&table, &plain, count);
        const gap_array column_gaps = take_gaps(&table, &plain, count);
        const uint8_t *values = plain;
        range_hasher hasher;
        tensor_writer out = writer_start(follower, t, &hasher);
        for (size_t i = 0, row = 0, column = 0; i < count; i++) {
            size_t rows_on = gap_at(&row_gaps, i);
            row += rows_on;
            column = (column & -(size_t)(rows_on == 0)) + gap_at(&column_gaps, i);
            *writer_reach(&out, row * columns + column) = (uint16_t)element_load(values, i, 2);
        }
        plain += count * sizeof(uint16_t);
        sum += writer_finish(&out);
    }
    peer_check_applied(work, follower, sum);
}

const contender peer_pulse = {.name = "PULSE",
                              .threads = 1,
                              .peer = true,
                              .compresses = true,
                              .encode = pulse_encode,
                              .apply = pulse_apply};

/* ---- NeMo-RL: all gaps less one, then all values as new XOR old; zstd over all --------------- */

static void nemo_encode(workspace *work, const pair *versions, codec *workers) {
    (void)workers;
    hash128 sum = 0;
    buffer_clear(&work->plain);
    buffer_clear(&work->gathered);
    for (size_t t = 0; t < manifest_of(&versions->next)->tensor_count; t++) {
        buffer_clear(&work->positions);
        changes found =
            scan_tensor(work, versions, t, NEW_XOR_OLD, &work->positions, &work->gathered, &sum);
        uint32_t *gaps = room_in(&work->gaps, found.count * sizeof *gaps);
        gaps[0] = found.count ? found.positions[0] : 0;
        for (size_t i = 1; i < found.count; i++)
            gaps[i] = found.positions[i] - found.positions[i - 1] - 1;
        put_gaps(work, gaps, found.count, sizeof(uint16_t));
    }
    buffer_put_u64(&work->delta.table, work->plain.size);
    buffer_put(&work->plain, work->gathered.data, work->gathered.size);
    MUST(buffer_status(&work->plain, &err));
    peer_compress(work, buffer_slice(&work->plain));
    peer_seal(work, versions, sum);
}

static void nemo_apply(workspace *work, replica *follower) {
    reader table = peer_begin_applying(work, follower);
    const uint8_t *plain = peer_decompress(work, buffer_slice(&work->delta.body));
    /* The table ends with the size of all the gaps. */
    const uint8_t *values = plain + element_load(table.at + table.left - sizeof(uint64_t), 0, 8);
    const uint16_t *flips = (const uint16_t *)values;
    hash128 sum = 0;
    for (size_t t = 0; t < manifest_of(follower)->tensor_count; t++) {
        const size_t count = read_varint(&table);
        const gap_array gaps = take_gaps(&table, &plain, count);
        range_hasher hasher;
        tensor_writer out = writer_start(follower, t, &hasher);
        for (size_t i = 0, position = 0; i < count; i++, position++) {
            position += gap_at(&gaps, i);
            *writer_reach(&out, position) ^= *flips++;
        }
        sum += writer_finish(&out);
    }
    peer_check_applied(work, follower, sum);
}

const contender peer_nemo = {.name = "NeMo-RL",
                             .threads = 1,
                             .peer = true,
                             .compresses = true,
                             .encode = nemo_encode,
                             .apply = nemo_apply};
