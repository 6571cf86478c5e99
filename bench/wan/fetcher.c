/* The transport alone: a follower, or a relay, that verifies pieces and decodes nothing.
 *
 * On "fetch" it asks for a whole model and reports when the hub's file is here. On "check" it
 * reports that file's hash, and forgets the file. */
#include "client/client.h"
#include "driver.h"

#include <err.h>
#include <sys/mman.h>

/* This keeps the catch-up thread asleep, so the parcels' frames come here. */
static void on_up(void *owner) {
    ((client *)owner)->weights.following = false;
}

static void do_nothing(void *owner) {
    (void)owner;
}

static parcel *offer_nothing(void *owner) {
    (void)owner;
    return NULL;
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    bool about_parcel = m->type >= MSG_CURRENT && m->type <= MSG_WITHDRAWN;
    return about_parcel ? download_on_message(&((client *)owner)->download, m, err) : SPW_OK;
}

static const client_role role = {
    .link = {.on_up = on_up, .on_down = do_nothing, .on_message = on_message},
    .tick = offer_nothing};

static bool has_streams(const client *c) {
    const stream_set *streams = &c->source.streams;
    return c->link.up && streams->count && streams_open_count(streams) == streams->count;
}

static bool has_file(const client *c) {
    const transfer *t = &c->download.transfer;
    if (t->parcel && parcel_failed(t->parcel))
        errx(1, "%s", t->parcel->failure.message);
    return t->parcel && parcel_complete(t->parcel) && t->version.number != SPW_NO_VERSION;
}

static void await(client *c, bool (*condition)(const client *), const char *what) {
    spw_error err;
    for (int64_t deadline = clock_ms() + PATIENCE_MS; !condition(c);)
        if (!client_wait(c, deadline))
            driver_check(client_timed_out(c, what, &err), &err);
}

static void fetch(client *c) {
    await(c, has_streams, "the streams");
    const msg_need whole = {.held = HOLDING_NOTHING, .target = SPW_NO_VERSION};
    download_ask(&c->download, &whole, &c->weights.held);
    loop_wake(&c->loop);
    await(c, has_file, "the file");
    printf("{\"received\":%" PRIu64 ",\"at\":%.6f}\n", c->source.streams.receiving.bytes,
           driver_clock());
}

static void check(client *c) {
    const parcel *p = c->download.transfer.parcel;
    void *data = p ? mmap(NULL, p->size, PROT_READ, MAP_SHARED, p->file.fd, 0) : MAP_FAILED;
    if (data == MAP_FAILED)
        errx(1, "there is no file to check");
    hash_text hash = driver_hash((slice){data, p->size});
    munmap(data, p->size);
    download_end(&c->download, NULL);
    /* Or a relay would serve the next round from this one's copy. */
    parcel_release(&c->relay.anchor);
    printf("{\"sha256\":\"%s\"}\n", hash.text);
}

int main(int argc, char **argv) {
    driver_settings settings = driver_parse(argc, argv);
    static client c;
    spw_error err;
    driver_check(client_open(&c, &settings.options, NULL, FOR_FOLLOWER, &role, &c, &err), &err);
    client_lock(&c);
    await(&c, has_streams, "the streams");
    client_unlock(&c, SPW_OK);
    puts("{}");
    for (const char *order; (order = driver_next_order());) {
        client_lock(&c);
        (strcmp(order, "fetch") == 0 ? fetch : check)(&c);
        client_unlock(&c, SPW_OK);
    }
    client_close(&c);
    return 0;
}
