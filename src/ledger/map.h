/* A hash table from 64-bit ids to pointers. It has no iterator, so nothing depends on its order. */
#pragma once

#include "base/bytes.h"

/* A zeroed struct is an empty map. */
typedef struct {
    struct id_slot *slots;
    size_t count, capacity;
} id_map;

/* NULL if the id is absent. */
void *map_get(const id_map *map, uint64_t id);
/* `value` is not NULL. False if memory ran out, which replacing a value never does. */
bool map_put(id_map *map, uint64_t id, void *value);
void map_remove(id_map *map, uint64_t id);
void map_free(id_map *map);
