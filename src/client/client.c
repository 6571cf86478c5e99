#include "client/client.h"

#include "base/sized.h"
#include "base/text.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

static void on_up(void *owner) {
    client *c = owner;
    relay_on_up(&c->relay, conn_features(c->link.up));
    c->role->link.on_up(c->owner);
}

static void on_down(void *owner) {
    client *c = owner;
    download_on_down(&c->download);
    source_reset(&c->source);
    relay_on_down(&c->relay);
    c->role->link.on_down(c->owner);
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    client *c = owner;
    if (m->type == MSG_NOTICE) {
        log_line(&c->log, "%s", m->notice);
        return SPW_OK;
    }
    if (m->type == MSG_SOURCE) {
        source_assign(&c->source, &m->source);
        return SPW_OK;
    }
    if (m->type == MSG_PASSES)
        return relay_take_passes(&c->relay, &m->passes, err);
    if (m->type == MSG_SNAPSHOT)
        return relay_take_snapshot(&c->relay, &m->snapshot, c->scratch, err);
    if (m->type == MSG_LINK ||
        (c->weights.following && m->type >= MSG_CURRENT && m->type <= MSG_WITHDRAWN))
        return download_on_message(&c->download, m, err);
    return c->role->link.on_message(c->owner, m, err);
}

static const link_handler handler = {on_up, on_down, on_message};

static void tick(void *owner) {
    client *c = owner;
    link_tick(&c->link);
    join_meter_tick(&c->weights.meter);
    source_tick(&c->source, c->role->tick(c->owner));
    download_tick(&c->download);
    relay_tick(&c->relay, c->relay.peer_count ? conn_allowance_ms(c->link.up) : 0);
}

static spw_status copy_name(char out[MAX_NAME + 1], const char *name, const char *what,
                            spw_error *err) {
    size_t length = name ? strlen(name) : 0;
    if (length > MAX_NAME || !text_is_utf8(name, length))
        return FAIL(err, SPW_INVALID, "a %s is at most %d bytes of UTF-8", what, MAX_NAME);
    memcpy(out, name ? name : "", length + 1);
    return SPW_OK;
}

static spw_status offer_relay(client *c, purpose aim, spw_error *err) {
    const spw_client_options *options = &c->options;
    msg_hello *h = &c->link.hello;
    h->auto_region = aim == FOR_FOLLOWER && strcmp(h->region, AUTO_REGION) == 0;
    if (options->advertise && !options->relay)
        return FAIL(err, SPW_INVALID, "only a relay has an address to advertise");
    if (!options->relay && !h->auto_region)
        return SPW_OK;
    if (!h->region[0] || aim != FOR_FOLLOWER)
        return FAIL(err, SPW_INVALID, "a relay is a follower, and needs a region to serve");
    h->offers_relay = !h->auto_region;
    if (h->auto_region)
        h->region[0] = '\0';
    return relay_open(&c->relay, &c->loop, &c->log, options->relay, options->advertise, &h->relay,
                      err);
}

static spw_status fill_hello(client *c, purpose aim, spw_error *err) {
    const spw_client_options *options = &c->options;
    msg_hello *h = &c->link.hello;
    if (options->streams > MAX_STREAMS)
        return FAIL(err, SPW_INVALID, "%u streams are above the limit of %d", options->streams,
                    MAX_STREAMS);
    h->purpose = aim;
    h->streams = options->streams ? options->streams : DEFAULT_STREAMS;
    char host[MAX_NAME + 1] = "";
    gethostname(host, MAX_NAME);
    text_make_printable(host);
    TRY(copy_name(h->name, options->name ? options->name : host, "name", err));
    TRY(copy_name(h->region, options->region, "region's name", err));
    TRY(copy_name(c->task, options->task, "task's name", err));
    c->options.task = c->task;
    /* An older hub would give the jobs to any actor. */
    if (aim == FOR_PUBLISHER && c->task[0])
        c->loop.capabilities.required |= FEATURE_TASKS;
    if (options->base_repository)
        TRY(origin_set(&h->origin, options->base_repository,
                       options->base_revision ? options->base_revision : "", err));
    return offer_relay(c, aim, err);
}

/* A part downloads nothing. It sends whole what it has no base for, and the hub recodes it. */
static spw_status set_up_part(client *c, purpose aim, spw_error *err) {
    const spw_client_options *options = &c->options;
    if (options->parts > MAX_PARTS || options->part >= max_u64(options->parts, 1))
        return FAIL(err, SPW_INVALID, "there is no part %u of %u: parts count from 0, up to %d",
                    options->part, options->parts, MAX_PARTS);
    if (options->parts <= 1)
        return SPW_OK;
    if (aim != FOR_PUBLISHER || !options->session || options->seed)
        return FAIL(err, SPW_INVALID, "a part is a publisher with a session, and without a seed");
    msg_hello *h = &c->link.hello;
    h->part = options->part;
    h->parts = options->parts;
    h->client = options->session + options->part;
    c->weights.replica.partial = true;
    c->weights.following = false;
    return SPW_OK;
}

static spw_status set_up_joining(client *c, purpose aim, spw_error *err) {
    static const logger silent;
    client_weights *w = &c->weights;
    const bool follows = aim == FOR_FOLLOWER;
    w->base =
        (base_model){.log = &c->log,
                     .seed = c->seed,
                     .fetch = follows && c->options.fetches_base ? FETCH_POSSIBLE : FETCH_NEVER};
    w->meter = (join_meter){
        .log = follows ? &c->log : &silent, .download = &c->download, .base = &w->base};
    w->snapshots = (snapshot_writer){.relay = &c->relay, .replica = &w->replica};
    if (!c->options.keep)
        return SPW_OK;
    if (!follows)
        return FAIL(err, SPW_INVALID, "only a follower keeps its weights in a folder");
    c->download.resume_file = w->kept_folder.download;
    return kept_folder_open(&w->kept_folder, c->options.keep, &c->log, err);
}

static bool keep_text(char **out, const char *text) {
    *out = text ? strdup(text) : NULL;
    return *out || !text;
}

/* The first scratch file may not be needed for hours, so try one now. */
static spw_status require_scratch(const char *folder, spw_error *err) {
    file tried;
    spw_error why;
    if (file_create_scratch(&tried, folder, &why) != SPW_OK)
        return FAIL(err, why.status, "%s. %s", why.message,
                    folder ? "Choose a folder that can be written"
                           : "Set TMPDIR to a folder that can be written");
    file_close(&tried);
    return SPW_OK;
}

spw_status client_open(client *c, const spw_client_options *options, const client_extras *extras,
                       purpose aim, const client_role *role, void *owner, spw_error *err) {
    const client_extras none = {.target = SPW_NO_VERSION};
    extras = extras ? extras : &none;
    *c = (client){.role = role, .owner = owner};
    TRY(sized_read(&c->options, sizeof c->options, options, err));
    if (c->options.encoding > SPW_DENSE)
        return FAIL(err, SPW_INVALID, "there is no encoding %u", (unsigned)c->options.encoding);
    if (!keep_text(&c->scratch, c->options.scratch) || !keep_text(&c->seed, c->options.seed) ||
        !keep_text(&c->kept, extras->kept) || !keep_text(&c->resume_file, extras->resume_file))
        return FAIL_MEMORY(err);
    c->log = (logger){c->options.log, c->options.user};
    c->link = (hub_link){.loop = &c->loop,
                         .log = &c->log,
                         .handler = &handler,
                         .owner = c,
                         .timeout_ms = c->options.timeout_ms};
    c->download = (download){.link = &c->link,
                             .source = &c->source,
                             .relay = &c->relay,
                             .scratch = c->scratch,
                             .resume_file = c->resume_file,
                             .bucket.link = &c->link};
    c->weights = (client_weights){.link = &c->link,
                                  .download = &c->download,
                                  .seed = c->seed,
                                  .kept = c->kept,
                                  .target = extras->target,
                                  .models_on_disk = extras->models_on_disk,
                                  .following = true};
    TRY(set_up_joining(c, aim, err));
    TRY(loop_open(&c->loop, tick, c, err));
    TRY(link_open(&c->link, c->options.hub, err));
    TRY(tls_open_client(&c->link.tls, err));
    TRY(source_open(&c->source, &c->link, err));
    TRY(fill_hello(c, aim, err));
    TRY(replica_open(&c->weights.replica, c->options.threads, c->scratch, err));
    c->weights.replica.drafts_patches = aim == FOR_FOLLOWER && !c->options.whole_tensors;
    c->weights.replica.shared = aim == FOR_FOLLOWER && c->options.shared_weights;
    TRY(set_up_part(c, aim, err));
    TRY(require_scratch(c->scratch, err));
    TRY(weights_start(&c->weights, err));
    return loop_start(&c->loop, CLIENT_WORKERS, err);
}

void client_stop(client *c) {
    loop_stop(&c->loop);
    weights_join(&c->weights);
}

void client_close(client *c) {
    client_stop(c);
    download_close(&c->download);
    streams_reset(&c->source.streams);
    snapshot_writer_close(&c->weights.snapshots);
    relay_close(&c->relay);
    loop_close(&c->loop);
    tls_close(c->link.tls);
    link_close(&c->link);
    weights_close(&c->weights);
    free(c->scratch);
    free(c->seed);
    free(c->kept);
    free(c->resume_file);
}

void client_lock(client *c) {
    loop_lock(&c->loop);
}

spw_status client_unlock(client *c, spw_status status) {
    loop_unlock(&c->loop);
    return status;
}

spw_status client_status(const client *c, spw_error *err) {
    assert(loop_is_held(&c->loop));
    return c->link.failure.status == SPW_OK ? SPW_OK : error_copy(err, &c->link.failure);
}

bool client_wait(client *c, int64_t deadline) {
    return client_status(c, NULL) == SPW_OK && monitor_wait_until(&c->loop.lock, deadline);
}

spw_status client_timed_out(const client *c, const char *awaited, spw_error *err) {
    TRY(client_status(c, err));
    if (c->link.up)
        return FAIL(err, SPW_TIMEOUT, "still waiting for %s", awaited);
    return FAIL(err, SPW_TIMEOUT, "still trying to reach the hub at %s: %s",
                address_format(&c->link.url.address).text, c->link.last_trouble.message);
}
