#include "client/lookup.h"

static void look_up(task *t) {
    lookup *l = (lookup *)t;
    url fresh;
    if (l->given && url_load(l->given, &fresh, NULL) == SPW_OK)
        l->url = fresh;
    address_resolve(&l->url.address, &l->endpoints, &l->failure);
}

static void on_found(task *t) {
    ((lookup *)t)->finished = true;
}

bool lookup_poll(lookup *l, loop *on, const url *known, const char *given) {
    if (l->finished) {
        l->running = l->finished = false;
        return true;
    }
    if (!l->running) {
        *l = (lookup){
            {.run = look_up, .done = on_found}, .running = true, .given = given, .url = *known};
        loop_submit(on, WORKER_LOOKUPS, &l->task);
    }
    return false;
}
