#include "net/arrival.h"

static spw_status await(void *context, uint64_t size, spw_error *err) {
    arrival *a = context;
    const parcel *p = a->parcel;
    int64_t began = clock_ms();
    loop_lock(a->loop);
    /* The wait is bounded by the loop, which fails a parcel whose sender has gone. */
    while (parcel_ready_bytes(p) < size && !parcel_complete(p) && !parcel_failed(p) &&
           !a->loop->stopping)
        monitor_wait(&a->loop->lock);
    a->reader.file = (file){p->file.path, p->file.fd, parcel_ready_bytes(p)};
    spw_status status = a->loop->stopping ? FAIL(err, SPW_CANCELLED, "shutting down")
                                          : error_copy(err, &p->failure);
    loop_unlock_unchanged(a->loop);
    a->waited_ms += clock_ms() - began;
    return status;
}

spw_status arrival_start(arrival *a, loop *l, const parcel *p, spw_error *err) {
    *a = (arrival){.loop = l, .parcel = p};
    a->reader = (delta_reader){.await = await, .context = a};
    return delta_reader_start(&a->reader, err);
}
