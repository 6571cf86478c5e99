/* Checkpoints on disk: a .safetensors file, or a Hugging Face model folder. */
#pragma once

#include "base/log.h"
#include "checkpoint/model.h"

#define INDEX_ENDING ".safetensors.index.json"
#define DEFAULT_INDEX "model" INDEX_ENDING
#define MAX_INDEX_BYTES (100 * MIB)

/* A larger file beside the weights is a log or a data set, and is left behind. */
#define MAX_SIDE_FILE_BYTES (48 * MIB)

/* A folder with this file is a hub's, and is never read as a checkpoint. */
#define HUB_KEY_FILE "hub.pem"

/* Reads the headers and side files, and keeps the shards open. */
spw_status checkpoint_open(model *out, const char *path, const logger *log, spw_error *err);

/* Creates a checkpoint at `path`, which must not exist, and writes all but the tensors' contents.
 * With `lone_file`, it is one .safetensors file with every tensor and no side files. */
spw_status checkpoint_create(model *out, const manifest *m, const char *path, bool lone_file,
                             spw_error *err);

/* Makes a created checkpoint durable, once its tensors are written. */
spw_status checkpoint_sync(const model *weights, const char *path, spw_error *err);

/* Writes a model that is in RAM as a durable folder at `path`, which must not exist. */
spw_status checkpoint_save(const model *weights, const char *path, spw_error *err);
