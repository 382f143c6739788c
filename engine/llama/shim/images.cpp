// Images, through mtmd. No exception leaves this file.

#include "caught.h"
#include "mtmd-helper.h"
#include "mtmd.h"

#include <stdexcept>

static mtmd_context_params projector_params(bool reserves_buffers) {
    auto params          = mtmd_context_params_default();
    params.use_gpu       = false;
    params.print_timings = false;
    params.warmup        = reserves_buffers;
    return params;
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

mtmd_context * numaserve_projector_new(const char * path, const llama_model * model, size_t batch) noexcept {
    auto       params = projector_params(false);
    const auto needs  = mtmd_get_memory_usage(path, params);
    // Such an image must fit one batch, so a larger one is scaled down.
    if (needs.use_non_causal && needs.image_max_tokens > int(batch)) {
        params.image_max_tokens = batch;
    }
    return mtmd_init_from_file(path, model, params);
}

uint64_t numaserve_projector_bytes(const char * path) noexcept {
    uint64_t total = 0;
    for (const auto & [device, bytes] : mtmd_get_memory_usage(path, projector_params(true)).backend_mem_usage) {
        total += bytes;
    }
    return total;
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
