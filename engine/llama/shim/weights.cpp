// Gives an outlined model the memory for its weights, and says where each is in its files. No exception leaves this file.

#include "caught.h"
#include "ggml-alloc.h"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama-model.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

#include <climits>
#include <map>
#include <stdexcept>

// An outline's buffers are empty. Each is swapped for a real one in its place, so the model still owns them.
static void allocate(ggml_backend_buffer_t buffer, const std::vector<ggml_tensor *> & tensors) {
    size_t bytes = 0;
    for (const ggml_tensor * tensor : tensors) {
        bytes += GGML_PAD(ggml_backend_buft_get_alloc_size(buffer->buft, tensor), ggml_backend_buft_get_alignment(buffer->buft));
    }
    const ggml_backend_buffer_ptr real(ggml_backend_buft_alloc_buffer(buffer->buft, bytes));
    if (!real) {
        throw std::runtime_error("memory for its weights cannot be allocated");
    }
    std::swap(*buffer, *real);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_tallocr allocator = ggml_tallocr_new(buffer);
    for (ggml_tensor * tensor : tensors) {
        tensor->buffer = nullptr;
        if (tensor->view_src || ggml_tallocr_alloc(&allocator, tensor) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error(std::string("no place can be made for the tensor ") + tensor->name);
        }
    }
}

static std::string path_of_part(const char * first, int index, int count) {
    char prefix[PATH_MAX], path[PATH_MAX];
    llama_split_prefix(prefix, sizeof(prefix), first, 0, count);
    llama_split_path(path, sizeof(path), prefix, index, count);
    return path;
}

extern "C" {

const void * numaserve_grid(ggml_type type, size_t * bytes) noexcept {
    const auto whole = [&](const auto & grid) -> const void * {
        *bytes = sizeof(grid);
        return grid;
    };
    switch (type) {
        case GGML_TYPE_IQ2_XXS: return whole(iq2xxs_grid);
        case GGML_TYPE_IQ2_XS:  return whole(iq2xs_grid);
        case GGML_TYPE_IQ2_S:   return whole(iq2s_grid);
        case GGML_TYPE_IQ3_XXS: return whole(iq3xxs_grid);
        case GGML_TYPE_IQ3_S:   return whole(iq3s_grid);
        default:                return nullptr;
    }
}

bool numaserve_allocate_weights(llama_model * model, const char * first_path, weight_visitor found, void * target,
                                text_sink sink) noexcept {
    return caught(sink, [&] {
        std::map<ggml_backend_buffer_t, std::vector<ggml_tensor *>> by_buffer;
        std::multimap<std::string, ggml_tensor *>                   unfound;
        for (const auto & [name, tensor] : model->tensors_by_name) {
            by_buffer[tensor->buffer].push_back(tensor);
            unfound.emplace(name, tensor);
        }
        for (const auto & [buffer, tensors] : by_buffer) {
            allocate(buffer, tensors);
        }
        model->hparams.no_alloc = false;

        for (int part = 0, parts = 1; part < parts; part++) {
            const std::string      path = part == 0 ? first_path : path_of_part(first_path, part, parts);
            const gguf_context_ptr header(gguf_init_from_file(path.c_str(), { true, nullptr }));
            if (!header) {
                throw std::runtime_error("one of its files can no longer be read");
            }
            if (const int64_t key = gguf_find_key(header.get(), "split.count"); part == 0 && key >= 0) {
                parts = std::max<int>(1, gguf_get_val_u16(header.get(), key));
            }
            for (int64_t index = 0; index < gguf_get_n_tensors(header.get()); index++) {
                const auto [begin, end] = unfound.equal_range(gguf_get_tensor_name(header.get(), index));
                const size_t offset     = gguf_get_data_offset(header.get()) + gguf_get_tensor_offset(header.get(), index);
                for (auto own = begin; own != end; ++own) {
                    found(target, own->second, path.c_str(), offset);
                }
                unfound.erase(begin, end);
            }
        }
        if (!unfound.empty()) {
            throw std::runtime_error("its files lack the tensor " + unfound.begin()->first);
        }
    });
}
}
