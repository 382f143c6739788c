// Makes a template's rendering interruptible, and spares it repeats. Both are statements that we add to its tree.

#pragma once

#include "chat.h"

#include <atomic>
#include <chrono>

// As chat.cpp defines it.
struct common_chat_templates {
    bool                                  add_bos;
    bool                                  add_eos;
    bool                                  has_explicit_template;
    std::unique_ptr<common_chat_template> template_default;
    std::unique_ptr<common_chat_template> template_tool_use;
};

// The terms of the renders on this thread, for as long as it lives.
struct rendering {
    using clock = std::chrono::steady_clock;

    static inline thread_local rendering * current = nullptr;
    static inline std::atomic<uint64_t>    steps   = 0;

    const clock::time_point deadline;
    jinja::value            prompt;

    explicit rendering(std::chrono::milliseconds limit) : deadline(clock::now() + limit) { current = this; }

    ~rendering() { current = nullptr; }

    void check_time() const {
        if (clock::now() > deadline) {
            throw jinja::rethrown_exception("it took too long");
        }
    }
};

// Begins each turn of a loop, and each call of a macro.
struct time_check : jinja::statement {
    jinja::value execute_impl(jinja::context &) const override {
        rendering::steps.fetch_add(1, std::memory_order_relaxed);
        rendering::current->check_time();
        return jinja::mk_val<jinja::value_undefined>();
    }
};

// After the prompt, llama.cpp renders a conversation twice more, only to see how its reply begins.
struct whole_template : jinja::statement {
    // Set for the render that wants only a prompt. llama.cpp's own tries of the template get none of our variables.
    static constexpr auto wants_only_prompt = "numaserve_wants_only_prompt";

    jinja::program program;

    jinja::value execute_impl(jinja::context & context) const override {
        auto &     terms   = *rendering::current;
        const bool is_ours = !context.get_val(wants_only_prompt)->is_undefined();
        if (is_ours && terms.prompt) {
            return terms.prompt;
        }
        const bool   is_prompt = is_ours && !context.get_val("add_generation_prompt")->is_undefined();
        jinja::value text      = jinja::runtime(context).execute(program);
        if (is_prompt) {
            terms.prompt = text;
        }
        return text;
    }
};

static void add_time_checks(jinja::statements & statements) {
    const auto checked = [](jinja::statements & body) {
        add_time_checks(body);
        body.insert(body.begin(), std::make_unique<time_check>());
    };
    for (const auto & statement : statements) {
        if (const auto loop = dynamic_cast<jinja::for_statement *>(statement.get())) {
            checked(loop->body);
            add_time_checks(loop->default_block);
        } else if (const auto macro = dynamic_cast<jinja::macro_statement *>(statement.get())) {
            checked(macro->body);
        } else if (const auto branch = dynamic_cast<jinja::if_statement *>(statement.get())) {
            add_time_checks(branch->body);
            add_time_checks(branch->alternate);
        } else if (const auto assignment = dynamic_cast<jinja::set_statement *>(statement.get())) {
            add_time_checks(assignment->body);
        } else if (const auto filter = dynamic_cast<jinja::filter_statement *>(statement.get())) {
            add_time_checks(filter->body);
        } else if (const auto call = dynamic_cast<jinja::call_statement *>(statement.get())) {
            add_time_checks(call->body);
        }
    }
}

// From now on they can be applied only while a `rendering` lives.
static void take_over_rendering(common_chat_templates & templates) {
    for (const auto one : { templates.template_default.get(), templates.template_tool_use.get() }) {
        if (one) {
            auto whole = std::make_unique<whole_template>();
            whole->program.body.swap(one->prog.body);
            add_time_checks(whole->program.body);
            one->prog.body.push_back(std::move(whole));
        }
    }
}
