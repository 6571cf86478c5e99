/* How much of the engines' capacity is in use, and what would raise that. */
#pragma once

#include "hub/status/activity.h"

#include <jansson.h>

/* JSON's null until a job has run. */
json_t *usage_describe(const activity *a);
