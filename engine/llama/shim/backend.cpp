// Connects ggml's private interfaces to functions in Rust, which make every decision.

#include "binary-ops.h"
#include "caught.h"
#include "ggml-backend-impl.h"
#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "ops.h"
#include "traits.h"
#include "unary-ops.h"

#include <atomic>
#include <pthread.h>
#include <utility>

static hooks rust;
static decltype(ggml_backend_buffer_type_i::alloc_buffer) stock_allocate;
static decltype(ggml_backend_i::graph_compute) stock_compute;

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = stock_allocate(type, size);
    if (buffer) {
        rust.allocated(ggml_backend_buffer_get_base(buffer), size);
    } else {
        ran_out_of_memory = true;
    }
    return buffer;
}

static ggml_backend_buffer_t allocate_packed(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = allocate(type, size);
    if (buffer) {
        buffer->iface.set_tensor = [](auto...) { GGML_ABORT("packed weights are written only by our loader"); };
        buffer->iface.get_tensor = [](auto, auto tensor, auto data, auto offset, auto size) {
            rust.unpack(tensor, data, offset, size);
        };
        buffer->iface.cpy_tensor = nullptr;
    }
    return buffer;
}

struct packed_weights : ggml::cpu::extra_buffer_type {
    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override { return rust.supports(op); }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor *) override { return nullptr; }
};

static packed_weights packed_context;
static ggml_backend_buffer_type packed_type;

static ggml_backend_t new_backend(ggml_backend_dev_t, const char *) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    backend->iface.graph_optimize = [](auto, auto graph, auto params) {
        rust.optimize(graph, params->add_alloc_dep, params->user_data);
    };
    backend->iface.graph_compute = [](auto backend, auto graph) { return rust.compute(backend, graph_to_compute(graph)); };
    return backend;
}

// How ggml-cpu.c's private struct begins. A test fails if this stops being so.
struct pool_head {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    void *graph, *plan;
    std::atomic<uint32_t> graphs;
    alignas(64) std::atomic<uint32_t> threads_at_barrier;
    alignas(64) std::atomic<uint32_t> barriers_passed;
};

using operator_function = void (*)(const ggml_compute_params *, ggml_tensor *);

// The common operators that never touch their thread pool, so that a share of one can run within a step of ours.
static operator_function without_barriers(ggml_op op) {
    switch (op) {
        case GGML_OP_DUP: return ggml_compute_forward_dup;
        case GGML_OP_CPY: return ggml_compute_forward_cpy;
        case GGML_OP_CONT: return ggml_compute_forward_cont;
        case GGML_OP_ADD: return ggml_compute_forward_add;
        case GGML_OP_ADD_ID: return ggml_compute_forward_add_id;
        case GGML_OP_SUB: return ggml_compute_forward_sub;
        case GGML_OP_MUL: return ggml_compute_forward_mul;
        case GGML_OP_DIV: return ggml_compute_forward_div;
        case GGML_OP_SQR: return ggml_compute_forward_sqr;
        case GGML_OP_SQRT: return ggml_compute_forward_sqrt;
        case GGML_OP_SCALE: return ggml_compute_forward_scale;
        case GGML_OP_CLAMP: return ggml_compute_forward_clamp;
        case GGML_OP_UNARY: return ggml_compute_forward_unary;
        case GGML_OP_GLU: return ggml_compute_forward_glu;
        case GGML_OP_NORM: return ggml_compute_forward_norm;
        case GGML_OP_RMS_NORM: return ggml_compute_forward_rms_norm;
        case GGML_OP_L2_NORM: return ggml_compute_forward_l2_norm;
        case GGML_OP_SUM_ROWS: return ggml_compute_forward_sum_rows;
        case GGML_OP_SOFT_MAX: return ggml_compute_forward_soft_max;
        case GGML_OP_ARGSORT: return ggml_compute_forward_argsort;
        case GGML_OP_ROPE: return ggml_compute_forward_rope;
        case GGML_OP_GET_ROWS: return ggml_compute_forward_get_rows;
        case GGML_OP_SET_ROWS: return ggml_compute_forward_set_rows;
        case GGML_OP_REPEAT: return ggml_compute_forward_repeat;
        case GGML_OP_CONCAT: return ggml_compute_forward_concat;
        case GGML_OP_SSM_CONV: return ggml_compute_forward_ssm_conv;
        default: return nullptr;
    }
}

extern "C" {

bool numaserve_needs_no_barrier(const ggml_tensor * node) noexcept {
    return without_barriers(node->op);
}

size_t numaserve_work_bytes(ggml_tensor * node, int threads) noexcept {
    ggml_cgraph alone = {};
    alone.nodes = &node;
    alone.n_nodes = 1;
    return ggml_graph_plan(&alone, threads, nullptr).work_size;
}

void numaserve_compute_share(ggml_tensor * node, int thread, int threads, void * work, size_t work_bytes) noexcept {
    const ggml_compute_params params = { thread, threads, work_bytes, work, nullptr, false };
    without_barriers(node->op)(&params, node);
}

void numaserve_install(hooks given) noexcept {
    rust = given;
    std::set_new_handler([] {
        ran_out_of_memory = true;
        throw std::bad_alloc();
    });

    ggml_backend_t stock = ggml_backend_cpu_init();
    ggml_backend_dev_t device = stock->device;
    stock_compute = stock->iface.graph_compute;
    ggml_backend_free(stock);
    device->iface.init_backend = new_backend;

    ggml_backend_buffer_type_t plain = ggml_backend_cpu_buffer_type();
    stock_allocate = plain->iface.alloc_buffer;
    plain->iface.alloc_buffer = allocate;

    packed_type.iface.get_name = [](auto) { return PACKED_TYPE_NAME; };
    packed_type.iface.alloc_buffer = allocate_packed;
    packed_type.iface.get_alignment = plain->iface.get_alignment;
    packed_type.iface.get_alloc_size = [](auto, auto tensor) { return rust.packed_size(tensor); };
    packed_type.device = device;
    packed_type.context = static_cast<ggml::cpu::extra_buffer_type *>(&packed_context);
    auto & types = ggml_backend_cpu_get_extra_buffer_types();
    types.insert(types.begin(), &packed_type);
}

bool numaserve_take_out_of_memory() noexcept {
    return std::exchange(ran_out_of_memory, false);
}

bool numaserve_is_packed(const ggml_tensor * tensor) noexcept {
    return tensor->buffer && tensor->buffer->buft == &packed_type;
}

uint32_t numaserve_barriers_passed(const ggml_threadpool * pool) noexcept {
    return reinterpret_cast<const pool_head *>(pool)->barriers_passed;
}

uint64_t numaserve_graph_id(const ggml_cgraph * graph) noexcept {
    return graph->uid;
}

void numaserve_make_custom(ggml_tensor * node, ggml_custom_op_t run, void * data) noexcept {
    const ggml_custom_op_params params = { run, GGML_N_TASKS_MAX, data };
    node->op = GGML_OP_CUSTOM;
    ggml_set_op_params(node, &params, sizeof(params));
}

// Runs `nodes` in place of the graph's own, which stay as they are.
ggml_status numaserve_compute_nodes(ggml_backend_t backend, const ggml_cgraph * graph, ggml_tensor ** nodes,
                                    int count) noexcept {
    ggml_cgraph own = *graph;
    own.nodes = nodes;
    own.n_nodes = count;
    return stock_compute(backend, &own);
}
}
