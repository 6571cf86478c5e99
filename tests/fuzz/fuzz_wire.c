/* Frames for a hub, a relaying follower, a publisher, a part and a status query. Their threads have
 * been stopped, so the input alone drives their handlers. Nothing is looked up, dialled or sent.
 *
 * An input's first byte says which handshakes are left to the input, and whether the others
 * offer features. Then come frames, each a channel, a type, a one-byte size, and the body. */
#include "../c/helpers/loopback.h"
#include "base/output.h"
#include "client/follower.h"
#include "client/publisher.h"
#include "fuzzing.h"

/* Included to put bytes where TLS would, so that the framing is fuzzed too. */
#define conn_dial real_conn_dial
spw_status conn_dial(loop *l, SSL_CTX *tls, const endpoint *to, const sha256 *fingerprint,
                     const conn_handler *handler, void *owner, conn **out, spw_error *err);
#include "net/conn.c" // NOLINT(bugprone-suspicious-include)
#undef conn_dial

/* Included for its handler, which is private. */
#define run run_query
#include "client/query.c" // NOLINT(bugprone-suspicious-include)
#undef run

#include <sys/eventfd.h>

#define RAW_BYTES 255 /* as a type: the body goes in with no frame around it */
#define STORED_ID 16  /* times the version's number plus one */
#define UPLOAD_ID 7
#define MAX_FRAMES 48
#define PARTS 3
#define WITH_FEATURES 0x80

typedef enum {
    /* The first byte of an input has a bit for each of these. */
    TO_FOLLOWER,
    TO_PUBLISHER,
    TO_PART,
    TO_RELAY,
    TO_HUB,
    /* These always get their handshakes. */
    TO_FOLLOWER_STREAM,
    TO_PUBLISHER_STREAM,
    FROM_A_PUBLISHER,
    FROM_A_FOLLOWER,
    FROM_A_PART,
    FROM_A_PUBLISHER_STREAM,
    FROM_A_FOLLOWER_STREAM,
    FROM_A_PART_STREAM,
    TO_QUERY,
    CHANNELS
} channel;

static const token trainer_token = {{1}}, actor_token = {{2}}, relay_token = {{3}};

static loopback run;
static spw_follower *follower;
static spw_publisher *publisher, *part;
static query asking;
static conn *accepted[CHANNELS];
static bool offline;

/* ---- In place of the network ---- */

static int no_socket(void) {
    return eventfd(0, EFD_CLOEXEC);
}

spw_status conn_dial(loop *l, SSL_CTX *tls, const endpoint *to, const sha256 *fingerprint,
                     const conn_handler *handler, void *owner, conn **out, spw_error *err) {
    if (!offline)
        return real_conn_dial(l, tls, to, fingerprint, handler, owner, out, err);
    TRY(adopt(l, tls, no_socket(), handler, owner, out, err));
    (*out)->pinned = true;
    return SPW_OK;
}

__typeof__(address_resolve) __real_address_resolve, __wrap_address_resolve;

spw_status __wrap_address_resolve(const address *a, endpoint_list *out, spw_error *err) {
    return __real_address_resolve(offline ? &(address){"127.0.0.1", 1} : a, out, err);
}

/* A link may name any host, so none is ever followed. */
__typeof__(https_worker_submit) __wrap_https_worker_submit;

bool __wrap_https_worker_submit(https_worker *w, loop *l, void (*work)(task *t),
                                void (*done)(task *t)) {
    (void)w, (void)l, (void)work, (void)done;
    return false;
}

/* ---- Driving ---- */

static client *client_at(size_t index) {
    return (client *[]){&follower->client, &publisher->client, &part->client}[index];
}

static conn *conn_of(channel which) {
    if (which <= TO_PART)
        return client_at(which)->link.dialled;
    if (which == TO_QUERY)
        return asking.link.dialled;
    if (which != TO_FOLLOWER_STREAM && which != TO_PUBLISHER_STREAM)
        return accepted[which];
    const stream_set *set = &client_at(which == TO_PUBLISHER_STREAM)->source.streams;
    return set->count ? set->streams[0].conn : NULL;
}

static void feed(channel which, uint8_t type, slice body) {
    conn *c = conn_of(which);
    if (!c)
        return;
    if (type != RAW_BYTES) {
        buffer_put_u32(&c->in, (uint32_t)body.size);
        buffer_put_u8(&c->in, type);
    }
    buffer_put(&c->in, body.data, body.size);
    loop_lock(c->loop);
    deliver_frames(c);
    loop_unlock(c->loop);
}

static void say(channel which, const message *m) {
    buffer body = {0};
    message_encode(m, &body);
    feed(which, (uint8_t)m->type, buffer_slice(&body));
    buffer_free(&body);
}

static void turn(loop *l) {
    loop_lock(l);
    l->now = clock_ms();
    l->stopping = false; /* A loop that is stopping would skip some work. */
    conns_receive(l);
    loop_unlock(l);
    /* The verifier's tasks wait for the end of the input, since they would block. */
    for (int round = 0; round < 2; round++) {
        for (worker_kind kind = 0; kind < HUB_WORKERS; kind++)
            if (kind != WORKER_WEIGHTS)
                worker_run_waiting(&l->workers[kind]);
        loop_lock(l);
        for (worker_kind kind = 0; kind < HUB_WORKERS; kind++)
            worker_complete(&l->workers[kind]);
        l->tick(l->owner);
        for (conn *c = l->conns; c; c = c->next)
            outbox_free(&c->out);
        loop_unlock(l);
    }
}

static void turn_all(void) {
    turn(&run.hub->loop);
    assert_ok(error_copy(&test_error, &run.hub->loop.failure));
    for (size_t i = 0; i <= TO_PART; i++)
        turn(&client_at(i)->loop);
    turn(&asking.loop);
}

static void dial_in(channel which, listener *to) {
    loop_lock(to->loop);
    assert_non_null(accepted[which] = listener_take(to, no_socket()));
    loop_unlock(to->loop);
}

static void join_hub(channel control, channel pieces, msg_hello hello) {
    dial_in(control, &run.hub->access.listener);
    dial_in(pieces, &run.hub->access.listener);
    say(control, &(message){MSG_HELLO, .hello = hello});
    if (!peer_of(run.hub, hello.client))
        turn(&run.hub->loop);
    hello.purpose = FOR_STREAM;
    say(pieces, &(message){MSG_HELLO, .hello = hello});
}

static void begin_upload(spw_publisher *p) {
    file spool;
    parcel *sent;
    assert_ok(file_create_scratch(&spool, run.folder, &test_error));
    assert_ok(delta_file_start(&spool, &test_error));
    assert_ok(parcel_adopt(&p->client.loop, UPLOAD_ID, &spool, &sent, &test_error));
    upload_begin(&p->upload, sent, (msg_upload){.parent = HOLDING_NOTHING});
    upload_grow(&p->upload, 0, true);
}

static void connect_all(unsigned skipped) {
    const capabilities offer =
        skipped & WITH_FEATURES ? capabilities_of_this_release() : (capabilities){0};
    /* The part has the whole publisher's session, so that neither locks the other out. */
    join_hub(
        FROM_A_PUBLISHER, FROM_A_PUBLISHER_STREAM,
        (msg_hello){
            .purpose = FOR_PUBLISHER, .token = trainer_token, .client = 1, .capabilities = offer});
    if (run.hub->access.roster.session != 1) {
        loop_lock(&run.hub->loop);
        access_hand_over(&run.hub->access, 1);
        loop_unlock(&run.hub->loop);
    }
    join_hub(FROM_A_PART, FROM_A_PART_STREAM,
             (msg_hello){.purpose = FOR_PUBLISHER,
                         .token = trainer_token,
                         .client = PARTS,
                         .part = PARTS - 1,
                         .parts = PARTS});
    join_hub(FROM_A_FOLLOWER, FROM_A_FOLLOWER_STREAM,
             (msg_hello){.purpose = FOR_FOLLOWER,
                         .token = actor_token,
                         .client = 2,
                         .region = "r",
                         .capabilities = offer});
    dial_in(TO_HUB, &run.hub->access.listener);
    dial_in(TO_RELAY, &follower->client.relay.listener);
    if (!(skipped >> TO_HUB & 1))
        say(TO_HUB, &(message){MSG_HELLO, .hello = {.purpose = FOR_STATUS, .token = actor_token}});
    if (!(skipped >> TO_RELAY & 1))
        say(TO_RELAY,
            &(message){MSG_HELLO, .hello = {.purpose = FOR_STREAM, .token = relay_token}});
    turn_all();
    for (channel which = 0; which <= TO_PART; which++) {
        if (skipped >> which & 1)
            continue;
        say(which, &(message){MSG_WELCOME, .welcome = offer});
        say(which, &(message){MSG_SOURCE, .source.hub_streams = 1});
    }
    assert_non_null(conn_of(TO_QUERY));
    say(TO_QUERY, &(message){.type = MSG_WELCOME});
    follower->client.download.transfer = (transfer){.open = true, .version = version_none()};
    const spw_bytes jobs[] = {{"a", 1}, {"b", 1}};
    assert_ok(spw_publisher_submit(publisher, 0, 0, jobs, COUNT_OF(jobs), &test_error));
    begin_upload(publisher);
    begin_upload(part);
    turn_all();
}

static void hang_up(loop *l) {
    loop_lock(l);
    for (conn *c = l->conns; c; c = c->next)
        error_set(&c->failure, SPW_UNREACHABLE, "the input has ended");
    conns_receive(l);
    conns_free(l);
    loop_unlock(l);
    loop_stop(l); /* This completes every task. */
}

static void reset_link(hub_link *l) {
    hang_up(l->loop);
    l->failure.status = SPW_OK;
    l->retry_at = 0;
}

static void reset_client(client *c) {
    reset_link(&c->link);
    download_end(&c->download, NULL);
    while (c->relay.delta_count)
        parcel_release(&c->relay.deltas[--c->relay.delta_count].parcel);
    parcel_release(&c->relay.anchor);
}

static void reset_publisher(spw_publisher *p) {
    upload_finish(&p->upload, NULL, NULL);
    p->upload = (outgoing_upload){.of_part = p == part};
    batch_list_free(&p->batches);
    p->batches = (batch_list){0};
    reset_client(&p->client);
}

static void disconnect_all(void) {
    hub *h = run.hub;
    hang_up(&h->loop);
    deriver *made = &h->publishing.verifier.deriver;
    while (h->publishing.upload.parcel || h->storage.open_count || made->count) {
        deriver_distrust(made, made->cumulative.parcel);
        deriver_distrust(made, made->excerpt.parcel);
        turn(&h->loop);
        loop_stop(&h->loop);
    }
    assert_int_equal(h->access.roster.count, 0);
    made->failed_until = 0;
    contest_close(&h->publishing.contest);
    storage_clear_suspect(&h->storage);
    path_remove(store_incoming_path(&h->storage.blobs).text);

    reset_client(&follower->client);
    leases_free(&follower->leases);
    follower->leases = (lease_list){0};
    reset_publisher(publisher);
    reset_publisher(part);
    reset_link(&asking.link);
    asking.answered = false;
    buffer_clear(asking.answer);

    if (ledger_describe(jobs_ledger(&h->jobs)).batches == 0)
        return;
    char path[PATH_MAX];
    loop_stop(&h->loop);
    jobs_close(&h->jobs);
    assert_ok(path_join(path, h->folder, LEDGER_FILE, &test_error));
    path_remove(path);
    assert_ok(jobs_open(&h->jobs, &h->serving, &h->log, h->folder, MIB, &test_error));
}

void fuzz_one(slice input) {
    reader in = reader_of(input);
    connect_all(read_u8(&in));
    for (int frames = 0; in.left && frames < MAX_FRAMES; frames++) {
        const channel which = read_u8(&in) % CHANNELS;
        const uint8_t type = read_u8(&in), size = read_u8(&in);
        feed(which, type, read_slice(&in, min_u64(size, in.left)));
        turn_all();
    }
    disconnect_all();
}

/* ---- Seeds ---- */

static buffer seed;
static bool has_seed[MSG_TYPE_COUNT];

static void add(channel which, const message *m) {
    buffer body = {0};
    message_encode(m, &body);
    assert_true(body.size <= UINT8_MAX);
    const uint8_t head[] = {(uint8_t)which, (uint8_t)m->type, (uint8_t)body.size};
    buffer_put(&seed, head, sizeof head);
    buffer_put(&seed, body.data, body.size);
    buffer_free(&body);
    has_seed[m->type] = true;
}

#define ADD(which, ...) add(which, &(message){__VA_ARGS__})

/* Ends the last seed, if there is one. */
static void next_seed(uint8_t skipped) {
    if (seed.size)
        fuzz_add_seed(buffer_slice(&seed));
    buffer_clear(&seed);
    buffer_put_u8(&seed, skipped);
}

static const slice one_byte = {(const uint8_t *)"x", 1};
static const spw_error reason = {SPW_IO, "x"};
static const url relay_url = {.address = {"127.0.0.1", 1}};

static void add_parcel(channel control, channel pieces) {
    const sha256 hash = sha256_of(one_byte);
    ADD(pieces, MSG_PIECE, .piece = {UPLOAD_ID, 0, one_byte});
    ADD(control, MSG_HASHES, .hashes = {UPLOAD_ID, 1, &hash, 1});
    ADD(pieces, MSG_MISSING, .missing = UPLOAD_ID);
}

static void add_want(channel which, uint64_t id) {
    ADD(which, MSG_WANT, .want = {1, id, &(piece_range){0, 100}, 1});
}

static void add_handshake_seeds(void) {
    const capabilities later = {"9.9", UINT64_MAX, 0}, demanding = {"9.9", UINT64_MAX, 1ULL << 40};
    msg_hello hello = {FOR_FOLLOWER,         actor_token,          9,
                       .region = "r",        .offers_relay = true, .relay = relay_url,
                       .capabilities = later};
    next_seed(UINT8_MAX);
    ADD(TO_HUB, MSG_HELLO, .hello = hello);
    ADD(FROM_A_FOLLOWER, MSG_RELAY_FAILED, .relay_failed = 1);
    ADD(TO_RELAY, MSG_HELLO, .hello = {FOR_STREAM, relay_token, .capabilities = later});
    ADD(TO_FOLLOWER, MSG_WELCOME, .welcome = later);
    ADD(TO_FOLLOWER, MSG_SOURCE, .source = {1, 1, relay_url, 1, 1});
    ADD(TO_FOLLOWER_STREAM, MSG_WELCOME, .welcome = later);
    ADD(TO_FOLLOWER_STREAM, MSG_DENY, .deny = reason);
    ADD(TO_PUBLISHER, MSG_WELCOME, .welcome = demanding);
    ADD(TO_PART, .type = MSG_REPLACED);

    hello.capabilities = demanding;
    next_seed(UINT8_MAX);
    ADD(TO_HUB, MSG_HELLO, .hello = hello);
    ADD(TO_RELAY, MSG_HELLO, .hello = {FOR_STREAM, actor_token, .client = 1});
    ADD(TO_FOLLOWER, MSG_DENY, .deny = reason);
    ADD(TO_PUBLISHER, MSG_STATUS, .status = one_byte);
    ADD(TO_QUERY, MSG_STATUS, .status = one_byte);
}

static void add_sync_seeds(holding newest, const spw_version *v) {
    next_seed(0);
    ADD(FROM_A_FOLLOWER, MSG_NEED, .need = {HOLDING_NOTHING, .target = SPW_NO_VERSION});
    add_want(FROM_A_FOLLOWER_STREAM, STORED_ID);

    next_seed(0);
    ADD(FROM_A_FOLLOWER, MSG_NEED, .need = {newest, .target = SPW_NO_VERSION});
    ADD(FROM_A_PUBLISHER, MSG_UPLOAD, .upload = {UPLOAD_ID, newest, .step = 5});
    add_parcel(FROM_A_PUBLISHER, FROM_A_PUBLISHER_STREAM);
    add_want(FROM_A_FOLLOWER_STREAM, UPLOAD_ID);
    ADD(FROM_A_PUBLISHER, MSG_WITHDRAWN, .withdrawn = {UPLOAD_ID, reason});

    next_seed(0);
    ADD(TO_FOLLOWER, MSG_OFFER, .offer = {UPLOAD_ID, PARCEL_DELTA, .newest = 0});
    add_parcel(TO_FOLLOWER, TO_FOLLOWER_STREAM);
    add_want(TO_RELAY, UPLOAD_ID);
    ADD(TO_FOLLOWER, MSG_COMMITTED, .committed = {UPLOAD_ID, .version = *v});
    ADD(TO_FOLLOWER, MSG_WITHDRAWN, .withdrawn = {UPLOAD_ID, reason});
    ADD(TO_FOLLOWER, MSG_CURRENT, .current = 0);
    ADD(TO_PUBLISHER, MSG_READY, .ready.parcel = UPLOAD_ID);
    add_want(TO_PUBLISHER_STREAM, UPLOAD_ID);
}

static void add_bucket_seeds(void) {
    const sha256 hash = sha256_of(one_byte);
    next_seed(WITH_FEATURES);
    ADD(TO_FOLLOWER, MSG_OFFER, .offer = {UPLOAD_ID, PARCEL_DELTA, .via = VIA_BUCKET});
    ADD(TO_FOLLOWER, MSG_HASHES, .hashes = {UPLOAD_ID, 1, &hash, 1});
    ADD(TO_FOLLOWER, MSG_LINK, .link = {UPLOAD_ID, 0, one_byte});
    ADD(TO_FOLLOWER, MSG_LINK, .link.parcel = UPLOAD_ID);
    ADD(FROM_A_FOLLOWER, MSG_NEED, .need = {HOLDING_NOTHING, .target = SPW_NO_VERSION});
    ADD(FROM_A_FOLLOWER, MSG_WANT_LINKS, .want_links = {STORED_ID, 0, true});
    ADD(FROM_A_FOLLOWER, MSG_BUCKET_FAILED,
        .bucket_failed = {STORED_ID, 0, BUCKET_LACKS_PART, "w"});
}

static void add_part_seeds(holding newest, const spw_version *v) {
    const msg_upload offer = {UPLOAD_ID, newest, 5, .of_part = true, .round = 1};
    next_seed(1 << TO_HUB);
    ADD(FROM_A_PART, MSG_GIVE_UP, .give_up = {0});
    ADD(FROM_A_PART, MSG_UPLOAD, .upload = offer);
    add_parcel(FROM_A_PART, FROM_A_PART_STREAM);
    ADD(TO_HUB, MSG_HELLO, .hello = {FOR_PUBLISHER, trainer_token, 1, .parts = PARTS});
    ADD(TO_HUB, MSG_UPLOAD, .upload = offer);
    ADD(TO_HUB, MSG_GIVE_UP, .give_up = {1, reason});

    next_seed(0);
    ADD(TO_PART, MSG_NEWEST, .newest = {0, *v});
    ADD(TO_PART, MSG_READY, .ready = {UPLOAD_ID, true, 1, false});
    ADD(TO_PART, MSG_COMMITTED, .committed = {UPLOAD_ID, .version = *v});
    ADD(TO_PART, MSG_WITHDRAWN, .withdrawn = {UPLOAD_ID, reason});
}

static void add_job_seeds(holding newest) {
    const submitted_job jobs[] = {{false, one_byte}, {false, one_byte}};
    const job_output output = {&newest, 1, one_byte};
    next_seed(WITH_FEATURES);
    ADD(FROM_A_FOLLOWER, MSG_REPORT, .report = {newest, newest.version, .capacity = 4});
    ADD(FROM_A_FOLLOWER, MSG_JOIN, .join = {0});
    ADD(FROM_A_PUBLISHER, MSG_SUBMIT, .submit = {.max_attempts = 1, .jobs = jobs, .count = 2});
    ADD(FROM_A_FOLLOWER, MSG_PROGRESS, .progress = {1, 5});
    ADD(FROM_A_FOLLOWER, MSG_RESULT, .result = {1, 5, output});
    ADD(FROM_A_PUBLISHER, MSG_REFUSE, .refuse = {0, 0, 1, "r"});
    ADD(FROM_A_PUBLISHER, MSG_SUBMIT,
        .submit = {.batch = 1,
                   .jobs = jobs,
                   .count = 1,
                   .conversations = {(const uint8_t *)"a number", 8}});
    ADD(FROM_A_PUBLISHER, MSG_FORGET, .forget = {1, &(uint32_t){0}, 1});
    ADD(FROM_A_FOLLOWER, MSG_HAND_BACK, .recall = 2);
    ADD(FROM_A_FOLLOWER, MSG_FAIL, .fail = {2, 5, "f"});
    ADD(FROM_A_FOLLOWER, .type = MSG_DRAIN);
    ADD(FROM_A_FOLLOWER, .type = MSG_LEAVE);
    ADD(FROM_A_PUBLISHER, MSG_KEEP, .keep = {&(uint64_t){3}, 1});
    ADD(FROM_A_PUBLISHER, MSG_AWAIT, .await = 3);
    ADD(FROM_A_PUBLISHER, MSG_SCORING, .scoring = true);
    ADD(FROM_A_PUBLISHER, MSG_CURVE,
        .curve = {SPW_CURVE_REWARD, {1, 0.5}, &(curve_point){1, 0.5}, 1});

    next_seed(WITH_FEATURES);
    ADD(TO_FOLLOWER, MSG_GRANT, .grant = {.lease = 1, .payload = one_byte});
    ADD(TO_FOLLOWER, MSG_RECALL, .recall = 1);
    ADD(TO_FOLLOWER, MSG_NOTICE, .notice = "n");
    static const uint8_t revoke[] = {8, 0, 0, 0, MSG_REVOKE, 2, 0, 0, 0, 0, 0, 0, 0};
    ADD(TO_FOLLOWER, MSG_FRAGMENT, .fragment = {revoke, 3});
    ADD(TO_FOLLOWER, MSG_FRAGMENT, .fragment = {revoke + 3, sizeof revoke - 3});
    ADD(TO_FOLLOWER, MSG_VERDICT, .verdict = {1, "v"});
    ADD(TO_FOLLOWER, MSG_REVOKE, .revoke = 1);
    ADD(TO_FOLLOWER, .type = MSG_LEAVE);
    ADD(TO_PUBLISHER, MSG_FLEET, .fleet = 3);
    ADD(TO_PUBLISHER, MSG_OUTCOME, .outcome = {.dropped = true, .text = "d"});
    ADD(TO_PUBLISHER, MSG_OUTCOME, .outcome = {0, 1, false, "n", output, 1});
}

static void add_access_seeds(holding newest) {
    const capabilities today = capabilities_of_this_release();
    const token pass = {{4}};
    next_seed(UINT8_MAX);
    ADD(TO_FOLLOWER, MSG_WELCOME, .welcome = today);
    ADD(TO_RELAY, MSG_HELLO, .hello = {FOR_STREAM, pass, .client = 1});
    ADD(TO_FOLLOWER, MSG_PASSES, .passes = {&pass, 1});
    ADD(TO_FOLLOWER, MSG_PASSES, .passes = {&relay_token, 1});
    ADD(TO_PUBLISHER, MSG_WELCOME, .welcome = today);
    ADD(TO_PUBLISHER, .type = MSG_OUTDATED);
    ADD(TO_HUB, MSG_HELLO,
        .hello = {FOR_FOLLOWER, actor_token, 9, .region = "r", .offers_relay = true,
                  .relay = relay_url, .capabilities = today});
    ADD(TO_HUB, MSG_REPORT, .report = {newest, newest.version, 0, "failed", .relay_room = 1});

    /* A contender displaces an upload, and then takes the run over with a job. */
    next_seed(1 << TO_HUB);
    ADD(FROM_A_PUBLISHER, MSG_UPLOAD, .upload = {UPLOAD_ID, newest, .step = 5});
    ADD(TO_HUB, MSG_HELLO, .hello = {FOR_PUBLISHER, trainer_token, 20, .capabilities = today});
    ADD(TO_HUB, MSG_UPLOAD, .upload = {UPLOAD_ID + 1, newest, .step = 5});
    ADD(TO_HUB, MSG_AWAIT, .await = 0);
    ADD(TO_HUB, MSG_SUBMIT, .submit = {.jobs = &(submitted_job){false, one_byte}, .count = 1});
}

static void add_join_seeds(holding newest, const spw_version *v) {
    const capabilities today = capabilities_of_this_release();
    const msg_need cold = {HOLDING_NOTHING, SPW_NO_VERSION, .base = BASE_AT_HAND,
                           .lacking = one_byte};
    next_seed(WITH_FEATURES);
    ADD(FROM_A_FOLLOWER, MSG_NEED, .need = cold);
    ADD(TO_FOLLOWER, MSG_SNAPSHOT, .snapshot = {UPLOAD_ID + 1, newest});
    ADD(TO_FOLLOWER, MSG_OFFER,
        .offer = {UPLOAD_ID, PARCEL_SNAPSHOT, 1, VIA_RELAY, .dense_bytes = 9});
    ADD(TO_FOLLOWER_STREAM, MSG_PIECE, .piece = {UPLOAD_ID, 1, one_byte});
    ADD(TO_FOLLOWER, MSG_COMMITTED, .committed = {UPLOAD_ID, *v, .has_strong_hash = true});

    /* A relay that is ready, and a joiner beside it. */
    next_seed(WITH_FEATURES | 1 << TO_HUB);
    ADD(TO_HUB, MSG_HELLO,
        .hello = {FOR_FOLLOWER, actor_token, 9, .region = "r", .offers_relay = true,
                  .relay = relay_url, .capabilities = today});
    ADD(TO_HUB, MSG_REPORT,
        .report = {newest, newest.version, .has_fetches = true, {1, .join_total = 5}});
    ADD(TO_HUB, MSG_NEED, .need = {newest, .target = SPW_NO_VERSION});
    ADD(FROM_A_FOLLOWER, MSG_NEED, .need = cold);
    ADD(FROM_A_FOLLOWER, MSG_RELAY_FAILED, .relay_failed = 1);
}

static void add_seeds(const spw_version *v) {
    const holding newest = {true, v->number, v->digest};
    add_handshake_seeds();
    add_bucket_seeds();
    add_sync_seeds(newest, v);
    add_part_seeds(newest, v);
    add_job_seeds(newest);
    add_access_seeds(newest);
    add_join_seeds(newest, v);
    next_seed(0);
    buffer_free(&seed);
    /* A new message needs a seed. */
    for (unsigned type = 0; type < MSG_TYPE_COUNT; type++)
        assert_int_equal(has_seed[type], message_is_allowed(type, ~0U, KNOWN_FEATURES));
}

/* ---- Setting up ---- */

static void remove_run(void) {
    path_remove(run.folder);
}

/* With the same tokens in every process, a corpus stays of use. */
static void open_hub(void) {
    static const char tokens[] =
        "{\"format\": 1, \"trainer\": \"01000000000000000000000000000000\","
        " \"actor\": \"02000000000000000000000000000000\"}";
    char path[PATH_MAX];
    loopback_open(&run, 0);
    atexit(remove_run);
    loopback_stop(&run);
    assert_ok(path_join(path, run.folder, TOKENS_FILE, &test_error));
    assert_ok(output_replace_file(path, (slice){(const uint8_t *)tokens, strlen(tokens)}, 0600,
                                  &test_error));
    loopback_start(&run);
}

static void open_query(void) {
    static const link_handler handler = {on_change, on_change, on_message};
    static buffer answer;
    asking.answer = &answer;
    asking.link = (hub_link){.loop = &asking.loop,
                             .handler = &handler,
                             .owner = &asking,
                             .hello.purpose = FOR_STATUS,
                             .timeout_ms = UINT32_MAX};
    assert_ok(loop_open(&asking.loop, tick, &asking, &test_error));
    assert_ok(link_open(&asking.link, run.actor, &test_error));
    assert_ok(tls_open_client(&asking.link.tls, &test_error));
}

void fuzz_set_up(void) {
    synthetic trained;
    spw_version newest;
    open_hub();
    open_query();
    synthetic_open_bf16(&trained, 512, 1);
    publisher = loopback_publisher(&run);
    for (int i = 0; i < 2; i++) {
        synthetic_step(&trained, 0.02);
        newest = publish_version(publisher, &trained.weights);
    }
    synthetic_close(&trained);
    spw_client_options options = loopback_options(run.trainer);
    options.timeout_ms = UINT32_MAX;
    options.scratch = run.folder;
    spw_client_options relaying = options;
    relaying.capacity = 2;
    relaying.region = "r";
    relaying.relay = "127.0.0.1:0";
    assert_ok(spw_follower_open(&relaying, &follower, &test_error));
    options.part = 1;
    options.parts = PARTS;
    options.session = 1;
    assert_ok(spw_publisher_open(&options, &part, &test_error));
    for (size_t i = 0; i <= TO_PART; i++)
        client_stop(client_at(i));
    follower->client.relay.token = relay_token;
    publisher->client.link.timeout_ms = UINT32_MAX;

    hub *h = run.hub;
    loop_stop(&h->loop);
    h->access.listener.ready = false;
    for (size_t i = 0; i < h->storage.catalog.count; i++)
        h->storage.catalog.entries[i].upload = STORED_ID * (i + 1);
    offline = true;
    disconnect_all();
    add_seeds(&newest);
}
