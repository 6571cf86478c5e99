#include "store/scan.h"

#include "base/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#define REQUEST_NAME "suspect"
#define MAX_REQUEST_BYTES 24

static spw_status check_next_record(delta_reader *in, file_scan *scan, buffer *record,
                                    spw_error *err) {
    record_kind kind;
    buffer_clear(record);
    TRY(delta_reader_next(in, record, &kind, err));
    if (kind != RECORD_TRAILER)
        return record_open(buffer_slice(record), &kind, &(slice){0}, err);
    spw_digest found;
    TRY(trailer_read(buffer_slice(record), &found, err));
    scan->finished = digest_equal(&found, &scan->key.to.digest);
    return scan->finished ? SPW_OK : FAIL(err, SPW_FORMAT, "it holds other weights");
}

spw_status scan_continue(const blobs *b, file_scan *scan, uint64_t bytes, spw_error *err) {
    /* Keeping the file open between calls would keep its space after it is deleted. */
    delta_reader in;
    TRY(delta_reader_open(&in, store_path(b, scan->key).text, err));
    const uint64_t start = scan->offset;
    in.offset = min_u64(max_u64(in.offset, start), in.file.size);
    posix_fadvise(in.file.fd, (off_t)start, (off_t)(bytes + MAX_SEGMENT_BYTES),
                  POSIX_FADV_DONTNEED);
    buffer record = {0};
    spw_status status = SPW_OK;
    while (status == SPW_OK && !scan->finished && in.offset < start + bytes)
        status = check_next_record(&in, scan, &record, err);
    scan->offset = max_u64(in.offset, start);
    buffer_free(&record);
    delta_reader_close(&in);
    return status;
}

void scan_request(const blobs *b, int64_t number) {
    char text[MAX_REQUEST_BYTES];
    const int length = snprintf(text, sizeof text, "%" PRId64, number);
    blobs_put_bytes(b, REQUEST_NAME, (slice){(const uint8_t *)text, (size_t)length}, NULL);
}

int64_t scan_take_request(const blobs *b) {
    if (!blobs_size(b, REQUEST_NAME))
        return SPW_NO_VERSION;
    buffer text = {0};
    uint64_t number;
    file_load(blobs_path(b, REQUEST_NAME).text, MAX_REQUEST_BYTES, &text, NULL);
    buffer_put_u8(&text, '\0');
    const bool sound = !text.failed && text_to_u64((const char *)text.data, &number);
    buffer_free(&text);
    blobs_remove(b, REQUEST_NAME);
    return sound && number <= INT64_MAX ? (int64_t)number : SPW_NO_VERSION;
}
