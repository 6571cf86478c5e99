/* Puts the hub's parts together, and passes each event to those that it concerns. */
#include "hub/assembly.h"

#include "base/output.h"
#include "hub/status/status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define DEFAULT_MAX_JOB_BYTES (8 * GIB)

/* ---- Events ---------------------------------------------------------------------------------- */

static void on_join(void *owner, peer *p) {
    hub *h = owner;
    contest_on_join(&h->publishing.contest, p);
    serve_on_join(&h->serving, p);
    activity_on_join(&h->activity, p);
}

static void on_leave(void *owner, peer *p) {
    hub *h = owner;
    publish_on_leave(&h->publishing, p);
    if (!roster_is_contender(&h->access.roster, p))
        jobs_on_leave(&h->jobs, p);
    serve_on_leave(&h->serving, p);
}

static spw_status on_message(void *owner, peer *p, const message *m, spw_error *err) {
    hub *h = owner;
    const bool contends = roster_is_contender(&h->access.roster, p);
    if (contends)
        contest_on_message(&h->publishing.contest, p, m);
    switch (m->type) {
    case MSG_UPLOAD:
    case MSG_HASHES:
    case MSG_WITHDRAWN:
    case MSG_GIVE_UP:
        return publish_on_message(&h->publishing, p, m, err);
    case MSG_NEED:
    case MSG_RELAY_FAILED:
    case MSG_WANT_LINKS:
    case MSG_BUCKET_FAILED:
        serve_on_message(&h->serving, p, m);
        return SPW_OK;
    case MSG_REPORT:
        serve_on_message(&h->serving, p, m);
        return jobs_on_message(&h->jobs, p, m, err);
    default:
        return contends ? contest_keep(&h->publishing.contest, p, m, err)
                        : jobs_on_message(&h->jobs, p, m, err);
    }
}

static void on_status_request(void *owner, conn *c, bool may_publish) {
    const hub *h = owner;
    status_send(&h->activity, h->web.page, may_publish, c);
}

/* Its jobs go to others at once, as if it had handed them back. */
static void on_revoked(void *owner, peer *p) {
    if (jobs_actor(&((hub *)owner)->jobs, p).connected)
        jobs_on_message(&((hub *)owner)->jobs, p, &(message){.type = MSG_LEAVE}, NULL);
}

/* Lets a contender's version in, and gives it the run once it has earned it. */
static void settle_contest(hub *h) {
    contest *c = &h->publishing.contest;
    if (h->access.roster.sessions.count < 2)
        return;
    contest_tell_fleet(c, ledger_describe(jobs_ledger(&h->jobs)).able_actors);
    /* A publisher that loses its connection sends its version again, where a refusal would fail. */
    if (contest_is_blocked(c)) {
        access_disconnect_publisher(&h->access, h->publishing.upload.session,
                                    "its upload must wait for another publisher");
        publish_drop_abandoned(&h->publishing);
    }
    const uint64_t winner = contest_winner(c);
    if (!winner)
        return;
    access_hand_over(&h->access, winner);
    publish_drop_abandoned(&h->publishing);
    spw_error why;
    if (contest_replay(c, on_message, h, &why) != SPW_OK)
        access_disconnect_publisher(&h->access, winner, why.message);
}

static void tick(void *owner) {
    hub *h = owner;
    access_tick(&h->access);
    settle_contest(h);
    publish_tick(&h->publishing, mirror_holds_publisher(&h->mirror));
    storage_tick(&h->storage);
    scrubber_tick(&h->scrubber);
    credential_watch_tick(&h->credential_watch);
    ledger_watch_tick(&h->ledger_watch);
    serve_tick(&h->serving);
    mirror_tick(&h->mirror, &h->serving.demand);
    jobs_tick(&h->jobs);
    activity_tick(&h->activity);
    web_tick(&h->web);
}

/* ---- Starting and stopping ------------------------------------------------------------------- */

static void connect_parts(hub *h, uint32_t max_streams) {
    static const peer_events events = {on_join, on_leave, on_message, on_status_request,
                                       on_revoked};
    h->access = (access_control){
        .loop = &h->loop, .log = &h->log, .folder = h->folder, .events = &events, .owner = h};
    h->storage.damage.log = &h->log;
    h->scrubber.storage = &h->storage;
    h->serving.loop = &h->loop;
    h->serving.log = &h->log;
    h->serving.roster = &h->access.roster;
    h->serving.storage = &h->storage;
    h->serving.upload = &h->publishing.upload;
    h->serving.deriver = &h->publishing.verifier.deriver;
    h->serving.mirror = &h->mirror;
    h->serving.max_streams = max_streams ? max_streams : DEFAULT_HUB_STREAMS;
    h->activity.hub =
        (hub_view){&h->loop,    &h->access.roster, &h->storage.catalog, &h->publishing.upload,
                   &h->serving, &h->jobs};
    h->web = (web){.loop = &h->loop, .log = &h->log, .folder = h->folder, .activity = &h->activity};
}

static spw_status check_port(const char *text, spw_error *err) {
    address at;
    endpoint bound;
    int fd = -1;
    TRY(address_parse(text, &at, err));
    const spw_status status = address_listen(&at, &fd, &bound, err);
    if (fd >= 0)
        close(fd);
    return status;
}

static spw_status prepare_bucket(hub *h, const hub_options *o, spw_error *err) {
    char claim[PATH_MAX];
    TRY(path_join(claim, h->folder, CLAIM_FILE, err));
    if (!o->bucket && path_exists(claim))
        log_line(&h->log, "this run had a bucket, which falls behind from now on: a hub that "
                          "resumed from it could use version numbers again");
    if (!o->bucket)
        return SPW_OK;
    /* A hub that could not listen must not take the run from one that does. */
    TRY(check_port(o->listen, err));
    if (o->http)
        TRY(check_port(o->http, err));
    const mirror_options options = {o->bucket,          h->folder, o->threads,
                                    o->bucket_grace_ms, o->cancel, &h->log};
    return mirror_prepare(&h->mirror, &options, err);
}

static spw_status open_folder(hub *h, const hub_options *options, spw_error *err) {
    char versions[PATH_MAX];
    TRY(folder_create(h->folder, 0700, err));
    TRY(folder_lock(&h->folder_lock, h->folder, err));
    TRY(path_join(versions, h->folder, VERSIONS_FOLDER, err));
    TRY(folder_create(versions, 0777, err));
    TRY(output_sweep(h->folder, err));
    TRY(output_sweep(versions, err));
    TRY(prepare_bucket(h, options, err));
    return storage_open(&h->storage, &h->loop, versions, options->max_disk, err);
}

static address own_address(const hub *h) {
    address own = h->access.listener.bound;
    if (address_is_wildcard(&own)) {
        gethostname(own.host, MAX_HOST);
        log_line(&h->log,
                 "the URLs name this machine as %s; if others cannot dial that, use --advertise",
                 own.host);
    }
    return own;
}

static spw_status start(hub *h, const hub_options *options, spw_error *err) {
    const listener *port = &h->access.listener;
    address listen, advertised;
    TRY(address_parse(options->listen, &listen, err));
    if (options->advertise)
        TRY(address_parse(options->advertise, &advertised, err));
    TRY(loop_open(&h->loop, tick, h, err));
    connect_parts(h, options->max_streams);
    TRY(open_folder(h, options, err));
    TRY(credentials_mend(h->folder, &h->storage.damage, err));
    TRY(access_open(&h->access, &listen, err));
    TRY(web_open(&h->web, options->http, err));
    TRY(publish_open(&h->publishing, &h->access.roster, &h->storage, &h->log, options->threads,
                     err));
    TRY(jobs_open(&h->jobs, &h->serving, &h->log, h->folder,
                  options->max_job_bytes ? options->max_job_bytes : DEFAULT_MAX_JOB_BYTES, err));
    TRY(ledger_watch_open(&h->ledger_watch, &h->jobs, &h->access, &h->storage.damage, err));
    if (options->bucket)
        TRY(mirror_open(&h->mirror, &h->storage, &h->publishing.upload,
                        &h->publishing.verifier.deriver, err));
    if (!options->advertise)
        advertised = own_address(h);
    TRY(identity_write_urls(h->folder, &advertised, &port->fingerprint, &h->access.tokens, err));
    activity_open(&h->activity);
    TRY(web_start(&h->web, &advertised, err));
    credential_watch_open(&h->credential_watch, &h->loop, h->folder, &h->storage.damage);
    log_line(&h->log, "listening on %s; the URLs are in %s, as trainer.url and actor.url",
             address_format(&port->bound).text, h->folder);
    if (storage_newest(&h->storage) != SPW_NO_VERSION)
        log_line(&h->log, "resuming at version %" PRId64, storage_newest(&h->storage));
    return loop_start(&h->loop, HUB_WORKERS, err);
}

spw_status hub_open(const hub_options *options, hub **out, spw_error *err) {
    hub *h = calloc(1, sizeof *h);
    if (!h)
        return FAIL_MEMORY(err);
    h->folder = strdup(options->folder);
    h->log = options->log;
    const size_t made = folder_count_missing(options->folder);
    spw_status status = h->folder ? start(h, options, err) : FAIL_MEMORY(err);
    if (status == SPW_OK) {
        *out = h;
        return SPW_OK;
    }
    /* If we did not get the lock, another hub that started at the same moment owns the folder. */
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
    loop_lock(&h->loop);
    spw_status status = error_copy(err, &h->loop.failure);
    loop_unlock_unchanged(&h->loop);
    return status;
}

void hub_close(hub *h) {
    if (!h)
        return;
    web_stop(&h->web);
    loop_stop(&h->loop);
    web_close(&h->web);
    activity_close(&h->activity);
    jobs_close(&h->jobs);
    serve_close(&h->serving);
    mirror_close(&h->mirror);
    publish_close(&h->publishing);
    credential_watch_close(&h->credential_watch);
    storage_close(&h->storage);
    access_close(&h->access);
    loop_close(&h->loop);
    file_close(&h->folder_lock);
    free(h->folder);
    free(h);
}
