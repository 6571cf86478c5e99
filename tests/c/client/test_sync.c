/* Publishers and followers, through a hub in this process. */
#include "checkpoint/checkpoint.h"
#include "client/follower.h"
#include "client/publisher.h"
#include "loopback.h"
#include "store/retention.h"

#define SEGMENT_ELEMENTS (4 * MIB)

static loopback run;
static synthetic trained;
static spw_publisher *publisher;
static spw_follower *follower, *relaying;

static int set_up(void **state) {
    (void)state;
    loopback_open(&run, 0);
    synthetic_open_small(&trained, 1);
    publisher = loopback_publisher(&run);
    follower = relaying = NULL;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    spw_follower_close(follower);
    spw_follower_close(relaying);
    spw_publisher_close(publisher);
    loopback_close(&run);
    synthetic_close(&trained);
    return 0;
}

static spw_version publish_step(double share) {
    synthetic_step(&trained, share);
    return publish_version(publisher, &trained.weights);
}

static uint64_t received_by(spw_follower *f) {
    spw_follower_state state = {.size = sizeof state};
    assert_ok(spw_follower_get_state(f, &state, &test_error));
    return state.received_bytes;
}

static void await_staged(spw_follower *f, int64_t number) {
    AWAIT(&f->client.loop, f->client.weights.staged && f->client.weights.held.number == number);
}

static void an_engine_is_exact_whichever_steps_it_skips(void **state) {
    (void)state;
    const double shares[] = {0.01, 0, 0.01, 1, 0.02, 0.3};
    model engine;
    clone_model(&engine, &trained.weights);
    follower = loopback_follower(&run);
    for (int64_t number = 0; number < 18; number++) {
        assert_int_equal(publish_step(shares[number % 6]).number, number);
        if (number < 6 || number % 4 == 1)
            follow_to(follower, &engine, number);
    }
    assert_same_weights(&engine, &trained.weights);
    model_free(&engine);
}

static void a_failed_update_leaves_service_and_the_next_is_whole(void **state) {
    (void)state;
    follower = loopback_follower(&run);
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
    AWAIT(&run.hub->loop,
          served_as(run.hub, follower->client.link.hello.client)->report.active.any);
    publish_step(0.01);
    const spw_update *update;
    assert_ok(spw_follower_begin_update(follower, PATIENCE_MS, &update, &test_error));
    spw_follower_end_update(follower, false);
    AWAIT(&run.hub->loop,
          !served_as(run.hub, follower->client.link.hello.client)->report.active.any);
    assert_follows_to(follower, &trained.weights, 1);
}

static void open_region(void) {
    spw_client_options options = loopback_options(run.actor);
    options.region = "west";
    options.relay = "127.0.0.1:0";
    assert_ok(spw_follower_open(&options, &relaying, &test_error));
    AWAIT(&relaying->client.loop, relaying->client.link.up);
}

static void join_region(void) {
    spw_client_options options = loopback_options(run.actor);
    options.region = "west";
    assert_ok(spw_follower_open(&options, &follower, &test_error));
}

static void the_first_segment_passes_a_relay_before_the_rest_is_put(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, SEGMENT_ELEMENTS + MIB, 1);
    open_region();
    join_region();
    client *c = &follower->client;
    AWAIT(&c->loop, c->source.relay && streams_open_count(&c->source.streams));

    const char *name = trained.weights.manifest.tensors[0].name;
    const uint8_t *data = trained.weights.places[0].memory;
    const size_t first = 2 * SEGMENT_ELEMENTS + MIB;
    begin_version(publisher, &trained.weights);
    assert_ok(spw_publisher_put(publisher, name, 0, data, first, &test_error));
    AWAIT(&c->loop,
          c->download.transfer.parcel && parcel_ready_bytes(c->download.transfer.parcel) > MIB);
    const spw_update *update;
    assert_fails(spw_follower_begin_update(follower, 0, &update, &test_error), SPW_TIMEOUT, "");
    AWAIT(&run.hub->loop, peer_of(run.hub, c->link.hello.client)->streams.sending.bytes == 0);

    assert_ok(spw_publisher_put(publisher, name, first, data + first, MIB, &test_error));
    assert_ok(spw_publisher_end(publisher, &test_error));
    assert_follows_to(follower, &trained.weights, 0);
}

/* It holds for the connections that are made from now on. */
static void claim(loop *l, capabilities own) {
    monitor_lock(&l->lock);
    l->capabilities = own;
    monitor_unlock(&l->lock);
}

static void a_client_that_lacks_a_feature_is_served_without_it_or_told(void **state) {
    (void)state;
    const feature_set later = (feature_set)1 << 40; /* and the next two bits */
    publish_step(0.01);
    claim(&run.hub->loop, (capabilities){"9.0", .offered = 3 * later});
    follower = loopback_follower(&run);
    assert_follows_to(follower, &trained.weights, 0);

    /* It dials again, as a client that has one of the hub's two features. */
    client *c = &follower->client;
    claim(&c->loop, (capabilities){"8.0", .offered = 6 * later, .required = 2 * later});
    claim(&run.hub->loop, (capabilities){"9.0", .offered = 3 * later, .required = 2 * later});
    monitor_lock(&run.hub->loop.lock);
    conn_send(peer_of(run.hub, c->link.hello.client)->control,
              &(message){MSG_DENY, .deny = {SPW_UNREACHABLE, "dial again"}});
    monitor_unlock(&run.hub->loop.lock);
    const stream_set *set = &c->source.streams;
    AWAIT(&c->loop, c->link.up && conn_features(c->link.up) == 2 * later && set->count &&
                        conn_features(set->streams[0].conn) == 2 * later);

    relaying = loopback_follower(&run);
    const spw_update *update;
    assert_fails(spw_follower_begin_update(relaying, PATIENCE_MS, &update, &test_error),
                 SPW_REFUSED, "install Sparrow 9.0 or later on the client");
}

static void a_relay_cannot_alter_weights(void **state) {
    (void)state;
    open_region();
    await_staged(relaying, publish_step(0.01).number);
    client_lock(&relaying->client);
    const file *stock = &relaying->client.relay.anchor->file;
    client_unlock(&relaying->client, SPW_OK);
    assert_ok(file_write(stock, 3 * PIECE_BYTES, "forged", 6, &test_error));
    join_region();
    assert_follows_to(follower, &trained.weights, 0);
    uint64_t id = follower->client.link.hello.client;
    AWAIT(&run.hub->loop, served_as(run.hub, id)->source.avoided[0].relay);
}

static void a_cold_join_yields_while_a_live_delta_is_sent(void **state) {
    (void)state;
    hub *h = run.hub;
    relaying = loopback_follower(&run);
    await_staged(relaying, publish_step(0.01).number);
    AWAIT(&h->loop, h->serving.yielding.live_sent_at == 0);
    await_staged(relaying, publish_step(0.01).number);
    AWAIT(&h->loop, h->serving.yielding.live_sent_at && h->serving.yielding.until);

    /* As if the live delta were still going out. */
    monitor_lock(&h->loop.lock);
    h->serving.yielding.live_sent_at = h->serving.yielding.until = INT64_MAX;
    monitor_unlock(&h->loop.lock);
    follower = loopback_follower(&run);
    const peer *cold;
    AWAIT(&h->loop, (cold = peer_of(h, follower->client.link.hello.client)) &&
                        cold->streams.sending.wanted_at &&
                        serve_client(&h->serving, cold)->delivery.announcer.finished);
    monitor_lock(&h->loop.lock);
    uint64_t sent = cold->streams.sending.bytes;
    h->serving.yielding.until = 0;
    monitor_unlock(&h->loop.lock);
    assert_int_equal(sent, 0);
    assert_follows_to(follower, &trained.weights, 1);
}

static void a_cold_relay_is_never_held_back_altogether(void **state) {
    (void)state;
    publish_step(0.01);
    monitor_lock(&run.hub->loop.lock);
    run.hub->serving.yielding.live_sent_at = run.hub->serving.yielding.until = INT64_MAX;
    monitor_unlock(&run.hub->loop.lock);
    open_region();
    assert_follows_to(relaying, &trained.weights, 0);
}

static void a_cancelled_version_changes_nothing_and_can_be_repeated(void **state) {
    (void)state;
    model engine;
    follower = loopback_follower(&run);
    publish_step(0.01);
    clone_model(&engine, &trained.weights);
    follow_to(follower, &engine, 0);
    synthetic_step(&trained, 1);
    begin_version(publisher, &trained.weights);
    put_tensors(publisher, &trained.weights);
    AWAIT(&follower->client.loop, follower->client.weights.use == WEIGHTS_STEPPING);
    spw_publisher_cancel(publisher);

    spw_version newest = {.size = sizeof newest};
    assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, &newest, &test_error));
    assert_int_equal(newest.number, 0);
    begin_version(publisher, &trained.weights);
    assert_int_not_equal(spw_publisher_end(publisher, &test_error), SPW_OK);
    assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error));
    assert_int_equal(publish_version(publisher, &trained.weights).number, 1);
    follow_to(follower, &engine, 1);
    assert_same_weights(&engine, &trained.weights);
    model_free(&engine);
}

static size_t largest_tensor(void) {
    const manifest *m = &trained.weights.manifest;
    size_t largest = 0;
    for (size_t i = 0; i < m->tensor_count; i++)
        largest = m->tensors[i].bytes > m->tensors[largest].bytes ? i : largest;
    return largest;
}

static void a_faulty_delta_is_refused_and_costs_followers_nothing(void **state) {
    (void)state;
    follower = loopback_follower(&run);
    await_staged(follower, publish_step(0.01).number);
    const uint64_t before = received_by(follower);
    /* The publisher takes this change for one that the hub has. */
    publisher->client.weights.replica.weights.places[largest_tensor()].memory[0] ^= 1;
    trained.weights.places[largest_tensor()].memory[0] ^= 1;

    /* With the verifier held back, the follower finds the fault before the hub does. */
    hold_worker(&run.hub->loop, WORKER_WEIGHTS);
    begin_version(publisher, &trained.weights);
    put_tensors(publisher, &trained.weights);
    assert_ok(spw_publisher_end(publisher, &test_error));
    const transfer *t = &follower->client.download.transfer;
    AWAIT(&follower->client.loop, t->parcel && parcel_complete(t->parcel));
    let_worker_go();

    assert_fails(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error), SPW_REFUSED,
                 "came out wrong");
    assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error));
    assert_int_equal(publish_version(publisher, &trained.weights).number, 1);
    await_staged(follower, 1);
    assert_true(received_by(follower) - before < PIECE_BYTES);
    assert_follows_to(follower, &trained.weights, 1);
}

static void a_follower_whose_copy_has_changed_heals_itself(void **state) {
    (void)state;
    follower = loopback_follower(&run);
    await_staged(follower, publish_step(0.01).number);
    client_lock(&follower->client);
    follower->client.weights.replica.weights.places[largest_tensor()].memory[1] ^= 1;
    client_unlock(&follower->client, SPW_OK);
    await_staged(follower, publish_step(0.01).number);
    assert_follows_to(follower, &trained.weights, 1);
}

static void a_seed_spares_the_download_even_before_the_first_version(void **state) {
    (void)state;
    char seed[PATH_MAX];
    assert_ok(path_join(seed, run.folder, "seed", &test_error));
    assert_ok(checkpoint_save(&trained.weights, seed, &test_error));
    spw_client_options options = loopback_options(run.actor);
    options.seed = seed;
    assert_ok(spw_follower_open(&options, &follower, &test_error));
    const peer *p;
    AWAIT(&run.hub->loop, (p = peer_of(run.hub, follower->client.link.hello.client)) &&
                              serve_client(&run.hub->serving, p)->delivery.waiting);
    publish_version(publisher, &trained.weights);
    assert_follows_to(follower, &trained.weights, 0);
    assert_true(received_by(follower) < PIECE_BYTES);
}

static void a_stuck_disk_holds_up_only_what_needs_it(void **state) {
    (void)state;
    follower = loopback_follower(&run);
    await_staged(follower, publish_step(0.01).number);
    hold_worker(&run.hub->loop, WORKER_LEDGER);
    assert_ok(spw_publisher_submit(publisher, 0, 0, &(spw_bytes){"job", 3}, 1, &test_error));
    AWAIT(&run.hub->loop, run.hub->jobs.driver.committing);
    await_staged(follower, publish_step(0.01).number);
    let_worker_go();

    hold_worker(&run.hub->loop, WORKER_LOOKUPS);
    await_staged(follower, publish_step(0.01).number);
    let_worker_go();

    hold_worker(&run.hub->loop, WORKER_FILES);
    relaying = loopback_follower(&run);
    AWAIT(&relaying->client.loop, streams_open_count(&relaying->client.source.streams));
    let_worker_go();
    assert_follows_to(relaying, &trained.weights, 2);
}

static void a_relay_whose_name_does_not_resolve_holds_up_no_other_message(void **state) {
    (void)state;
    spw_client_options options = loopback_options(run.actor);
    options.region = "region";
    options.capacity = 1;
    assert_ok(spw_follower_open(&options, &follower, &test_error));
    publish_version(publisher, &trained.weights);
    assert_follows_to(follower, &trained.weights, 0);
    client *c = &follower->client;
    hold_worker(&c->loop, WORKER_LOOKUPS);
    options = loopback_options(run.actor);
    options.region = "region";
    options.relay = "127.0.0.1:0";
    assert_ok(spw_follower_open(&options, &relaying, &test_error));
    AWAIT(&c->loop, c->source.relay && c->source.lookup.running);

    const spw_job *job;
    const spw_result *results;
    size_t count;
    assert_ok(spw_publisher_submit(publisher, 0, 0, &(spw_bytes){"job", 3}, 1, &test_error));
    assert_ok(spw_follower_take_job(follower, PATIENCE_MS, &job, &test_error));
    assert_ok(spw_follower_finish_job(follower, job, job->payload, 1, &test_error));
    assert_ok(spw_publisher_collect(publisher, 0, PATIENCE_MS, &results, &count, &test_error));
    assert_null(results->dropped);
    let_worker_go();
}

static void a_follower_with_a_stuck_disk_stops_reading_and_keeps_its_relay(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 3 * SEGMENT_ELEMENTS, 1);
    open_region();
    join_region();
    client *c = &follower->client;
    AWAIT(&c->loop, c->source.relay && streams_open_count(&c->source.streams));
    begin_version(publisher, &trained.weights);
    AWAIT(&c->loop, c->source.streams.receiving.asked);
    hold_worker(&c->loop, WORKER_FILES);
    put_tensors(publisher, &trained.weights);
    assert_ok(spw_publisher_end(publisher, &test_error));
    await_staged(relaying, 0);
    AWAIT(&c->loop, c->loop.unwritten_bytes > 4 * MIB);
    const int64_t later = clock_ms() + 3500;
    AWAIT(&c->loop, c->loop.now > later && c->source.relay && c->loop.unwritten_bytes < 5 * MIB);
    let_worker_go();
    assert_follows_to(follower, &trained.weights, 0);
}

/* A follower that hears nothing asks again. If that restarted the reads, a slow disk would never
 * finish one in time. */
static void asking_again_does_not_restart_a_slow_read(void **state) {
    (void)state;
    hub *h = run.hub;
    publish_step(0.01);
    monitor_lock(&h->loop.lock);
    h->serving.yielding.live_sent_at = h->serving.yielding.until = INT64_MAX;
    monitor_unlock(&h->loop.lock);
    follower = loopback_follower(&run);
    const peer *p;
    AWAIT(&h->loop, (p = peer_of(h, follower->client.link.hello.client)) &&
                        serve_client(&h->serving, p)->delivery.announcer.finished);
    hold_worker(&h->loop, WORKER_FILES);
    monitor_lock(&h->loop.lock);
    h->serving.yielding.until = 0;
    monitor_unlock(&h->loop.lock);

    const void *first = NULL, *later = NULL;
    uint64_t serial = 0;
    const stream_set *set = &p->streams;
    AWAIT(&h->loop, (first = set->sending.read_ahead.runs[0]) && (serial = set->sending.serial));
    AWAIT(&h->loop, set->sending.serial > serial && (later = set->sending.read_ahead.runs[0]));
    let_worker_go();
    assert_true(later == first);
    assert_follows_to(follower, &trained.weights, 0);
}

static void a_replaced_publisher_is_locked_out(void **state) {
    (void)state;
    publish_step(0.01);
    spw_publisher *replaced = publisher;
    synthetic_step(&trained, 0.01);
    begin_version(replaced, &trained.weights);
    put_tensors(replaced, &trained.weights);
    publisher = loopback_publisher(&run);
    assert_int_equal(publish_step(0.01).number, 1);
    spw_status status = spw_publisher_end(replaced, &test_error);
    if (status == SPW_OK)
        status = spw_publisher_wait(replaced, PATIENCE_MS, NULL, &test_error);
    assert_fails(status, SPW_DENIED, "another publisher has taken over");
    spw_publisher_close(replaced);
    assert_int_equal(publish_step(0.01).number, 2);
}

static void a_version_that_is_begun_outlasts_a_restart_of_the_hub(void **state) {
    (void)state;
    follower = loopback_follower(&run);
    for (int64_t number = 0; number < 3; number++) {
        synthetic_step(&trained, 0.2);
        begin_version(publisher, &trained.weights);
        put_tensors(publisher, &trained.weights);
        if (number == 1)
            assert_ok(spw_publisher_end(publisher, &test_error));
        loopback_stop(&run);
        loopback_start(&run);
        if (number != 1)
            assert_ok(spw_publisher_end(publisher, &test_error));
        spw_version v = {.size = sizeof v};
        assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, &v, &test_error));
        assert_int_equal(v.number, number);
    }
    assert_follows_to(follower, &trained.weights, 2);
}

static void a_publisher_starts_afresh_on_a_backup_from_before_it_came(void **state) {
    (void)state;
    publish_step(0.01);
    loopback_stop(&run);
    const char *later[] = {VERSIONS_FOLDER, PUBLISHER_FILE, LEDGER_FILE};
    for (size_t i = 0; i < COUNT_OF(later); i++) {
        char path[PATH_MAX];
        assert_ok(path_join(path, run.folder, later[i], &test_error));
        path_remove(path);
    }
    begin_version(publisher, &trained.weights);
    put_tensors(publisher, &trained.weights);
    assert_ok(spw_publisher_end(publisher, &test_error));
    loopback_start(&run);
    assert_fails(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error), SPW_REFUSED,
                 "does not follow");
    assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error));
    assert_int_equal(publish_step(0.01).number, 0);
}

static spw_status count_entry(void *count, const char *name, spw_error *err) {
    (void)name, (void)err;
    ++*(size_t *)count;
    return SPW_OK;
}

static size_t entries_in(const char *folder) {
    size_t count = 0;
    assert_ok(folder_visit(folder, count_entry, &count, &test_error));
    return count;
}

static void a_stalled_reader_pins_its_files_but_cannot_stop_the_run(void **state) {
    (void)state;
    loopback_stop(&run);
    run.max_disk = 5 * trained.weights.manifest.tensor_bytes / 2;
    loopback_start(&run);
    hub *h = run.hub;
    follower = loopback_follower(&run);
    publish_step(0.01);
    const spw_update *update;
    assert_ok(spw_follower_begin_update(follower, PATIENCE_MS, &update, &test_error));
    const spw_version second = publish_step(0.01);
    const file_key stalled = key_of_step(&second);
    AWAIT(&follower->client.loop, follower->client.download.transfer.version.number == 1);
    const size_t threads = entries_in("/proc/self/task"), descriptors = entries_in("/proc/self/fd");

    for (int64_t number = 2; number <= 80; number++) {
        publish_step(0.1);
        monitor_lock(&h->loop.lock);
        const catalog_file *first = catalog_find_file(&h->storage.catalog, stalled);
        bool pinned = first && first->pinned;
        uint64_t used = retention_used_bytes(&h->storage.catalog);
        monitor_unlock(&h->loop.lock);
        assert_true(used <= run.max_disk && (pinned || number > 2));
    }
    AWAIT(&h->loop, !catalog_find(&h->storage.catalog, 1));
    assert_int_equal(entries_in("/proc/self/task"), threads);
    AWAIT(&h->loop, entries_in("/proc/self/fd") <= descriptors + 4);
    spw_follower_end_update(follower, false);
    assert_follows_to(follower, &trained.weights, 80);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_engine_is_exact_whichever_steps_it_skips),
        TEST(a_failed_update_leaves_service_and_the_next_is_whole),
        TEST(the_first_segment_passes_a_relay_before_the_rest_is_put),
        TEST(a_client_that_lacks_a_feature_is_served_without_it_or_told),
        TEST(a_relay_cannot_alter_weights),
        TEST(a_cold_join_yields_while_a_live_delta_is_sent),
        TEST(a_cold_relay_is_never_held_back_altogether),
        TEST(a_cancelled_version_changes_nothing_and_can_be_repeated),
        TEST(a_faulty_delta_is_refused_and_costs_followers_nothing),
        TEST(a_follower_whose_copy_has_changed_heals_itself),
        TEST(a_seed_spares_the_download_even_before_the_first_version),
        TEST(a_stuck_disk_holds_up_only_what_needs_it),
        TEST(a_relay_whose_name_does_not_resolve_holds_up_no_other_message),
        TEST(a_follower_with_a_stuck_disk_stops_reading_and_keeps_its_relay),
        TEST(asking_again_does_not_restart_a_slow_read),
        TEST(a_replaced_publisher_is_locked_out),
        TEST(a_version_that_is_begun_outlasts_a_restart_of_the_hub),
        TEST(a_publisher_starts_afresh_on_a_backup_from_before_it_came),
        TEST(a_stalled_reader_pins_its_files_but_cannot_stop_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
