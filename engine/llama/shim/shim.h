// All that Rust sees of the shim. build.rs generates Rust's declarations from this file, and every source
// includes it, so neither side compiles if it disagrees. Include only C headers here, to keep that quick.

#pragma once

#include "llama.h"

struct common_chat_parser_params;
struct common_chat_templates;
struct kept_graphs;
struct mtmd_context;

// Hands the result to Rust, or the error's message if the function gives false.
struct text_sink {
    void (*write)(void * target, const char * text, size_t length);
    void * target;
};

/// The bytes of llama.cpp's buffers.
struct memory_use {
    uint64_t weights, state, compute;
    /// Of the weights, those in our layout.
    uint64_t packed;
    /// How many tensors its largest graph has.
    uint64_t graph_tensors;
};

// Keeps a tensor's memory from reuse until a node has been computed.
using keep_until = void (*)(void * data, ggml_tensor * tensor, ggml_tensor * node);
using state_visitor = void (*)(void * target, const ggml_tensor * tensor, size_t offset, size_t size);
using weight_visitor = void (*)(void * target, ggml_tensor * tensor, const char * path, uint64_t offset);

struct hooks {
    void (*allocated)(void * base, size_t size);
    bool (*supports)(const ggml_tensor * op);
    size_t (*packed_size)(const ggml_tensor * weights);
    void (*unpack)(const ggml_tensor * weights, void * data, size_t offset, size_t size);
    void (*optimize)(ggml_cgraph * graph, keep_until keep, void * data);
    ggml_status (*compute)(ggml_backend_t backend, ggml_cgraph * graph);
};

extern "C" {

// backend.cpp
bool numaserve_needs_no_barrier(const ggml_tensor * node) noexcept;
size_t numaserve_work_bytes(ggml_tensor * node, int threads) noexcept;
void numaserve_compute_share(ggml_tensor * node, int thread, int threads, void * work, size_t work_bytes) noexcept;
void numaserve_install(hooks given) noexcept;
bool numaserve_take_out_of_memory() noexcept;
bool numaserve_is_packed(const ggml_tensor * tensor) noexcept;
uint32_t numaserve_barriers_passed(const ggml_threadpool * pool) noexcept;
uint64_t numaserve_graph_id(const ggml_cgraph * graph) noexcept;
void numaserve_make_custom(ggml_tensor * node, ggml_custom_op_t run, void * data) noexcept;
ggml_status numaserve_compute_nodes(ggml_backend_t backend, const ggml_cgraph * graph, ggml_tensor ** nodes,
                                    int count) noexcept;

// calls.cpp
bool numaserve_tokenize(const llama_vocab * vocabulary, const char * text, int32_t length, llama_token * tokens,
                        int32_t * count, bool add_start, bool parse_control, text_sink sink) noexcept;
void numaserve_widen_graphs(llama_model * model) noexcept;
bool numaserve_set_hidden_states(llama_context * context, bool given, bool of_outputs_alone, text_sink sink) noexcept;
const float * numaserve_hidden_states(llama_context * context) noexcept;
bool numaserve_borrows_memory(llama_context * context) noexcept;
const char * numaserve_memory_class(const llama_memory_i * memory) noexcept;
bool numaserve_list_state(const llama_memory_i * memory, llama_state_seq_flags flags,
                          state_visitor found, void * target, text_sink sink) noexcept;
bool numaserve_claim_cells(llama_context * context, llama_batch batch, bool * claimed, text_sink sink) noexcept;
bool numaserve_memory_use(const llama_context * context, memory_use * total, text_sink sink) noexcept;
bool numaserve_templates_new(const llama_model * model, const char * source, size_t length,
                             common_chat_templates ** made, text_sink sink) noexcept;
void numaserve_templates_free(common_chat_templates * templates) noexcept;
uint64_t numaserve_rendering_steps() noexcept;
bool numaserve_templates_apply(const common_chat_templates * templates, const char * text, size_t length,
                               uint32_t most_milliseconds, text_sink sink) noexcept;
bool numaserve_parser_new(int32_t mapper, const char * parser, size_t length, common_chat_parser_params ** made,
                          text_sink sink) noexcept;
void numaserve_parser_free(common_chat_parser_params * params) noexcept;
bool numaserve_parser_parse(const common_chat_parser_params * params, const char * text, size_t length,
                            bool is_partial, text_sink sink) noexcept;

// drafts.cpp
kept_graphs * numaserve_kept_graphs_new() noexcept;
void numaserve_kept_graphs_free(kept_graphs * graphs) noexcept;
bool numaserve_decode(llama_context * context, kept_graphs * graphs, llama_batch batch, int32_t * status,
                      text_sink sink) noexcept;
bool numaserve_shorten_recurrent_state(llama_memory_i * memory, int32_t length) noexcept;
uint32_t numaserve_ring_cells(llama_memory_i * memory) noexcept;
uint32_t numaserve_cells_in_order(llama_memory_i * memory, uint32_t most) noexcept;

// images.cpp
mtmd_context * numaserve_projector_new(const char * path, const llama_model * model, size_t batch,
                                       size_t * scale_to_tokens) noexcept;
uint64_t numaserve_projector_bytes(const char * path, size_t batch) noexcept;
bool numaserve_image_tokens(const mtmd_context * projector, uint32_t width, uint32_t height, size_t batch,
                            size_t * count, text_sink sink) noexcept;
bool numaserve_decode_image(mtmd_context * projector, llama_context * context, uint32_t width, uint32_t height,
                            const uint8_t * pixels, text_sink sink) noexcept;

// pairs.cpp
bool numaserve_has_segments(const llama_model * model) noexcept;
bool numaserve_embed_pair(const llama_model * model, const llama_token * tokens, size_t count, size_t in_first,
                          float * rows, text_sink sink) noexcept;

// weights.cpp
const void * numaserve_grid(ggml_type type, size_t * bytes) noexcept;
bool numaserve_allocate_weights(llama_model * model, const char * first_path, weight_visitor found, void * target,
                                text_sink sink) noexcept;
}
