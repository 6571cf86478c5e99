/* Joins from a relay's snapshot and from the base model, through a hub in this process. */
#include "checkpoint/checkpoint.h"
#include "client/follower.h"
#include "client/publisher.h"
#include "hub/serve/relays.h"
#include "loopback.h"

#include <stdio.h>

static loopback run;
static synthetic trained;
static spw_publisher *publisher;
static spw_follower *relaying, *joiner;
static char base[96];
static int64_t newest;

static void publish_steps(int count) {
    for (int i = 0; i < count; i++) {
        synthetic_step(&trained, 0.01);
        newest = publish_version(publisher, &trained.weights).number;
    }
}

static int set_up(void **state) {
    (void)state;
    loopback_open(&run, 0);
    synthetic_open_small(&trained, 1);
    snprintf(base, sizeof base, "%s/base", run.folder);
    assert_ok(checkpoint_save(&trained.weights, base, &test_error));
    publisher = loopback_publisher(&run);
    assert_ok(spw_publisher_checkpoint(publisher, base, NULL, &test_error));
    assert_ok(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &test_error));
    publish_steps(6);
    relaying = joiner = NULL;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    spw_follower_close(joiner);
    spw_follower_close(relaying);
    spw_publisher_close(publisher);
    loopback_close(&run);
    synthetic_close(&trained);
    return 0;
}

static spw_follower *open_follower(const char *region, const char *seed) {
    spw_client_options options = loopback_options(run.actor);
    options.region = region;
    options.seed = seed;
    spw_follower *f;
    assert_ok(spw_follower_open(&options, &f, &test_error));
    return f;
}

static const served_client *served(const spw_follower *f) {
    static const served_client absent;
    const uint64_t id = f->client.link.hello.client;
    return peer_of(run.hub, id) ? served_as(run.hub, id) : &absent;
}

static void start_relay(void) {
    relaying = open_follower("auto", base);
    AWAIT(&run.hub->loop, served(relaying)->joined_at && served(relaying)->source.is_ready);
}

static uint64_t bytes_from_hub(spw_follower *f) {
    client_lock(&f->client);
    const uint64_t bytes = f->client.weights.meter.received.hub;
    client_unlock(&f->client, SPW_OK);
    return bytes;
}

static void assert_joiner_is_exact(void) {
    assert_follows_to(joiner, &trained.weights, newest);
    const side_file *config = &trained.weights.manifest.files[0],
                    *got = manifest_file_like(&follower_weights(joiner)->manifest, config);
    assert_non_null(got);
    assert_memory_equal(got->data, config->data, config->size);
}

static void a_snapshot_is_staged_only_once_the_hub_vouches_and_steps_go_on_meanwhile(void **state) {
    (void)state;
    start_relay();
    /* The hub has asked for the snapshot, and its hash waits behind this. */
    hold_worker(&run.hub->loop, WORKER_WEIGHTS);
    joiner = open_follower("auto", NULL);
    const transfer *t = &joiner->client.download.transfer;
    AWAIT(&joiner->client.loop,
          t->parcel && t->offer.kind == PARCEL_SNAPSHOT && parcel_complete(t->parcel));
    AWAIT(&joiner->client.loop, !joiner->client.weights.staged);
    let_worker_go();
    publish_steps(3);
    assert_joiner_is_exact();
    assert_int_equal(bytes_from_hub(joiner), 0);
    publish_steps(9);
    AWAIT(&relaying->client.loop, !relaying->client.relay.snapshot);
}

static void a_relay_that_has_waited_long_for_the_hub_is_not_stuck(void **state) {
    (void)state;
    start_relay();
    loop *l = &run.hub->loop;
    loop_lock(l);
    ((served_client *)served(relaying))->progress_at -= 2 * RELAY_PATIENCE_MS;
    loop_unlock(l);
    AWAIT(l, !relays_view(&run.hub->serving, peer_of(run.hub, relaying->client.link.hello.client))
                  .is_stuck);
}

static void assert_forgery_is_refused(void) {
    joiner = open_follower("auto", NULL);
    assert_joiner_is_exact();
    AWAIT(&run.hub->loop, served(joiner)->source.avoided[0].relay);
    assert_true(bytes_from_hub(joiner) > trained.weights.manifest.tensor_bytes / 2);
}

static void a_relay_cannot_forge_the_weights_of_a_snapshot(void **state) {
    (void)state;
    start_relay();
    const model *weights = follower_weights(relaying);
    size_t index = 0;
    while (!weights->manifest.tensors[index].bytes)
        index++;
    client_lock(&relaying->client);
    weights->places[index].memory[0] ^= 1;
    client_unlock(&relaying->client, SPW_OK);
    assert_forgery_is_refused();
}

/* The digest does not cover side files, so this is a forgery that only the strong hash shows. */
static void a_relay_cannot_forge_a_side_file(void **state) {
    (void)state;
    start_relay();
    client_lock(&relaying->client);
    side_file *config = &follower_weights(relaying)->manifest.files[0];
    config->data[0] ^= 1;
    config->hash = hash_bytes(config->data, config->size, 0);
    client_unlock(&relaying->client, SPW_OK);
    assert_forgery_is_refused();
}

static void a_cumulative_delta_is_reused_until_it_is_stale(void **state) {
    (void)state;
    const deriver *made = &run.hub->publishing.verifier.deriver;
    publish_steps(20);
    for (int i = 0; i < 2; i++) {
        synthetic_step(&trained, 0.001);
        newest = publish_version(publisher, &trained.weights).number;
        spw_follower_close(joiner);
        joiner = open_follower(NULL, base);
        assert_joiner_is_exact();
        assert_true(bytes_from_hub(joiner) < trained.weights.manifest.tensor_bytes / 5);
    }
    AWAIT(&run.hub->loop, made->serial == 1 && run.hub->storage.catalog.derived_bytes);
    publish_steps(12);
    AWAIT(&run.hub->loop, !run.hub->storage.catalog.derived_bytes);
}

/* ---- Parcels without hashes ------------------------------------------------------------------ */

static void do_nothing(void *owner) {
    (void)owner;
}

static void a_short_piece_ends_a_snapshot_and_no_piece_passes_its_limit(void **state) {
    (void)state;
    static const uint8_t data[PIECE_BYTES];
    loop idle;
    assert_ok(loop_open(&idle, do_nothing, NULL, &test_error));
    for (size_t last_bytes = 0; last_bytes < 2; last_bytes++) {
        parcel *p;
        assert_ok(parcel_open(&idle, 1, open_scratch_file, NULL, &p, &test_error));
        p->unhashed = true;
        p->size_limit = 3 * PIECE_BYTES;
        parcel_take_piece(p, 1, (slice){data, PIECE_BYTES});
        parcel_take_piece(p, 3, (slice){data, PIECE_BYTES});
        assert_true(p->forged && !parcel_has(p, 3));
        parcel_take_piece(p, 2, (slice){data, last_bytes});
        parcel_take_piece(p, 0, (slice){data, 5});
        assert_true(p->sealed && !parcel_has(p, 0));
        parcel_take_piece(p, 0, (slice){data, PIECE_BYTES});
        while (run_file_tasks(&idle)) {
        }
        assert_true(parcel_complete(p) && p->size == 2 * PIECE_BYTES + last_bytes);
        parcel_release(&p);
    }
    loop_close(&idle);
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(a_snapshot_is_staged_only_once_the_hub_vouches_and_steps_go_on_meanwhile),
        TEST(a_relay_that_has_waited_long_for_the_hub_is_not_stuck),
        TEST(a_relay_cannot_forge_the_weights_of_a_snapshot),
        TEST(a_relay_cannot_forge_a_side_file),
        TEST(a_cumulative_delta_is_reused_until_it_is_stale),
        cmocka_unit_test(a_short_piece_ends_a_snapshot_and_no_piece_passes_its_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
