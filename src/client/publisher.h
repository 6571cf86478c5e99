/* A publisher is a client, the version that it is sending, and its batches of jobs. */
#pragma once

#include "client/batches.h"
#include "client/client.h"
#include "client/curves.h"
#include "client/upload.h"

struct spw_publisher {
    client client;
    outgoing_upload upload;
    bool hub_reads_integers; /* as it said when it was last reached */
    batch_list batches;
    trainer_curves curves;
};
