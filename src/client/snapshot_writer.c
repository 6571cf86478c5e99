#include "client/snapshot_writer.h"

#include "base/text.h"

/* This share of a model stays free, for the relay's own next steps. */
#define SPARED_SHARE 8

bool snapshot_writer_must_begin(const snapshot_writer *s, const spw_version *held) {
    const relay *r = s->relay;
    return r->snapshot && r->snapshot != s->parcel && held->number >= r->snapshot_of.version;
}

static spw_status require_room(const snapshot_writer *s, spw_error *err) {
    const uint64_t model_bytes = s->replica->weights.manifest.tensor_bytes;
    const uint64_t needed = model_bytes / SPARED_SHARE + (s->file.size ? 0 : model_bytes / 3 * 2);
    const disk_room disk = disk_room_read(&s->file);
    const uint64_t room = disk.in_ram ? min_u64(disk.free, ram_room_read("").free) : disk.free;
    if (room >= needed)
        return SPW_OK;
    return FAIL(err, SPW_IO, "it needs about %s at %s, where %s is free", human_bytes(needed).text,
                s->file.path, human_bytes(room).text);
}

static spw_status write_slice(snapshot_writer *s, bool *finished, spw_error *err) {
    TRY(require_room(s, err));
    if (!s->file.size)
        TRY(delta_file_start(&s->file, err));
    return gradual_continue(s->writer, finished, err);
}

static void end(snapshot_writer *s, const spw_error *why) {
    loop *l = s->parcel->loop;
    if (why) {
        if (why->status != SPW_CANCELLED)
            log_line(s->relay->log, "cannot write a snapshot for a joiner: %s", why->message);
        parcel_fail(s->parcel, why);
    }
    loop_unlock(l);
    gradual_close(s->writer);
    loop_lock(l);
    s->writer = NULL;
}

static void begin(snapshot_writer *s, const spw_version *held) {
    const holding *wanted = &s->relay->snapshot_of;
    spw_error why = {SPW_CANCELLED, "it does not have that version"};
    s->parcel = parcel_retain(s->relay->snapshot);
    s->file = (file){0};
    const gradual_config config = {.replica = s->replica, .sink = delta_file_sink(&s->file)};
    if (held->number != wanted->version || !digest_equal(&held->digest, &wanted->digest) ||
        gradual_open(&config, &s->writer, &why) != SPW_OK)
        end(s, &why);
}

static void write_some(snapshot_writer *s) {
    parcel *p = s->parcel;
    bool finished;
    spw_error why;
    if (!s->file.path)
        s->file = p->file;
    loop_unlock_unchanged(p->loop);
    const spw_status status = write_slice(s, &finished, &why);
    loop_lock(p->loop);
    loop_wake(p->loop);
    if (status == SPW_OK)
        parcel_scan(p, s->file.size, finished);
    if (status != SPW_OK || finished)
        end(s, status == SPW_OK ? NULL : &why);
}

bool snapshot_writer_work(snapshot_writer *s, const spw_version *held) {
    if (s->writer && parcel_failed(s->parcel))
        end(s, &s->parcel->failure);
    else if (s->writer && s->parcel->opened)
        write_some(s);
    else if (!s->writer && s->parcel && s->parcel != s->relay->snapshot)
        parcel_release(&s->parcel);
    else if (snapshot_writer_must_begin(s, held))
        begin(s, held);
    else
        return false;
    return true;
}

void snapshot_writer_close(snapshot_writer *s) {
    gradual_close(s->writer);
    parcel_release(&s->parcel);
}
