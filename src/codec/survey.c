#include "codec/survey.h"

#include "codec/coverage.h"
#include "codec/segment.h"

#include <stdlib.h>

spw_status delta_read_header(delta_reader *in, delta_header *out, spw_error *err) {
    buffer record = {0};
    record_kind kind;
    spw_status status = delta_reader_next(in, &record, &kind, err);
    if (status == SPW_OK)
        status = header_read(buffer_slice(&record), out, err);
    buffer_free(&record);
    return status;
}

static spw_status survey_segment(delta_survey *out, slice record, coverage *covered,
                                 spw_error *err) {
    const manifest *m = &out->header.manifest;
    segment_reader segment;
    TRY(segment_open(&segment, m, record, err));
    out->segments++;
    while (segment_has_more(&segment)) {
        size_t left = segment.in.left;
        block b;
        TRY(segment_next(&segment, &b, err));
        TRY(coverage_add(covered, &b, err));
        tensor_survey *tensor = &out->tensors[b.tensor - m->tensors];
        tensor->changed += b.changed;
        tensor->bytes += left - segment.in.left;
        tensor->blocks[b.encoding]++;
        out->stats.changed += b.changed;
        out->stats.elements += b.length;
    }
    return SPW_OK;
}

static spw_status survey_records(delta_reader *in, delta_survey *out, buffer *record,
                                 coverage *covered, progress *work, spw_error *err) {
    TRY(delta_read_header(in, &out->header, err));
    const manifest *m = &out->header.manifest;
    out->stats.dense_bytes = m->tensor_bytes;
    out->stats.delta_bytes = in->file.size;
    out->tensors = calloc(m->tensor_count + 1, sizeof *out->tensors);
    if (!out->tensors)
        return FAIL_MEMORY(err);
    TRY(coverage_open(covered, m, err));
    for (;;) {
        record_kind kind;
        buffer_clear(record);
        TRY(delta_reader_next(in, record, &kind, err));
        if (kind == RECORD_TRAILER)
            break;
        TRY(survey_segment(out, buffer_slice(record), covered, err));
        TRY(progress_add(work, record->size, err));
    }
    TRY(trailer_read(buffer_slice(record), &out->stats.digest, err));
    return coverage_check_complete(covered, err);
}

spw_status survey_delta(const char *path, delta_survey *out, spw_error *err) {
    return survey_delta_watched(path, NULL, out, err);
}

spw_status survey_delta_watched(const char *path, progress *work, delta_survey *out,
                                spw_error *err) {
    *out = (delta_survey){.stats.size = sizeof out->stats};
    delta_reader in;
    TRY(delta_reader_open(&in, path, err));
    if (work)
        work->total += in.file.size;
    buffer record = {0};
    coverage covered = {0};
    spw_status status = survey_records(&in, out, &record, &covered, work, err);
    coverage_close(&covered);
    buffer_free(&record);
    delta_reader_close(&in);
    if (status == SPW_FORMAT)
        error_prefix(err, "%s", path);
    if (status != SPW_OK)
        survey_free(out);
    return status;
}

void survey_free(delta_survey *survey) {
    manifest_free(&survey->header.manifest);
    free(survey->tensors);
    *survey = (delta_survey){0};
}
