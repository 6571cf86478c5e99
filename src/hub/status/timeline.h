/* The recent past, for the page alone. Times are milliseconds from the timeline's start. */
#pragma once

#include "hub/status/activity.h"

#include <jansson.h>

json_t *timeline_describe(const activity *a);
