/* Follows until it is killed, and reports each version at the moment that it is staged. */
#include "checkpoint/digest.h"
#include "driver.h"

#include <err.h>

static size_t element_bytes(const spw_tensor_update *t) {
    size_t elements = 1;
    for (size_t i = 0; i < t->tensor.rank; i++)
        elements *= t->tensor.shape[i];
    return elements ? t->bytes / elements : 0;
}

/* Does what an engine does, to a copy of the tensors laid end to end. Their layout must not vary.
 */
static void apply(buffer *engine, const spw_update *update) {
    size_t offset = 0;
    for (size_t i = 0; i < update->tensor_count; offset += update->tensors[i++].bytes) {
        const spw_tensor_update *t = &update->tensors[i];
        if (t->whole && offset == engine->size)
            buffer_put(engine, t->whole, t->bytes);
        if (!engine->data || offset + t->bytes > engine->size)
            errx(1, "the engine has no place for tensor %s", t->tensor.name);
        if (t->whole)
            memcpy(engine->data + offset, t->whole, t->bytes);
        size_t width = element_bytes(t);
        for (size_t k = 0; !t->whole && k < t->count; k++)
            memcpy(engine->data + offset + (size_t)t->indices[k] * width,
                   (const uint8_t *)t->values + k * width, width);
    }
}

int main(int argc, char **argv) {
    driver_settings settings = driver_parse(argc, argv);
    spw_follower *f;
    spw_error err;
    buffer engine = {0};
    driver_check(spw_follower_open(&settings.options, &f, &err), &err);
    for (;;) {
        const spw_update *update;
        spw_status status = spw_follower_begin_update(f, PATIENCE_MS, &update, &err);
        if (status == SPW_TIMEOUT)
            continue;
        driver_check(status, &err);
        double at = driver_clock();
        spw_version v = *update->version;
        if (settings.mirror)
            apply(&engine, update);
        spw_follower_end_update(f, true);
        spw_follower_state state = {.size = sizeof state};
        driver_check(spw_follower_get_state(f, &state, &err), &err);
        printf("{\"version\":%" PRId64 ",\"step\":%" PRIu64 ",\"digest\":\"%s\",\"sha256\":\"%s\""
               ",\"received\":%" PRIu64 ",\"at\":%.6f}\n",
               v.number, v.step, digest_hex(&v.digest).text,
               settings.mirror ? driver_hash(buffer_slice(&engine)).text : "", state.received_bytes,
               at);
    }
}
