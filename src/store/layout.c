#include "store/layout.h"

#include <inttypes.h>

layout_plan layout_plan_for(const catalog *c, int64_t number) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return (layout_plan){number, anchor ? anchor->key.to.number : number,
                         c->entries[0].version.number};
}

static bool lacks_contents(const manifest *m) {
    for (size_t i = 0; i < m->file_count; i++)
        if (!m->files[i].data)
            return true;
    return false;
}

static void take_contents(const blobs *b, int64_t from, manifest *m) {
    delta_header header;
    if (!lacks_contents(m) || store_read_header(b, from, &header, NULL) != SPW_OK)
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

static spw_status write_header(const blobs *b, const layout_plan *plan, manifest *m, file *out,
                               spw_error *err) {
    /* Side files seldom change, so the newest anchor nearly always has them all. */
    take_contents(b, plan->newest_anchor, m);
    for (int64_t earlier = plan->number - 1; lacks_contents(m) && earlier >= plan->oldest;
         earlier--)
        take_contents(b, earlier, m);
    if (lacks_contents(m))
        return FAIL(err, SPW_REFUSED, "the side files of version %" PRId64 " are gone",
                    plan->number);
    buffer record = {0};
    spw_status status = header_write(&record, m, NULL, NULL, err);
    if (status == SPW_OK)
        status = delta_file_start(out, err);
    if (status == SPW_OK)
        status = file_append(out, record.data, record.size, err);
    buffer_free(&record);
    return status;
}

spw_status layout_write(const blobs *b, const layout_plan *plan, file *out, spw_error *err) {
    delta_header header;
    TRY(store_read_header(b, plan->number, &header, err));
    spw_status status = write_header(b, plan, &header.manifest, out, err);
    manifest_free(&header.manifest);
    return status;
}
