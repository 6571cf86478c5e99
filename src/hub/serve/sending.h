/* Sends the hashes and the pieces of the parcels that have been offered, the live ones first. */
#pragma once

#include "hub/serve/state.h"

void sending_tick(serving *s);
