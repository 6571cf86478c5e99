/* The calls with which a follower's caller downloads the base model for it. */
#include "client/follower.h"

#include "base/sized.h"

#include <stdio.h>

static spw_status await_base(client *c, int64_t deadline, spw_base *base, spw_error *err) {
    const base_model *b = &c->weights.base;
    while (b->fetch == FETCH_POSSIBLE)
        if (!client_wait(c, deadline))
            return client_timed_out(c, "the hub to name a base model", err);
    if (b->fetch != FETCH_WANTED)
        return FAIL(err, SPW_REFUSED, "the follower has no use for the base model");
    sized_write(base, &b->wanted, sizeof b->wanted);
    return SPW_OK;
}

spw_status spw_follower_await_base(spw_follower *f, uint32_t timeout_ms, spw_base *base,
                                   spw_error *err) {
    client_lock(&f->client);
    return client_unlock(&f->client, await_base(&f->client, clock_ms() + timeout_ms, base, err));
}

spw_status spw_follower_base_progress(spw_follower *f, uint64_t bytes, uint64_t total,
                                      spw_error *err) {
    base_model *b = &f->client.weights.base;
    client_lock(&f->client);
    if (b->fetch != FETCH_WANTED)
        return client_unlock(&f->client, FAIL(err, SPW_REFUSED, "another source is quicker"));
    b->total = min_u64(total, MAX_MODEL_BYTES);
    b->bytes = min_u64(bytes, b->total);
    return client_unlock(&f->client, client_status(&f->client, err));
}

void spw_follower_end_base(spw_follower *f, const char *checkpoint, const char *why) {
    base_model *b = &f->client.weights.base;
    client_lock(&f->client);
    if (b->fetch == FETCH_WANTED && checkpoint) {
        snprintf(b->fetched, sizeof b->fetched, "%s", checkpoint);
        b->fetch = FETCH_DONE;
    } else if (b->fetch == FETCH_WANTED) {
        base_model_reject(b, why ? why : "it could not be downloaded");
    }
    client_unlock(&f->client, SPW_OK);
}
