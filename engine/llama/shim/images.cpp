// Images, through mtmd. No exception leaves this file.

#include "caught.h"
#include "mtmd-helper.h"
#include "mtmd.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

static mtmd_context_params projector_params(bool reserves_buffers) {
    auto params          = mtmd_context_params_default();
    params.use_gpu       = false;
    params.print_timings = false;
    params.warmup        = reserves_buffers;
    return params;
}

struct image_budget {
    // Of one image. Not positive where the projector decides.
    int      most_tokens;
    uint64_t bytes;
    // The projector takes its limit from its file whatever it is told, so the caller must scale the image.
    bool     is_ignored = false;
};

static uint64_t total_bytes(const mtmd_memory_usage & usage) {
    uint64_t total = 0;
    for (const auto & [device, bytes] : usage.backend_mem_usage) {
        total += bytes;
    }
    return total;
}

// Where the tokens grow with the image, mtmd sizes its buffers for a middling one, and does not say which.
static image_budget budget_of(const char * path, size_t batch) {
    // Fewer would make small print unreadable.
    constexpr int fewest_tokens = 1024;

    const auto     usage      = mtmd_get_memory_usage(path, projector_params(true));
    const uint64_t usual      = total_bytes(usage);
    const auto     for_square = [&](int side) {
        auto params             = projector_params(true);
        params.image_min_tokens = 1;
        params.image_max_tokens = side * side;
        return mtmd_get_memory_usage(path, params);
    };
    // An image whose tokens all see each other must fit one batch.
    const int      most     = usage.use_non_causal ? std::min(usage.image_max_tokens, int(batch)) : usage.image_max_tokens;
    const auto     smallest = most > 0 ? for_square(1) : usage;
    const uint64_t least    = total_bytes(smallest);
    if (least == 0 || least >= usual) {
        return { most < usage.image_max_tokens ? most : -1, usual };
    }
    int too_small = 1, side = int(std::ceil(std::sqrt(usage.image_max_tokens)));
    while (side - too_small > 1) {
        const int middle = (too_small + side) / 2;
        (total_bytes(for_square(middle)) < usual ? too_small : side) = middle;
    }
    const int    tokens = std::min(most, std::max(side * side, fewest_tokens));
    // Attention's buffers grow with the square of the tokens at the worst.
    const double growth = std::max(1.0, std::pow(double(tokens) / (side * side), 2));
    return { tokens, least + uint64_t(growth * double(usual - least)), smallest.image_max_tokens > tokens };
}

// With no pixels, the chunks can only be counted.
static mtmd::input_chunks_ptr chunks_of(const mtmd_context * projector, uint32_t width, uint32_t height,
                                        const uint8_t * pixels) {
    const mtmd::bitmap_ptr  bitmap(mtmd_bitmap_init(width, height, pixels));
    const mtmd_input_part   part  = { nullptr, bitmap.get() };
    const mtmd_input_part * parts = &part;
    mtmd::input_chunks_ptr  chunks(mtmd_input_chunks_init());
    if (mtmd_tokenize_from_parts(projector, chunks.get(), &parts, 1, false) != 0) {
        throw std::runtime_error("the projector cannot take an image of this shape");
    }
    return chunks;
}

extern "C" {

mtmd_context * numaserve_projector_new(const char * path, const llama_model * model, size_t batch,
                                       size_t * scale_to_tokens) noexcept {
    const auto budget       = budget_of(path, batch);
    *scale_to_tokens        = budget.is_ignored ? budget.most_tokens : SIZE_MAX;
    auto params             = projector_params(false);
    params.image_max_tokens = budget.most_tokens;
    return mtmd_init_from_file(path, model, params);
}

uint64_t numaserve_projector_bytes(const char * path, size_t batch) noexcept {
    return budget_of(path, batch).bytes;
}

bool numaserve_image_tokens(const mtmd_context * projector, uint32_t width, uint32_t height, size_t batch,
                            size_t * count, text_sink sink) noexcept {
    return caught(sink, [&] {
        const auto chunks = chunks_of(projector, width, height, nullptr);
        for (size_t at = 0; at < mtmd_input_chunks_size(chunks.get()); at++) {
            const auto chunk    = mtmd_input_chunks_get(chunks.get(), at);
            const bool is_image = mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_IMAGE;
            // llama.cpp would abort.
            if (is_image && mtmd_decode_use_non_causal(projector, chunk) && mtmd_input_chunk_get_n_tokens(chunk) > batch) {
                throw std::runtime_error("this model needs all of its tokens in one batch; raise `batch_tokens`");
            }
        }
        *count = mtmd_helper_get_n_tokens(chunks.get());
    });
}

bool numaserve_decode_image(mtmd_context * projector, llama_context * context, uint32_t width, uint32_t height,
                            const uint8_t * pixels, text_sink sink) noexcept {
    return caught(sink, [&] {
        const auto chunks = chunks_of(projector, width, height, pixels);
        llama_pos  next   = llama_memory_seq_pos_max(llama_get_memory(context), 0) + 1;
        if (mtmd_helper_eval_chunks(projector, context, chunks.get(), next, 0, llama_n_batch(context), false, &next)) {
            throw std::runtime_error("llama.cpp could not compute the image");
        }
    });
}
}
