/* The status, in Prometheus's text format. */
#pragma once

#include "base/bytes.h"

#include <jansson.h>

void metrics_write(const json_t *status, buffer *out);
