/* inspect: what a delta holds, tensor by tensor. */
#include "base/text.h"
#include "cli/commands.h"
#include "codec/survey.h"

#include <inttypes.h>

static json_t *tensor_as_json(const tensor_info *tensor, const tensor_survey *found) {
    json_t *shape = json_array(), *encodings = json_object();
    for (size_t i = 0; i < tensor->rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    for (block_encoding e = 0; e < BLOCK_ENCODINGS; e++)
        if (found->blocks[e])
            json_object_set_new(encodings, block_encoding_name(e),
                                json_integer((json_int_t)found->blocks[e]));
    return json_pack("{s:s,s:s,s:o,s:I,s:f,s:I,s:o}", "name", tensor->name, "dtype",
                     tensor->type->name, "shape", shape, "changed", (json_int_t)found->changed,
                     "share_changed", share_of(found->changed, tensor_length(tensor)), "bytes",
                     (json_int_t)found->bytes, "blocks", encodings);
}

static json_t *survey_as_json(const delta_survey *survey) {
    const manifest *m = &survey->header.manifest;
    json_t *tensors = json_array(), *files = json_array();
    for (size_t i = 0; i < m->tensor_count; i++)
        json_array_append_new(tensors, tensor_as_json(&m->tensors[i], &survey->tensors[i]));
    for (const side_file *f = m->files; f < m->files + m->file_count; f++)
        json_array_append_new(files, json_pack("{s:s,s:I,s:b}", "name", f->name, "bytes",
                                               (json_int_t)f->size, "included", f->data != NULL));
    json_t *out = stats_as_json(&survey->stats);
    digest_text base = digest_hex(&survey->header.base);
    json_object_update_new(out, json_pack("{s:i,s:s?,s:I,s:o,s:o}", "format", DELTA_FORMAT, "base",
                                          survey->header.has_base ? base.text : NULL, "segments",
                                          (json_int_t)survey->segments, "tensors", tensors, "files",
                                          files));
    return out;
}

static void print_name(const char *name) {
    char printable[MAX_TENSOR_NAME + 1];
    snprintf(printable, sizeof printable, "%s", name);
    text_make_printable(printable);
    puts(printable);
}

static void print_tensor(const tensor_info *tensor, const tensor_survey *found) {
    char encodings[64] = "";
    for (block_encoding e = 0; e < BLOCK_ENCODINGS; e++) {
        size_t used = strlen(encodings);
        if (found->blocks[e])
            snprintf(encodings + used, sizeof encodings - used, "%s%s", used ? "+" : "",
                     block_encoding_name(e));
    }
    printf("%7.3f%% %12" PRIu64 "  %-16s  %-11s  ",
           100 * share_of(found->changed, tensor_length(tensor)), found->bytes,
           *encodings ? encodings : "empty", tensor->type->name);
    print_name(tensor->name);
}

static void print_survey(const delta_survey *survey) {
    const manifest *m = &survey->header.manifest;
    printf("%8s %12s  %-16s  %-11s  tensor\n", "changed", "bytes", "encoding", "dtype");
    for (size_t i = 0; i < m->tensor_count; i++)
        print_tensor(&m->tensors[i], &survey->tensors[i]);
    putchar('\n');
    for (const side_file *f = m->files; f < m->files + m->file_count; f++) {
        printf("file    %s ", f->data ? "included:     " : "from the base:");
        print_name(f->name);
    }
    printf("format  %d, in %" PRIu64 " segments\n", DELTA_FORMAT, survey->segments);
    printf("base    %s\n", survey->header.has_base ? digest_hex(&survey->header.base).text
                                                   : "none: this is an anchor");
    printf("result  %s\ntotal   ", digest_hex(&survey->stats.digest).text);
    stats_print(&survey->stats);
}

spw_status run_inspect(const arguments *args, spw_error *err) {
    delta_survey survey;
    progress work = {.report = console_file_options(args).progress};
    TRY(survey_delta_watched(args->operands[0], &work, &survey, err));
    console_clear_progress();
    spw_status status = SPW_OK;
    if (args->text[FLAG_JSON])
        status = console_print_json(survey_as_json(&survey), err);
    else
        print_survey(&survey);
    survey_free(&survey);
    return status;
}
