#include "checkpoint/matching.h"

#define CAST_ELEMENTS 16384

static bool is_type(const tensor_info *tensor, const char *name) {
    return tensor->type == dtype_named(name);
}

static bool can_become(const tensor_info *found, const tensor_info *wanted) {
    if (!found || found->rank != wanted->rank ||
        (found->rank &&
         memcmp(found->shape, wanted->shape, found->rank * sizeof *found->shape) != 0))
        return false;
    return found->type == wanted->type ||
           ((is_type(found, "F32") || is_type(found, "BF16") || is_type(found, "F16")) &&
            (is_type(wanted, "F32") || is_type(wanted, "BF16")));
}

const tensor_info *matching_tensor(const manifest *source, const tensor_info *wanted) {
    const tensor_info *found = manifest_tensor(source, wanted->name);
    const char *dot = strchr(wanted->name, '.');
    if (!found && dot)
        found = manifest_tensor(source, dot + 1);
    return can_become(found, wanted) ? found : NULL;
}

static uint32_t f32_of_f16(uint32_t half) {
    const uint32_t sign = (half & 0x8000) << 16, exponent = half >> 10 & 31, fraction = half & 1023;
    if (exponent)
        return sign | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    const float subnormal = (float)fraction * 0x1p-24F;
    return sign | (uint32_t)element_load((const uint8_t *)&subnormal, 0, sizeof subnormal);
}

/* To the nearest, and a tie to the even one. */
static uint32_t bf16_of_f32(uint32_t bits) {
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static void cast(uint8_t *out, const tensor_info *to, const uint8_t *in, const tensor_info *from,
                 size_t count) {
    const bool is_half = is_type(from, "F16");
    for (size_t i = 0; i < count; i++) {
        const uint32_t bits = from->type->width == 4 ? (uint32_t)element_load(in, i, 4)
                              : is_half              ? f32_of_f16((uint32_t)element_load(in, i, 2))
                                                     : (uint32_t)element_load(in, i, 2) << 16;
        if (to->type->width == 4)
            element_store(out, i, 4, bits);
        else
            element_store(out, i, 2, bf16_of_f32(bits));
    }
}

spw_status matching_copy(model *target, const tensor_info *wanted, const model *source,
                         const tensor_info *match, spw_error *err) {
    uint8_t *memory = model_place(target, wanted)->memory;
    const uint8_t *data;
    if (match->type == wanted->type) {
        TRY(model_view(source, match, 0, match->bytes, memory, &data, err));
        return model_write(target, wanted, 0, data, wanted->bytes, err);
    }
    uint8_t scratch[CAST_ELEMENTS * sizeof(float)];
    const unsigned width = match->type->width;
    for (uint64_t at = 0; at < tensor_length(match); at += CAST_ELEMENTS) {
        const size_t count = min_u64(CAST_ELEMENTS, tensor_length(match) - at);
        TRY(model_view(source, match, at * width, count * width, scratch, &data, err));
        cast(memory + at * wanted->type->width, wanted, data, match, count);
    }
    return SPW_OK;
}
