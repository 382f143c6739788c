#pragma once

#include <exception>
#include <string>

// Hands the result, or the error's message, to Rust.
struct text_sink {
    void (*write)(void * target, const char * text, size_t length);
    void * target;

    void operator()(const std::string & text) const { write(target, text.data(), text.size()); }
};

template <typename Work> static bool caught(const text_sink & sink, Work work) noexcept {
    try {
        work();
        return true;
    } catch (const std::exception & error) {
        sink(error.what());
    } catch (...) {
        sink("unknown error");
    }
    return false;
}
