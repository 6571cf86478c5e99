/* Safetensors headers and folder indexes. What opens must survive being saved and opened again.
 *
 * An input is a byte that picks one of the forms below, a byte for the size of the tensors' data,
 * and text. */
#include "fuzzing.h"

#include "checkpoint/checkpoint.h"

enum {
    WHOLE_FILE,
    HEADER,
    INDEX,
    SECOND_SHARD,
    FORMS
};

static const char first_shard[] =
    "{\"a\":{\"dtype\":\"BF16\",\"shape\":[2,3],\"data_offsets\":[0,12]}}";
static const char second_shard[] = "{\"b\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[0,1]}}";
static const char index_text[] = "{\"metadata\":{\"total_size\":13},\"weight_map\":"
                                 "{\"a\":\"m-01.safetensors\",\"b\":\"m-02.safetensors\"}}";

static slice slice_of(const char *text) {
    return (slice){(const uint8_t *)text, strlen(text)};
}

static void write_shard(const char *name, slice header, size_t data_size) {
    buffer contents = {0};
    buffer_put_u64(&contents, header.size);
    buffer_put(&contents, header.data, header.size);
    seeded_fill(&(seeded){1}, buffer_extend(&contents, data_size), data_size);
    fuzz_write(name, buffer_slice(&contents));
    buffer_free(&contents);
}

static void add_seed(uint8_t form, uint8_t data_size, slice text) {
    buffer seed = {0};
    buffer_put_u8(&seed, form);
    buffer_put_u8(&seed, data_size);
    buffer_put(&seed, text.data, text.size);
    fuzz_add_seed(buffer_slice(&seed));
    buffer_free(&seed);
}

void fuzz_set_up(void) {
    assert_ok(folder_create(fuzz_path("folder").text, 0700, &test_error));
    write_shard("folder/m-01.safetensors", slice_of(first_shard), 12);
    add_seed(WHOLE_FILE, 0, (slice){(const uint8_t *)"\2\0\0\0\0\0\0\0{}", 10});
    add_seed(HEADER, 12, slice_of(first_shard));
    add_seed(HEADER, 14,
             slice_of(" {\"__metadata__\":{\"k\":\"\\u0000\\n\",\"format\":\"pt\"},"
                      "\"\\ud83d\\udc26\":{\"dtype\":\"F6_E2M3\",\"shape\":[4],"
                      "\"data_offsets\":[11,14],\"x\":[null,1.5e3,18446744073709551615]},"
                      "\"\":{\"shape\":[0,9223372036854775807],\"dtype\":\"C64\","
                      "\"data_offsets\":[8,8]},"
                      "\"f\":{\"dtype\":\"F4\",\"shape\":[2,3],\"data_offsets\":[8,11]},"
                      "\"i\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]}}  "));
    add_seed(HEADER, 0, slice_of("{\"__metadata__\":null}"));
    add_seed(INDEX, 1, slice_of(index_text));
    add_seed(SECOND_SHARD, 1, slice_of(second_shard));
}

static void check_saving(const model *opened) {
    model loaded, reopened;
    path_text copy = fuzz_path("copy");
    clone_model(&loaded, opened);
    assert_ok(checkpoint_save(&loaded, copy.text, &test_error));
    assert_ok(checkpoint_open(&reopened, copy.text, NULL, &test_error));
    assert_same_weights(opened, &reopened);
    assert_true(manifest_same_layout(&opened->manifest, &reopened.manifest));
    model_free(&reopened);
    model_free(&loaded);
    path_remove(copy.text);
}

void fuzz_one(slice input) {
    reader in = reader_of(input);
    const unsigned form = read_u8(&in) % FORMS;
    const size_t data_size = read_u8(&in);
    const slice text = read_slice(&in, in.left);
    if (form == WHOLE_FILE) {
        fuzz_write("file", text);
    } else if (form == HEADER) {
        write_shard("file", text, data_size);
    } else {
        fuzz_write("folder/model.safetensors.index.json",
                   form == INDEX ? text : slice_of(index_text));
        write_shard("folder/m-02.safetensors", form == INDEX ? slice_of(second_shard) : text,
                    data_size);
    }
    model opened;
    if (checkpoint_open(&opened, fuzz_path(form < INDEX ? "file" : "folder").text, NULL,
                        &test_error) == SPW_OK)
        check_saving(&opened);
    model_free(&opened);
}
