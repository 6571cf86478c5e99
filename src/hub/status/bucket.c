#include "hub/status/bucket.h"

static json_t *explain(const mirror *m, const char **name) {
    const bucket_state state = mirror_health(m);
    const bool is_behind = mirror_is_behind(m);
    *name = state == BUCKET_FAILING ? "failing"
            : state == BUCKET_SLOW  ? "slow"
            : is_behind             ? "behind"
                                    : "up";
    if (state == BUCKET_FAILING)
        return json_sprintf("the hub sends versions itself, and they would be lost with it: %s",
                            m->state.last_failure.message);
    if (state == BUCKET_SLOW)
        return json_string(
            "the hub sends versions itself, since the bucket took longer than that would");
    return is_behind ? json_string("the hub is sending it the versions that it lacks")
                     : json_null();
}

json_t *bucket_describe(const mirror *m) {
    if (!m->is_open)
        return json_null();
    const mirror_state *s = &m->state;
    const char *state;
    json_t *why = explain(m, &state), *pinned = json_array();
    for (size_t i = 0; i < s->pins.count; i++)
        json_array_append_new(pinned, json_integer(s->pins.numbers[i]));
    return json_pack(
        "{s:s,s:s,s:o,s:o,s:I,s:o}", "url", s->settings.url, "state", state, "why", why, "version",
        m->recorder.stored == SPW_NO_VERSION ? json_null() : json_integer(m->recorder.stored),
        "stored_bytes", (json_int_t)contents_bytes(&s->contents), "pinned", pinned);
}
