/* Frames for a hub, a follower and a publisher whose threads have been stopped, so that the input
 * alone drives their handlers. Nothing is dialled or sent: the connections have no peer.
 *
 * An input is a list of: a channel, a frame's type, a one-byte size, and the body. */
#include "../c/loopback.h"
#include "fuzzing.h"
#include "sync/follower.h"
#include "sync/publisher.h"

/* Included to put bytes where TLS would, so that the framing is fuzzed too. */
#include "wire/conn.c" // NOLINT(bugprone-suspicious-include)

#include <sys/eventfd.h>

#define RAW_BYTES 255 /* as a type: the body goes in with no frame around it */
#define STORED_ID 16  /* times the version's number plus one */
#define UPLOAD_ID 7
#define MAX_FRAMES 48
#define PARTS 3

typedef enum {
    FROM_STRANGER,
    FROM_PUBLISHER,
    FROM_FOLLOWER,
    FROM_PUBLISHER_STREAM,
    FROM_FOLLOWER_STREAM,
    TO_FOLLOWER,
    TO_PUBLISHER,
    TO_FOLLOWER_STREAM,
    FROM_PART,
    FROM_PART_STREAM,
    TO_PART,
    CHANNELS
} channel;

static loopback run;
static spw_follower *follower;
static spw_publisher *publisher, *part;
static conn *channels[CHANNELS];

static spw_status greet_hub(void *owner, conn *c, unsigned type, reader *body, spw_error *err) {
    (void)owner, (void)type;
    hello h;
    TRY(hello_read(body, &h, err));
    if (h.token.bytes[0] < ROLE_COUNT)
        h.token = run.hub->tokens.of[h.token.bytes[0]];
    peers_admit(run.hub, c, &h);
    return SPW_OK;
}

static spw_status tell_client(void *owner, conn *c, unsigned type, reader *body, spw_error *err) {
    (void)c;
    const client *to = owner;
    return to->link.handler->on_frame(owner, type, body, err);
}

static void forget(void *owner, conn *c, const spw_error *why) {
    (void)owner, (void)c, (void)why;
}

static const conn_handler stranger_handler = {greet_hub, forget, 2 * KIB};
static const conn_handler client_handler = {tell_client, forget, MAX_CONTROL_BODY};

static conn *open_channel(channel which, const conn_handler *handler, void *owner) {
    assert_ok(conn_accept(&run.hub->loop, run.hub->gate.tls, eventfd(0, EFD_CLOEXEC), handler,
                          owner, &channels[which], &test_error));
    return channels[which];
}

static void admit(channel which, purpose aim, role r) {
    hello h = {.purpose = aim, .token = run.hub->tokens.of[r], .client = r + 1, .streams = 2};
    if (which == FROM_PART || which == FROM_PART_STREAM) {
        /* Of the same session as the whole publisher, so that neither locks the other out. */
        h.parts = PARTS;
        h.part = PARTS - 1;
        h.client += h.part;
    }
    strcpy(h.region, "r");
    peers_admit(run.hub, open_channel(which, &stranger_handler, NULL), &h);
}

static void connect_all(void) {
    run.hub->loop.now = clock_ms();
    open_channel(FROM_STRANGER, &stranger_handler, NULL);
    admit(FROM_PUBLISHER, FOR_PUBLISHER, ROLE_TRAINER);
    admit(FROM_FOLLOWER, FOR_FOLLOWER, ROLE_ACTOR);
    admit(FROM_PUBLISHER_STREAM, FOR_STREAM, ROLE_TRAINER);
    admit(FROM_FOLLOWER_STREAM, FOR_STREAM, ROLE_ACTOR);
    admit(FROM_PART, FOR_PUBLISHER, ROLE_TRAINER);
    admit(FROM_PART_STREAM, FOR_STREAM, ROLE_TRAINER);

    client *c = &follower->client;
    c->link.up = open_channel(TO_FOLLOWER, &client_handler, c);
    c->transfer = (transfer){.open = true, .version = version_none()};
    bundle_admit(&c->source.streams, open_channel(TO_FOLLOWER_STREAM, &client_handler, c), 1);

    publisher->client.link.up = open_channel(TO_PUBLISHER, &client_handler, &publisher->client);
    const spw_bytes jobs[] = {{"a", 1}, {"b", 1}};
    assert_ok(spw_publisher_submit(publisher, 0, 0, jobs, COUNT_OF(jobs), &test_error));

    file spool;
    part->client.link.up = open_channel(TO_PART, &client_handler, &part->client);
    part->upload = (upload){
        .stage = UPLOAD_SENDING, .written = DELTA_PREAMBLE_BYTES, .committed = version_none()};
    assert_ok(file_create_scratch(&spool, run.folder, &test_error));
    assert_ok(delta_file_start(&spool, &test_error));
    assert_ok(parcel_open(UPLOAD_ID, &spool, &part->upload.parcel, &test_error));
}

/* The clients' links and sources are never settled, since they would dial what the input names. */
static void turn(void) {
    hub *h = run.hub;
    conns_receive(&h->loop);
    h->loop.settle(h);
    assert_ok(error_copy(&test_error, &h->failure));
    client *c = &follower->client;
    c->role->settle(follower);
    bundle_settle(&c->source.streams);
    bundle_send(&c->source.streams);
    transfer_settle(c);
    publisher->client.role->settle(publisher);
    part->client.role->settle(part);
    for (conn *sender = h->loop.conns; sender; sender = sender->next)
        buffer_clear(&sender->out);
}

static void reset_client(client *c) {
    source_want(&c->source, NULL);
    source_reset(&c->source);
    parcel_release(&c->transfer.parcel);
    c->link.up = NULL;
}

static void disconnect_all(void) {
    hub *h = run.hub;
    for (conn *c = h->loop.conns; c; c = c->next)
        error_set(&c->failure, SPW_UNREACHABLE, "the input has ended");
    conns_receive(&h->loop);
    /* In place of the keeper. */
    h->intake.kept = h->intake.parcel != NULL;
    h->intake.given_up = (lost_round){0};
    h->keeper.suspect = SPW_NO_VERSION;
    h->loop.settle(h);
    assert_int_equal(h->peer_count + h->shelf_count, 0);
    path_remove(store_incoming_path(&h->store).text);

    reset_client(&follower->client);
    reset_client(&publisher->client);
    reset_client(&part->client);
    parcel_release(&part->upload.parcel);
    part->part = (part_state){0};
    grants_free(follower);
    follower->leases = (lease_list){0};
    submissions_free(publisher);
    publisher->batches = (batch_list){0};
    conns_free(&h->loop);

    if (ledger_describe(h->jobs.ledger).batches == 0)
        return;
    char path[PATH_MAX];
    jobs_close(h);
    h->jobs = (job_service){0};
    assert_ok(path_join(path, h->folder, LEDGER_FILE, &test_error));
    path_remove(path);
    assert_ok(jobs_open(h, &test_error));
}

void fuzz_one(slice input) {
    connect_all();
    reader in = reader_of(input);
    for (int frames = 0; in.left && frames < MAX_FRAMES; frames++) {
        conn *c = channels[read_u8(&in) % CHANNELS];
        uint8_t type = read_u8(&in), size = read_u8(&in);
        slice body = read_slice(&in, min_u64(size, in.left));
        if (type != RAW_BYTES) {
            buffer_put_u32(&c->in, (uint32_t)body.size);
            buffer_put_u8(&c->in, type);
        }
        buffer_put(&c->in, body.data, body.size);
        deliver_frames(c);
        turn();
    }
    disconnect_all();
}

/* ---- Seeds ---- */

static buffer seed;

static void add_frame(channel which, message_type type, const void *body, size_t size) {
    const uint8_t head[] = {(uint8_t)which, (uint8_t)type, (uint8_t)size};
    buffer_put(&seed, head, sizeof head);
    buffer_put(&seed, body, size);
}

#define FRAME(which, type, ...)                                                                    \
    add_frame(which, type, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
#define ID(low) low, 0, 0, 0, 0, 0, 0, 0
#define ZEROS_16 ID(0), ID(0)

static void end_seed(void) {
    fuzz_add_seed(buffer_slice(&seed));
    buffer_clear(&seed);
}

/* A frame whose body is `before`, the newest version as a holding, and `after`. */
static void add_holding(channel which, message_type type, slice before, slice after) {
    const spw_version *head = &store_head(&run.hub->store)->version;
    buffer body = {0};
    buffer_put(&body, before.data, before.size);
    holding_put(&body, &(holding){true, head->number, head->digest});
    buffer_put(&body, after.data, after.size);
    add_frame(which, type, body.data, body.size);
    buffer_free(&body);
}

#define BYTES(...) ((slice){(const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__})})

static void add_parcel(channel control, channel pieces) {
    uint8_t hashes[10 + sizeof(sha256)] = {ID(UPLOAD_ID), 1, 1};
    sha256 hash = sha256_of(BYTES('x'));
    memcpy(hashes + 10, &hash, sizeof hash);
    FRAME(pieces, MSG_PIECE, ID(UPLOAD_ID), 0, 1, 'x');
    add_frame(control, MSG_HASHES, hashes, sizeof hashes);
    FRAME(pieces, MSG_MISSING, ID(UPLOAD_ID));
}

static void add_sync_seeds(void) {
    buffer relay_hello = {0};
    const slice start =
        BYTES(1, FOR_FOLLOWER, ID(ROLE_ACTOR), ID(0), ID(9), 0, 8, 1, 'n', 1, 'r', 1);
    buffer_put(&relay_hello, start.data, start.size);
    url_put(&relay_hello, &(url){.address = {"127.0.0.1", 1}});
    add_frame(FROM_STRANGER, MSG_HELLO, relay_hello.data, relay_hello.size);
    FRAME(FROM_FOLLOWER, MSG_RELAY_FAILED, ID(1));
    end_seed();
    buffer_free(&relay_hello);

    FRAME(FROM_FOLLOWER, MSG_NEED, 0, 0, ZEROS_16, 0, 0, 0, 0);
    FRAME(FROM_FOLLOWER_STREAM, MSG_WANT, 1, ID(STORED_ID), 1, 0, 100);
    FRAME(FROM_STRANGER, MSG_HELLO, 1, FOR_STATUS, ZEROS_16, ID(9), 0, 0, 0, 0, 0);
    end_seed();

    add_holding(FROM_FOLLOWER, MSG_NEED, (slice){0}, BYTES(0, 0, 0, 0));
    add_holding(FROM_PUBLISHER, MSG_UPLOAD, BYTES(ID(UPLOAD_ID)), BYTES(5));
    add_parcel(FROM_PUBLISHER, FROM_PUBLISHER_STREAM);
    FRAME(FROM_FOLLOWER_STREAM, MSG_WANT, 1, ID(UPLOAD_ID), 1, 0, 100);
    FRAME(FROM_PUBLISHER, MSG_WITHDRAWN, ID(UPLOAD_ID), SPW_IO, 1, 'x');
    end_seed();

    FRAME(TO_FOLLOWER, MSG_ROUTE, 2, 0);
    FRAME(TO_FOLLOWER, MSG_OFFER, ID(UPLOAD_ID), PARCEL_DELTA, 1);
    add_parcel(TO_FOLLOWER, TO_FOLLOWER_STREAM);
    FRAME(TO_FOLLOWER, MSG_COMMITTED, ID(UPLOAD_ID), 1, ZEROS_16, ZEROS_16, 0, 0, 0, 0, 0);
    FRAME(TO_FOLLOWER, MSG_WITHDRAWN, ID(UPLOAD_ID), SPW_IO, 1, 'x');
    end_seed();
}

static void add_part_seeds(void) {
    FRAME(FROM_PART, MSG_GIVE_UP, 0, 0, 0);
    add_holding(FROM_PART, MSG_UPLOAD, BYTES(ID(UPLOAD_ID)), BYTES(5, 1, SPW_ADAPTIVE, 0));
    add_parcel(FROM_PART, FROM_PART_STREAM);
    FRAME(FROM_STRANGER, MSG_HELLO, 1, FOR_PUBLISHER, ZEROS_16, ID(1), 0, 2, 0, 0, 0, PARTS, 0);
    add_holding(FROM_STRANGER, MSG_UPLOAD, BYTES(ID(UPLOAD_ID)), BYTES(5, 1, SPW_ADAPTIVE, 0));
    FRAME(FROM_STRANGER, MSG_GIVE_UP, 1, SPW_IO, 1, 'x');
    end_seed();

    FRAME(TO_PART, MSG_NEWEST, 0, 1, ZEROS_16, ZEROS_16, 0, 0, 0, 0, 0);
    FRAME(TO_PART, MSG_READY, ID(UPLOAD_ID), 1, 0);
    FRAME(TO_PART, MSG_COMMITTED, ID(UPLOAD_ID), 1, ZEROS_16, ZEROS_16, 0, 0, 0, 0, 0);
    FRAME(TO_PART, MSG_WITHDRAWN, ID(UPLOAD_ID), SPW_IO, 1, 'x');
    end_seed();
}

static void add_job_seeds(void) {
    add_holding(FROM_FOLLOWER, MSG_REPORT, (slice){0}, BYTES(2, 4));
    FRAME(FROM_FOLLOWER, MSG_JOIN, 0, 0);
    FRAME(FROM_PUBLISHER, MSG_SUBMIT, 1, 0, 0, 0, 0, 0, 0, 2, 0, 1, 'a', 0, 1, 'b');
    FRAME(FROM_FOLLOWER, MSG_PROGRESS, ID(1), 5);
    add_holding(FROM_FOLLOWER, MSG_RESULT, BYTES(ID(1), 5, 1), BYTES(1, 'r'));
    FRAME(FROM_FOLLOWER, MSG_FAIL, ID(2), 5, 1, 'f');
    FRAME(FROM_FOLLOWER, MSG_DRAIN, 0);
    FRAME(FROM_FOLLOWER, MSG_LEAVE, 0);
    FRAME(FROM_PUBLISHER, MSG_KEEP, 1, 3);
    FRAME(FROM_PUBLISHER, MSG_AWAIT, 3);
    end_seed();

    FRAME(TO_FOLLOWER, MSG_GRANT, ID(1), 0, 0, 0, 0, 1, 'a');
    FRAME(TO_FOLLOWER, MSG_VERDICT, ID(1), 1, 'v');
    FRAME(TO_FOLLOWER, MSG_REVOKE, ID(1));
    FRAME(TO_PUBLISHER, MSG_FLEET, 3);
    FRAME(TO_PUBLISHER, MSG_OUTCOME, 0, 0, 1, 1, 'd');
    add_holding(TO_PUBLISHER, MSG_OUTCOME, BYTES(0, 1, 0, 1, 'n', 1), BYTES(1, 'r'));
    end_seed();
}

static void remove_run(void) {
    path_remove(run.folder);
}

static void stop_client(client *c) {
    client_stop(c);
    reset_client(c);
    c->link.dialled = NULL;
    conns_free(&c->loop);
}

void fuzz_set_up(void) {
    synthetic trained;
    synthetic_open_bf16(&trained, 512, 1);
    loopback_open(&run, 0);
    atexit(remove_run);
    publisher = loopback_publisher(&run);
    for (int i = 0; i < 2; i++) {
        synthetic_step(&trained, 0.02);
        publish_version(publisher, &trained.weights);
    }
    synthetic_close(&trained);
    spw_client_options options = loopback_options(run.actor);
    options.capacity = 2;
    options.scratch = run.folder;
    assert_ok(spw_follower_open(&options, &follower, &test_error));
    options = loopback_options(run.trainer);
    options.part = 1;
    options.parts = PARTS;
    options.session = 1;
    assert_ok(spw_publisher_open(&options, &part, &test_error));
    stop_client(&part->client);
    stop_client(&follower->client);
    stop_client(&publisher->client);

    hub *h = run.hub;
    loop_stop(&h->loop);
    pthread_join(h->keeper.thread, NULL);
    gate_settle(&h->gate);
    for (size_t i = 0; i < h->store.count; i++)
        h->store.entries[i].upload = STORED_ID * (i + 1);
    disconnect_all();
    add_sync_seeds();
    add_part_seeds();
    add_job_seeds();
    buffer_free(&seed);
}
