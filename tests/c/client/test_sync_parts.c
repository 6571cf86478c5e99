/* A publisher in parts, as a sharded trainer has, through a hub in this process. */
#include "client/follower.h"
#include "client/publisher.h"
#include "codec/survey.h"
#include "loopback.h"

#include <sys/mman.h>
#include <unistd.h>

#define MOST_PARTS 5
#define SEGMENT_ELEMENTS (4 * MIB)

typedef struct {
    spw_publisher *parts[MOST_PARTS];
    uint32_t count;
} team;

static loopback run;
static synthetic trained;
static team trainer, replaced;
static spw_follower *follower;
static uint64_t sessions;
static spw_encoding encoding;

static void close_team(team *t) {
    for (size_t i = 0; i < t->count; i++)
        spw_publisher_close(t->parts[i]);
    *t = (team){0};
}

static int set_up(void **state) {
    (void)state;
    loopback_open(&run, 0);
    synthetic_open_small(&trained, 1);
    follower = loopback_follower(&run);
    encoding = SPW_ADAPTIVE;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    spw_follower_close(follower);
    close_team(&trainer);
    close_team(&replaced);
    loopback_close(&run);
    synthetic_close(&trained);
    return 0;
}

static spw_client_options part_options(uint32_t part, uint32_t parts) {
    spw_client_options options = loopback_options(run.trainer);
    options.part = part;
    options.parts = parts;
    options.session = sessions << 32;
    options.encoding = encoding;
    return options;
}

static spw_version wait_all(void) {
    spw_version first = {.size = sizeof first}, other = first;
    assert_ok(spw_publisher_wait(trainer.parts[0], PATIENCE_MS, &first, &test_error));
    for (size_t i = 1; i < trainer.count; i++) {
        assert_ok(spw_publisher_wait(trainer.parts[i], PATIENCE_MS, &other, &test_error));
        assert_memory_equal(&first, &other, sizeof first);
    }
    return first;
}

/* Part 0 comes last, so the others have to wait for it. */
static spw_version open_trainer(uint32_t count) {
    close_team(&trainer);
    sessions++;
    trainer.count = count;
    for (uint32_t i = count; i-- > 0;) {
        spw_client_options options = part_options(i, count);
        assert_ok(spw_publisher_open(&options, &trainer.parts[i], &test_error));
    }
    return wait_all();
}

/* As FSDP2 cuts: equal shards, rounded up, so that the last are short or empty. */
static void put_shard(spw_publisher *p, size_t shard, size_t shards) {
    const manifest *m = &trained.weights.manifest;
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *t = &m->tensors[i];
        uint64_t each = (tensor_length(t) + shards - 1) / shards * t->type->width;
        uint64_t begin = min_u64(shard * each, t->bytes), end = min_u64(begin + each, t->bytes);
        assert_ok(spw_publisher_put(p, t->name, begin, trained.weights.places[i].memory + begin,
                                    end - begin, &test_error));
    }
}

static void begin_all(void) {
    for (size_t i = 0; i < trainer.count; i++)
        begin_version(trainer.parts[i], &trained.weights);
}

static void end_shard(size_t part, size_t shard, size_t shards) {
    put_shard(trainer.parts[part], shard, shards);
    assert_ok(spw_publisher_end(trainer.parts[part], &test_error));
}

static void end_part(size_t part) {
    end_shard(part, part, trainer.count);
}

static spw_version await_exact(void) {
    spw_version v = wait_all();
    spw_digest digest = digest_of(&trained.weights);
    assert_memory_equal(&v.digest, &digest, sizeof digest);
    return v;
}

static spw_version publish_as_it_is(void) {
    begin_all();
    for (size_t i = 0; i < trainer.count; i++)
        end_part(i);
    return await_exact();
}

static spw_version publish_step(double share) {
    synthetic_step(&trained, share);
    return publish_as_it_is();
}

static void assert_refused(size_t part, const char *why) {
    assert_fails(spw_publisher_wait(trainer.parts[part], PATIENCE_MS, NULL, &test_error),
                 SPW_REFUSED, why);
}

static uint64_t sent_by_all(void) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < trainer.count; i++) {
        client *c = &trainer.parts[i]->client;
        client_lock(c);
        bytes += c->source.streams.sending.bytes;
        client_unlock(c, SPW_OK);
    }
    return bytes;
}

static uint64_t count_changes(const model *before) {
    uint64_t changed = 0;
    for (size_t i = 0; i < before->manifest.tensor_count; i++) {
        const tensor_info *t = &before->manifest.tensors[i];
        for (size_t j = 0; j < tensor_length(t); j++)
            changed += element_load(before->places[i].memory, j, t->type->width) !=
                       element_load(trained.weights.places[i].memory, j, t->type->width);
    }
    return changed;
}

static void publish_sparse_step(void) {
    model before;
    clone_model(&before, &trained.weights);
    spw_version v = publish_step(0.01);
    assert_int_equal(v.changed, count_changes(&before));
    assert_true(v.changed && v.delta_bytes < v.dense_bytes / 20);
    model_free(&before);
}

static void any_number_of_parts_goes_on_from_any_other_with_sparse_deltas(void **state) {
    (void)state;
    const uint32_t counts[] = {3, 2, 1, MOST_PARTS, 2};
    open_trainer(2);
    int64_t number = publish_step(0).number;
    model engine;
    clone_model(&engine, &trained.weights);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        assert_int_equal(open_trainer(counts[i]).number, number);
        publish_sparse_step();
        const uint64_t sent = sent_by_all();
        publish_sparse_step();
        assert_true(sent_by_all() - sent < trained.weights.manifest.tensor_bytes / 10);
        number = publish_step(0.5).number;
        follow_to(follower, &engine, number);
        assert_same_weights(&engine, &trained.weights);
    }
    follow_to(follower, &engine, publish_step(1).number);
    model_free(&engine);
}

static void the_hub_recodes_a_resume_to_the_size_that_the_parts_would_have_sent(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 2 * SEGMENT_ELEMENTS + MIB + 1, 1);
    model steps[2];
    for (size_t i = 0; i < 2; i++) {
        synthetic_step(&trained, 0.01);
        clone_model(&steps[i], &trained.weights);
    }
    const model own = trained.weights;
    for (encoding = SPW_ADAPTIVE; encoding <= SPW_DENSE; encoding++) {
        spw_version made[2];
        open_trainer(2);
        for (size_t resumed = 0; resumed < 2; resumed++) {
            trained.weights = steps[0];
            publish_as_it_is();
            if (resumed)
                open_trainer(2);
            trained.weights = steps[1];
            made[resumed] = publish_as_it_is();
        }
        assert_int_equal(made[1].changed, made[0].changed);
        assert_int_equal(made[1].delta_bytes, made[0].delta_bytes);
    }
    trained.weights = own;
    model_free(&steps[0]);
    model_free(&steps[1]);
}

static void what_parts_make_is_an_ordinary_delta_that_a_restarted_hub_loads(void **state) {
    (void)state;
    open_trainer(3);
    publish_step(0);
    spw_version v = publish_step(0.01);
    delta_survey survey;
    assert_ok(survey_delta(
        store_path(&run.hub->storage.blobs, key_of_step(&(spw_version){.number = 1})).text, &survey,
        &test_error));
    assert_memory_equal(&survey.stats.digest, &v.digest, sizeof v.digest);
    assert_memory_equal(&survey.header.base, &v.parent, sizeof v.parent);
    assert_int_equal(survey.stats.delta_bytes, v.delta_bytes);
    survey_free(&survey);
    loopback_stop(&run);
    loopback_start(&run);
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
}

static void ranges_may_move_between_parts_and_a_part_may_have_none(void **state) {
    (void)state;
    open_trainer(3);
    publish_step(0);
    for (size_t turn = 1; turn <= 4; turn++) {
        synthetic_step(&trained, 0.01);
        begin_all();
        for (size_t i = 0; i < 3; i++)
            end_shard(i, (i + turn) % 3, 2 + turn % 2);
        spw_version v = await_exact();
        assert_true(v.delta_bytes < v.dense_bytes / 20);
    }
    assert_follows_to(follower, &trained.weights, 4);
}

static size_t resident_bytes(const model *weights) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t bytes = 0;
    for (size_t at = 0; at < weights->manifest.tensors[0].bytes; at += page) {
        unsigned char resident;
        assert_int_equal(mincore(weights->places[0].memory + at, page, &resident), 0);
        bytes += (resident & 1) * page;
    }
    return bytes;
}

static void a_part_keeps_only_its_shard_in_ram(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 2 * MIB + 1, 1);
    open_trainer(4);
    publish_step(0);
    publish_step(0.01);
    for (size_t i = 0; i < 4; i++)
        assert_true(resident_bytes(&trainer.parts[i]->client.weights.replica.weights) <=
                    MIB + 128 * KIB);
}

static void await_portion(size_t part) {
    const incoming_upload *in = &run.hub->publishing.upload;
    AWAIT(&run.hub->loop, in->portions && parcel_complete(in->portions[part].parcel));
}

static void followers_get_segments_early_and_nothing_commits_before_the_last_part(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 2 * SEGMENT_ELEMENTS + 2, 1);
    open_trainer(2);
    begin_all();
    end_part(0);
    put_shard(trainer.parts[1], 1, 2);
    const transfer *t = &follower->client.download.transfer;
    AWAIT(&follower->client.loop, t->parcel && parcel_ready_bytes(t->parcel) > MIB);
    await_portion(0);
    assert_fails(spw_publisher_wait(trainer.parts[0], 100, NULL, &test_error), SPW_TIMEOUT, "");
    assert_ok(spw_publisher_end(trainer.parts[1], &test_error));
    assert_follows_to(follower, &trained.weights, await_exact().number);
}

static void one_part_that_fails_cancels_the_version_for_all(void **state) {
    (void)state;
    open_trainer(3);
    publish_step(0);
    synthetic_step(&trained, 0.01);
    begin_all();
    end_part(0);
    await_portion(0);
    end_part(2);
    spw_publisher_cancel(trainer.parts[1]);
    assert_refused(0, "part 1: the publisher cancelled it");
    assert_refused(2, "part 1: the publisher cancelled it");
    assert_int_equal(wait_all().number, 0);

    /* One that fails to begin has spent the round too, and the others come later. */
    const spw_tensor odd = {"odd", "BF15", NULL, 0};
    spw_publish_options options = {.size = sizeof options};
    assert_fails(spw_publisher_begin(trainer.parts[2], &odd, 1, &options, &test_error), SPW_INVALID,
                 "BF15");
    assert_ok(spw_publisher_wait(trainer.parts[2], PATIENCE_MS, NULL, &test_error));
    for (size_t i = 0; i < 2; i++) {
        spw_status status = spw_publisher_begin(
            trainer.parts[i], &(spw_tensor){"a", "U8", NULL, 0}, 1,
            &(spw_publish_options){sizeof options, .allow_removal = 1}, &test_error);
        if (status == SPW_OK)
            status = spw_publisher_end(trainer.parts[i], &test_error);
        if (status == SPW_OK)
            status = spw_publisher_wait(trainer.parts[i], PATIENCE_MS, NULL, &test_error);
        assert_fails(status, SPW_REFUSED, "part 2: tensor \"odd\"");
    }
    assert_int_equal(wait_all().number, 0);
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
}

static void a_part_that_dies_commits_nothing_and_is_named(void **state) {
    (void)state;
    open_trainer(2);
    publish_step(0);
    synthetic_step(&trained, 0.01);
    begin_all();
    put_shard(trainer.parts[1], 1, 2);
    end_part(0);
    await_portion(0);
    spw_publisher_close(trainer.parts[1]);
    trainer.parts[1] = NULL;
    hub *h = run.hub;
    AWAIT(&h->loop, !peer_of(h, h->access.roster.session + 1));
    monitor_lock(&h->loop.lock);
    h->publishing.upload.portions[1].seen_at -= PART_PATIENCE_MS;
    monitor_unlock(&h->loop.lock);
    assert_refused(0, "part 1 of 2 has not been connected for 30 seconds");
    assert_int_equal(open_trainer(3).number, 0);
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
}

static void a_restarted_job_locks_out_every_old_part(void **state) {
    (void)state;
    open_trainer(3);
    publish_step(0);
    synthetic_step(&trained, 0.01);
    begin_all();
    end_part(0);
    end_part(2);
    await_portion(2);
    replaced = trainer;
    trainer = (team){0};
    spw_client_options late = part_options(1, 3);
    assert_int_equal(open_trainer(2).number, 0);
    assert_int_equal(publish_step(0.01).number, 1);
    spw_publisher_cancel(replaced.parts[1]);
    for (size_t i = 0; i < 3; i++)
        assert_fails(spw_publisher_wait(replaced.parts[i], PATIENCE_MS, NULL, &test_error),
                     SPW_DENIED, "another publisher has taken over");

    spw_publisher_close(replaced.parts[1]);
    assert_ok(spw_publisher_open(&late, &replaced.parts[1], &test_error));
    const hub_link *link = &replaced.parts[1]->client.link;
    AWAIT(link->loop, strstr(link->last_trouble.message, "part 0 of this publisher"));
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
}

/* Returns once the part is back, and its upload with it. */
static void break_connection(size_t part) {
    hub *h = run.hub;
    monitor_lock(&h->loop.lock);
    const peer *p = peer_of(h, h->access.roster.session + part);
    const uint64_t connection = p->number;
    /* The part hangs up on reading this, and dials again. */
    conn_send(p->control, &(message){MSG_DENY, .deny = {SPW_UNREACHABLE, "a broken link"}});
    monitor_unlock(&h->loop.lock);
    AWAIT(&h->loop, (p = peer_of(h, h->access.roster.session + part)) && p->number != connection &&
                        p->streams.receiving.parcel);
}

static void a_part_that_reconnects_goes_on_where_it_was(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 2 * SEGMENT_ELEMENTS + MIB, 1);
    open_trainer(2);
    begin_all();
    put_shard(trainer.parts[1], 1, 2);
    const incoming_upload *in = &run.hub->publishing.upload;
    AWAIT(&run.hub->loop, in->portions && parcel_ready_bytes(in->portions[1].parcel) > 4 * MIB);
    break_connection(1);
    assert_ok(spw_publisher_end(trainer.parts[1], &test_error));
    await_portion(1);
    break_connection(1);
    end_part(0);
    spw_version v = await_exact();
    assert_true(sent_by_all() < v.delta_bytes + 4 * MIB);
    assert_follows_to(follower, &trained.weights, v.number);
}

static void a_version_outlasts_a_restart_of_the_hub(void **state) {
    (void)state;
    open_trainer(2);
    for (int64_t number = 0; number < 3; number++) {
        synthetic_step(&trained, 0.2);
        begin_all();
        end_part(0);
        await_portion(0);
        if (number == 1)
            end_part(1);
        loopback_stop(&run);
        loopback_start(&run);
        if (number != 1)
            end_part(1);
        assert_int_equal(await_exact().number, number);
    }
    assert_follows_to(follower, &trained.weights, 2);
}

/* A refusal may reach a part at any of its calls. */
static void assert_all_refused(const spw_tensor *tensors[2], const uint64_t steps[2],
                               const uint64_t offsets[2], const char *why) {
    spw_status statuses[2];
    spw_error errors[2];
    for (size_t i = 0; i < 2; i++) {
        spw_publisher *p = trainer.parts[i];
        spw_publish_options options = {.size = sizeof options, .step = steps[i]};
        statuses[i] = spw_publisher_begin(p, tensors[i], 1, &options, &errors[i]);
        if (statuses[i] == SPW_OK)
            statuses[i] = spw_publisher_put(p, tensors[i]->name, offsets[i], "ab", 2, &errors[i]);
        if (statuses[i] == SPW_OK)
            statuses[i] = spw_publisher_end(p, &errors[i]);
    }
    for (size_t i = 0; i < 2; i++) {
        if (statuses[i] == SPW_OK)
            statuses[i] = spw_publisher_wait(trainer.parts[i], PATIENCE_MS, NULL, &errors[i]);
        test_error = errors[i];
        assert_fails(statuses[i], SPW_REFUSED, why);
    }
    wait_all();
}

static void parts_that_do_not_fit_together_are_refused(void **state) {
    (void)state;
    const spw_tensor four = {"w", "U8", (uint64_t[]){4}, 1}, five = {"w", "U8", (uint64_t[]){5}, 1};
    const spw_tensor *alike[] = {&four, &four};
    const uint64_t zeros[] = {0, 0}, halves[] = {0, 2};
    open_trainer(2);
    assert_all_refused(alike, zeros, zeros, "part of tensor \"w\" is given twice");
    assert_all_refused((const spw_tensor *[]){&five, &five}, zeros, halves, "\"w\" is missing");
    assert_all_refused((const spw_tensor *[]){&four, &five}, zeros, halves,
                       "disagree about tensor");
    assert_all_refused(alike, halves, halves, "the version's step");
    assert_int_equal(publish_step(0).number, 0);
    open_trainer(2);
    assert_all_refused(alike, zeros, halves, "of its parent's tensors");
    assert_follows_to(follower, &trained.weights, publish_step(0.01).number);
}

static void the_disk_limit_holds_for_parts_too(void **state) {
    (void)state;
    const spw_tensor four = {"w", "U8", (uint64_t[]){4}, 1};
    loopback_stop(&run);
    run.max_disk = 4 * KIB + 20; /* a version's record takes the 4 KiB */
    loopback_start(&run);
    open_trainer(2);
    assert_all_refused((const spw_tensor *[]){&four, &four}, (const uint64_t[]){0, 0},
                       (const uint64_t[]){0, 2}, "--max-disk");
}

static void a_part_whose_copy_has_changed_is_refused_and_heals(void **state) {
    (void)state;
    synthetic_close(&trained);
    synthetic_open_bf16(&trained, 100000, 1);
    open_trainer(2);
    publish_step(0);
    trainer.parts[0]->client.weights.replica.weights.places[0].memory[0] ^= 1;
    trained.weights.places[0].memory[0] ^= 1;
    begin_all();
    end_part(0);
    end_part(1);
    assert_refused(0, "came out wrong");
    assert_refused(1, "came out wrong");
    wait_all();
    assert_follows_to(follower, &trained.weights, publish_step(0).number);
}

static void misuse_is_named(void **state) {
    (void)state;
    spw_publisher *p;
    spw_client_options options = part_options(2, 2);
    assert_fails(spw_publisher_open(&options, &p, &test_error), SPW_INVALID, "no part 2 of 2");
    options = part_options(0, MAX_PARTS + 1);
    assert_fails(spw_publisher_open(&options, &p, &test_error), SPW_INVALID, "up to 1024");
    options = part_options(0, 2);
    options.session = 0;
    assert_fails(spw_publisher_open(&options, &p, &test_error), SPW_INVALID, "with a session");
    open_trainer(2);
    const spw_bytes job = {"a", 1};
    assert_fails(spw_publisher_submit(trainer.parts[1], 0, 0, &job, 1, &test_error), SPW_INVALID,
                 "only part 0");
    assert_fails(spw_publisher_checkpoint(trainer.parts[0], run.folder, NULL, &test_error),
                 SPW_INVALID, "a whole publisher");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(any_number_of_parts_goes_on_from_any_other_with_sparse_deltas),
        TEST(the_hub_recodes_a_resume_to_the_size_that_the_parts_would_have_sent),
        TEST(what_parts_make_is_an_ordinary_delta_that_a_restarted_hub_loads),
        TEST(ranges_may_move_between_parts_and_a_part_may_have_none),
        TEST(a_part_keeps_only_its_shard_in_ram),
        TEST(followers_get_segments_early_and_nothing_commits_before_the_last_part),
        TEST(one_part_that_fails_cancels_the_version_for_all),
        TEST(a_part_that_dies_commits_nothing_and_is_named),
        TEST(a_restarted_job_locks_out_every_old_part),
        TEST(a_part_that_reconnects_goes_on_where_it_was),
        TEST(a_version_outlasts_a_restart_of_the_hub),
        TEST(parts_that_do_not_fit_together_are_refused),
        TEST(the_disk_limit_holds_for_parts_too),
        TEST(a_part_whose_copy_has_changed_is_refused_and_heals),
        TEST(misuse_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
