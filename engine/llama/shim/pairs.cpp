// The two texts of a pair, as BERT tells them apart. No exception leaves this file.

#include "caught.h"
#include "llama-model.h"

#include <vector>

static std::vector<float> row_of(const ggml_tensor * table, size_t index) {
    const size_t       bytes = ggml_row_size(table->type, table->ne[0]);
    std::vector<float> stored(table->ne[0]), row(table->ne[0]);
    ggml_backend_tensor_get(table, stored.data(), index * bytes, bytes);
    if (table->type == GGML_TYPE_F32) {
        return stored;
    }
    ggml_get_type_traits(table->type)->to_float(stored.data(), row.data(), table->ne[0]);
    return row;
}

extern "C" {

// RoBERTa's tokenizers give every token the first segment, even where the model has a second.
bool numaserve_has_segments(const llama_model * model) noexcept {
    return model->type_embd && model->type_embd->ne[1] > 1 && model->vocab.get_type() == LLAMA_VOCAB_TYPE_WPM;
}

// llama.cpp adds the first segment's embedding to every row, so the later rows get the difference.
bool numaserve_embed_pair(const llama_model * model, const llama_token * tokens, size_t count, size_t in_first,
                          float * rows, text_sink sink) noexcept {
    return caught(sink, [&] {
        const auto first = row_of(model->type_embd, 0), second = row_of(model->type_embd, 1);
        for (size_t at = 0; at < count; at++) {
            const auto row = row_of(model->tok_embd, tokens[at]);
            for (size_t column = 0; column < row.size(); column++) {
                *rows++ = row[column] + (at < in_first ? 0 : second[column] - first[column]);
            }
        }
    });
}
}
