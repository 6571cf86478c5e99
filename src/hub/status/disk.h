/* The status's keys about damage in the hub's folder. */
#pragma once

#include "checkpoint/json.h"
#include "hub/storage/storage.h"

json_t *disk_describe_damage(const storage *s);
