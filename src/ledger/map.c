#include "ledger/map.h"

#include <stdlib.h>

struct id_slot {
    uint64_t id;
    void *value;
};

static size_t home_of(const id_map *map, uint64_t id) {
    return (id * 0x9e3779b97f4a7c15) >> (64 - __builtin_ctzll(map->capacity));
}

static struct id_slot *slot_for(const id_map *map, uint64_t id) {
    size_t at = home_of(map, id);
    while (map->slots[at].value && map->slots[at].id != id)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

static bool grow(id_map *map) {
    id_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
    if (!(larger.slots = calloc(larger.capacity, sizeof *larger.slots)))
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].value)
            *slot_for(&larger, map->slots[i].id) = map->slots[i];
    free(map->slots);
    *map = larger;
    return true;
}

void *map_get(const id_map *map, uint64_t id) {
    return map->count ? slot_for(map, id)->value : NULL;
}

bool map_put(id_map *map, uint64_t id, void *value) {
    if (!map_get(map, id)) {
        if (2 * map->count >= map->capacity && !grow(map))
            return false;
        map->count++;
    }
    *slot_for(map, id) = (struct id_slot){id, value};
    return true;
}

void map_remove(id_map *map, uint64_t id) {
    if (!map_get(map, id))
        return;
    size_t mask = map->capacity - 1, hole = (size_t)(slot_for(map, id) - map->slots);
    /* Later entries move back, so that no search stops early at the hole. */
    for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask) {
        if (((at - home_of(map, map->slots[at].id)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    }
    map->slots[hole].value = NULL;
    map->count--;
}

void map_free(id_map *map) {
    free(map->slots);
    *map = (id_map){0};
}
