/* A cover gives a client that has some version's weights, from a seed, the rest of that version.
 * It is put together from the headers of stored files. */
#include "codec/survey.h"
#include "store/store.h"

#include <inttypes.h>

static spw_status read_stored_header(const store *s, const store_entry *entry, delta_header *out,
                                     spw_error *err) {
    stored_kind kind = entry->bytes[STORED_ANCHOR] ? STORED_ANCHOR : STORED_DELTA;
    delta_reader in;
    TRY(delta_reader_open(&in, store_path(s, entry->version.number, kind).text, err));
    spw_status status = delta_read_header(&in, out, err);
    delta_reader_close(&in);
    return status;
}

static bool lacks_contents(const manifest *m) {
    for (size_t i = 0; i < m->file_count; i++)
        if (!m->files[i].data)
            return true;
    return false;
}

static void take_contents(const store *s, const store_entry *from, manifest *m) {
    delta_header header;
    if (!from || !lacks_contents(m) || read_stored_header(s, from, &header, NULL) != SPW_OK)
        return;
    for (side_file *f = m->files; f < m->files + m->file_count; f++) {
        side_file *found = (side_file *)manifest_file_like(&header.manifest, f);
        if (found && !f->data) {
            f->data = found->data;
            found->data = NULL;
        }
    }
    manifest_free(&header.manifest);
}

static spw_status write_cover(const store *s, int64_t number, manifest *m, file *out,
                              spw_error *err) {
    /* Side files seldom change, so the newest anchor nearly always has them all. */
    take_contents(s, store_find(s, store_anchor_for(s, store_head_number(s))), m);
    for (int64_t earlier = number - 1; lacks_contents(m) && store_find(s, earlier); earlier--)
        take_contents(s, store_find(s, earlier), m);
    if (lacks_contents(m))
        return FAIL(err, SPW_REFUSED, "the side files of version %" PRId64 " are gone", number);
    buffer record = {0};
    spw_status status = header_write(&record, m, NULL, NULL, err);
    if (status == SPW_OK)
        status = delta_file_start(out, err);
    if (status == SPW_OK)
        status = file_append(out, record.data, record.size, err);
    buffer_free(&record);
    return status;
}

spw_status store_write_cover(const store *s, int64_t number, file *out, spw_error *err) {
    delta_header header;
    TRY(read_stored_header(s, store_find(s, number), &header, err));
    spw_status status = write_cover(s, number, &header.manifest, out, err);
    manifest_free(&header.manifest);
    return status;
}
