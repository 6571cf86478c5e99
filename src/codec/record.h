/* A delta is a preamble and records: a header, segments, and a trailer. The same records are
 * stored, sent and relayed. docs/internals/format.md specifies them. */
#pragma once

#include "base/file.h"

#define DELTA_FORMAT 1
#define DELTA_PREAMBLE_BYTES 12

typedef enum {
    RECORD_HEADER = 1,
    RECORD_SEGMENT = 2,
    RECORD_TRAILER = 3
} record_kind;

/* The kind and length before a record's body, and the checksum after it. */
#define RECORD_HEAD_BYTES 5
#define RECORD_FRAME_BYTES (RECORD_HEAD_BYTES + 8)
#define MAX_SEGMENT_BYTES (16 * MIB)
#define MAX_RECORD_BYTES (96 * MIB)

/* Empties `out` and starts a record in it. Append the body, then finish it. */
void record_begin(buffer *out, record_kind kind);
spw_status record_finish(buffer *out, spw_error *err);

/* Checks a whole record's length and checksum. */
spw_status record_open(slice record, record_kind *kind, slice *body, spw_error *err);

/* Takes each finished record. */
typedef struct {
    spw_status (*write)(void *context, slice record, spw_error *err);
    void *context;
} record_sink;

/* Creates a delta file with its preamble. The sink appends to it. */
spw_status delta_file_create(file *f, const char *path, spw_error *err);
spw_status delta_file_start(file *empty, spw_error *err);
record_sink delta_file_sink(file *f);

/* Reads a delta file's records in turn. */
typedef struct {
    file file;
    uint64_t offset;
    /* For a file that is still arriving: waits until it has `size` bytes or is complete, and
     * updates the file's size. */
    spw_status (*await)(void *context, uint64_t size, spw_error *err);
    void *context;
} delta_reader;

spw_status delta_reader_open(delta_reader *in, const char *path, spw_error *err);
/* Checks the preamble of a file that the caller has opened. */
spw_status delta_reader_start(delta_reader *in, spw_error *err);
/* Whether the next record can be read without waiting. */
bool delta_reader_is_ready(const delta_reader *in);
/* Appends the next record to `out`, unchecked. */
spw_status delta_reader_next(delta_reader *in, buffer *out, record_kind *kind, spw_error *err);
void delta_reader_close(delta_reader *in);
