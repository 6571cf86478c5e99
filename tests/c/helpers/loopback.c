#include "loopback.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_TENSORS 32

void loopback_open(loopback *run, uint64_t max_disk) {
    *run = (loopback){.listen = "127.0.0.1:0", .max_disk = max_disk};
    snprintf(run->folder, sizeof run->folder, "%s/sparrow-run-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    assert_non_null(mkdtemp(run->folder));
    snprintf(run->trainer, sizeof run->trainer, "@%s/trainer.url", run->folder);
    snprintf(run->actor, sizeof run->actor, "@%s/actor.url", run->folder);
    loopback_start(run);
}

void loopback_start(loopback *run) {
    hub_options options = {
        .folder = run->folder, .listen = run->listen, .max_disk = run->max_disk, .threads = 2};
    assert_ok(hub_open(&options, &run->hub, &test_error));
    snprintf(run->listen, sizeof run->listen, "127.0.0.1:%u", run->hub->access.listener.bound.port);
}

void loopback_stop(loopback *run) {
    hub_close(run->hub);
    run->hub = NULL;
}

void loopback_close(loopback *run) {
    loopback_stop(run);
    path_remove(run->folder);
}

spw_client_options loopback_options(const char *hub_url) {
    return (spw_client_options){.size = sizeof(spw_client_options),
                                .hub = hub_url,
                                .threads = 2,
                                .streams = 2,
                                .timeout_ms = PATIENCE_MS};
}

spw_publisher *loopback_publisher(const loopback *run) {
    spw_client_options options = loopback_options(run->trainer);
    spw_publisher *p;
    assert_ok(spw_publisher_open(&options, &p, &test_error));
    assert_ok(spw_publisher_wait(p, PATIENCE_MS, NULL, &test_error));
    return p;
}

spw_follower *loopback_follower(const loopback *run) {
    spw_client_options options = loopback_options(run->actor);
    spw_follower *f;
    assert_ok(spw_follower_open(&options, &f, &test_error));
    return f;
}

void begin_version(spw_publisher *p, const model *weights) {
    const manifest *m = &weights->manifest;
    spw_tensor tensors[MOST_TENSORS];
    assert_true(m->tensor_count <= MOST_TENSORS);
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *t = &m->tensors[i];
        tensors[i] = (spw_tensor){t->name, t->type->name, t->shape, t->rank};
    }
    spw_publish_options options = {.size = sizeof options};
    assert_ok(spw_publisher_begin(p, tensors, m->tensor_count, &options, &test_error));
}

void put_tensors(spw_publisher *p, const model *weights) {
    for (size_t i = 0; i < weights->manifest.tensor_count; i++) {
        const tensor_info *t = &weights->manifest.tensors[i];
        assert_ok(
            spw_publisher_put(p, t->name, 0, weights->places[i].memory, t->bytes, &test_error));
    }
}

spw_version publish_version(spw_publisher *p, const model *weights) {
    spw_version v = {.size = sizeof v};
    begin_version(p, weights);
    put_tensors(p, weights);
    assert_ok(spw_publisher_end(p, &test_error));
    assert_ok(spw_publisher_wait(p, PATIENCE_MS, &v, &test_error));
    return v;
}

static void apply_update(const spw_update *update, model *engine) {
    assert_int_equal(update->tensor_count, engine->manifest.tensor_count);
    for (size_t i = 0; i < update->tensor_count; i++) {
        const spw_tensor_update *t = &update->tensors[i];
        const tensor_info *own = manifest_tensor(&engine->manifest, t->tensor.name);
        uint8_t *memory = model_place(engine, own)->memory;
        unsigned width = own->type->width;
        if (t->whole)
            memcpy(memory, t->whole, t->bytes);
        for (size_t j = 0; !t->whole && j < t->count; j++)
            element_store(memory, (size_t)t->indices[j], width, element_load(t->values, j, width));
    }
    spw_digest digest = digest_of(engine);
    assert_memory_equal(&digest, &update->version->digest, sizeof digest);
}

void follow_to(spw_follower *f, model *engine, int64_t number) {
    for (int64_t reached = SPW_NO_VERSION; reached != number;) {
        const spw_update *update;
        assert_ok(spw_follower_begin_update(f, PATIENCE_MS, &update, &test_error));
        apply_update(update, engine);
        reached = update->version->number;
        spw_follower_end_update(f, true);
    }
}

void assert_follows_to(spw_follower *f, const model *weights, int64_t number) {
    model engine;
    clone_model(&engine, weights);
    for (size_t i = 0; i < engine.manifest.tensor_count; i++)
        memset(engine.places[i].memory, 0, engine.manifest.tensors[i].bytes);
    follow_to(f, &engine, number);
    assert_same_weights(&engine, weights);
    model_free(&engine);
}
