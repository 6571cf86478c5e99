#include "hub/status/disk.h"

/* Every kind has a count from the start, so that an alert sees its first increase. */
static json_t *by_kind(const uint64_t counts[DAMAGE_KINDS]) {
    json_t *out = json_object();
    for (damage_kind kind = 0; kind < DAMAGE_KINDS; kind++)
        json_object_set_new(out, damage_kind_name(kind), json_integer((json_int_t)counts[kind]));
    return out;
}

json_t *disk_describe_damage(const storage *s) {
    const damage_log *d = &s->damage;
    return json_pack("{s:I,s:o,s:o,s:s?}", "checked_bytes", (json_int_t)s->checked_bytes,
                     "damage_found", by_kind(d->found), "damage_mended", by_kind(d->mended),
                     "last_damage", d->last.message[0] ? d->last.message : NULL);
}
