#include "hub/state.h"

#include "base/draft.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define DEFAULT_MAX_JOB_BYTES (8 * GIB)

void hub_fail(hub *h, const spw_error *why) {
    if (h->failure.status == SPW_OK)
        h->failure = *why;
    h->loop.stopping = h->loop.muted = true;
}

static void settle(void *owner) {
    hub *h = owner;
    listener_settle(&h->listener);
    peers_settle(h);
    routing_settle(h);
    intake_settle(h);
    jobs_tell_versions(h);
    shelf_settle(h);
    delivery_settle(h);
    jobs_settle(h);
    activity_settle(h);
    web_settle(h);
}

static spw_status open_folder(hub *h, spw_error *err) {
    char versions[PATH_MAX];
    TRY(folder_create(h->folder, 0700, err));
    TRY(folder_lock(&h->folder_lock, h->folder, err));
    TRY(path_join(versions, h->folder, VERSIONS_FOLDER, err));
    TRY(folder_create(versions, 0777, err));
    TRY(draft_sweep(h->folder, err));
    TRY(draft_sweep(versions, err));
    TRY(identity_create(h->folder, err));
    TRY(identity_load_tokens(h->folder, &h->tokens, err));
    TRY(identity_load_publisher(h->folder, &h->publisher_client, err));
    TRY(blobs_open(&h->store, versions, err));
    return store_list(&h->store, &h->catalog, err);
}

static spw_status open_gate(hub *h, const address *at, spw_error *err) {
    buffer pem = {0};
    spw_status status = identity_load_certificate(h->folder, &pem, err);
    if (status == SPW_OK)
        status = listener_open(&h->listener, &h->loop, at, buffer_slice(&pem), peers_admit, h, err);
    if (status == SPW_FORMAT)
        error_prefix(err, "%s/" IDENTITY_FILE, h->folder);
    buffer_free(&pem);
    return status;
}

static void advertise_own_address(hub *h) {
    h->advertised = h->listener.bound;
    if (!address_is_wildcard(&h->advertised))
        return;
    gethostname(h->advertised.host, MAX_HOST);
    log_line(&h->log,
             "the URLs name this machine as %s; if others cannot dial that, use --advertise",
             h->advertised.host);
}

static spw_status start(hub *h, const hub_options *options, spw_error *err) {
    address listen;
    TRY(address_parse(options->listen, &listen, err));
    if (options->advertise)
        TRY(address_parse(options->advertise, &h->advertised, err));
    TRY(loop_open(&h->loop, settle, h, err));
    TRY(open_folder(h, err));
    TRY(open_gate(h, &listen, err));
    TRY(web_open(h, options->http, err));
    TRY(replica_open(&h->keeper.replica, options->threads, h->store.folder, err));
    TRY(store_load_head(&h->store, &h->catalog, &h->keeper.replica, &h->log, err));
    TRY(jobs_open(h, err));
    if (!options->advertise)
        advertise_own_address(h);
    TRY(identity_write_urls(h->folder, &h->advertised, &h->listener.fingerprint, &h->tokens, err));
    activity_open(h);
    TRY(web_start(h, err));
    log_line(&h->log, "listening on %s; the URLs are in %s, as trainer.url and actor.url",
             address_format(&h->listener.bound).text, h->folder);
    if (h->catalog.count)
        log_line(&h->log, "resuming at version %" PRId64, catalog_head_number(&h->catalog));
    TRY(thread_start(&h->keeper.thread, keeper_run, h, err));
    h->keeper.started = true;
    return loop_start(&h->loop, err);
}

spw_status hub_open(const hub_options *options, hub **out, spw_error *err) {
    hub *h = calloc(1, sizeof *h);
    if (!h)
        return FAIL_MEMORY(err);
    h->folder = strdup(options->folder);
    h->log = options->log;
    h->max_streams = options->max_streams ? options->max_streams : DEFAULT_HUB_STREAMS;
    h->catalog.limit = options->max_disk;
    h->jobs.max_stored_bytes =
        options->max_job_bytes ? options->max_job_bytes : DEFAULT_MAX_JOB_BYTES;
    h->keeper.anchor_tried = SPW_NO_VERSION;
    const size_t made = folder_count_missing(options->folder);
    spw_status status = h->folder ? start(h, options, err) : FAIL_MEMORY(err);
    if (status == SPW_OK) {
        *out = h;
        return SPW_OK;
    }
    /* Without the lock, it is the folder of a hub that was started at the same moment. */
    if (made && h->folder_lock.path) {
        path_remove(options->folder);
        folder_remove_empty(options->folder, made);
    }
    hub_close(h);
    return status;
}

spw_status hub_wait(hub *h, uint32_t timeout_ms, spw_error *err) {
    /* Sleeping on the loop's lock would wake this thread at every turn. */
    usleep(timeout_ms * 1000);
    monitor_lock(&h->loop.lock);
    spw_status status = error_copy(err, &h->failure);
    monitor_unlock(&h->loop.lock);
    return status;
}

void hub_close(hub *h) {
    if (!h)
        return;
    http_close(&h->web.server); /* first, as its thread waits for the loop */
    loop_stop(&h->loop);
    web_close(h);
    if (h->keeper.started)
        pthread_join(h->keeper.thread, NULL);
    peers_close(h);
    parcel_release(&h->intake.parcel);
    parts_close_upload(&h->intake);
    shelf_close(h);
    jobs_close(h);
    activity_close(h);
    listener_close(&h->listener);
    loop_close(&h->loop);
    replica_close(&h->keeper.replica);
    catalog_free(&h->catalog);
    file_close(&h->folder_lock);
    free(h->folder);
    free(h);
}
