#include "hub/storage/credential_watch.h"

#include "base/output.h"
#include "store/stored_json.h"

#define CHECK_EVERY_MS 2000

static const char *const names[WATCHED_CREDENTIALS] = {SECRET_FILES, "trainer.url", "actor.url"};

/* SIZE_MAX if the sizes differ. */
static size_t count_differing_bits(const buffer *a, const buffer *b) {
    if (a->size != b->size)
        return SIZE_MAX;
    size_t bits = 0;
    for (size_t i = 0; i < a->size; i++)
        bits += (size_t)__builtin_popcount(a->data[i] ^ b->data[i]);
    return bits;
}

static credential_state write_back(const char *path, const buffer *sound) {
    return output_replace_file(path, buffer_slice(sound), 0600, NULL) == SPW_OK
               ? CREDENTIAL_MENDED
               : CREDENTIAL_DAMAGED;
}

static credential_state compare(const char *run, const char *name, buffer *copy, buffer *text) {
    char path[PATH_MAX];
    /* The operator may delete one, to have it replaced at the next start. */
    if (path_join(path, run, name, NULL) != SPW_OK ||
        file_load(path, MAX_STORED_JSON, text, NULL) != SPW_OK)
        return CREDENTIAL_SOUND;
    const size_t differing = count_differing_bits(copy, text);
    if (differing == 0 && copy->size)
        return CREDENTIAL_SOUND;
    if (differing == 1)
        return write_back(path, copy);
    /* The file may have been replaced, and then damaged, since the copy was taken. */
    if (stored_json_undo_flip(text))
        return write_back(path, text);
    if (!credential_is_sound(run, name))
        return CREDENTIAL_DAMAGED;
    const buffer old = *copy;
    *copy = *text;
    *text = old;
    return CREDENTIAL_SOUND;
}

static void compare_all(task *t) {
    credential_watch *w = CONTAINER_OF(t, credential_watch, task);
    for (size_t i = 0; i < WATCHED_CREDENTIALS; i++) {
        buffer text = {0};
        w->states[i] = compare(w->run, names[i], &w->copies[i], &text);
        buffer_free(&text);
    }
}

static void report(task *t) {
    credential_watch *w = CONTAINER_OF(t, credential_watch, task);
    w->busy = false;
    w->due_at = w->loop->now + CHECK_EVERY_MS;
    for (size_t i = 0; i < WATCHED_CREDENTIALS; i++) {
        const credential_state state = w->states[i];
        if (state == CREDENTIAL_MENDED && !w->reported[i])
            damage_found(w->damage, DAMAGE_CREDENTIAL, "%s/%s has a flipped bit", w->run, names[i]);
        if (state == CREDENTIAL_DAMAGED && !w->reported[i])
            damage_found(w->damage, DAMAGE_CREDENTIAL, "%s/%s is unreadable: %s", w->run, names[i],
                         credential_advice(names[i]));
        if (state == CREDENTIAL_MENDED || (state == CREDENTIAL_SOUND && w->reported[i]))
            damage_mended(w->damage, DAMAGE_CREDENTIAL, "%s/%s is replaced", w->run, names[i]);
        w->reported[i] = state == CREDENTIAL_DAMAGED;
    }
}

void credential_watch_open(credential_watch *w, loop *l, const char *run, damage_log *damage) {
    *w = (credential_watch){.loop = l, .run = run, .damage = damage};
    compare_all(&w->task);
    report(&w->task);
}

void credential_watch_tick(credential_watch *w) {
    if (w->busy || w->loop->now < w->due_at)
        return;
    w->busy = true;
    w->task = (task){.run = compare_all, .done = report};
    /* This worker also saves the publisher's id, so the two never write it at once. */
    loop_submit(w->loop, WORKER_LOOKUPS, &w->task);
}

void credential_watch_close(credential_watch *w) {
    for (size_t i = 0; i < WATCHED_CREDENTIALS; i++)
        buffer_free(&w->copies[i]);
}
