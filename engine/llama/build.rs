//! Compiles the shim against the very sources that `llama-cpp-sys-2` built, and generates its Rust declarations.

use std::path::Path;

fn main() {
    let root = std::env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 names its build folder");
    let cache =
        std::fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt")).expect("CMake left its cache");
    let setting = |name: &str| {
        let line = cache.lines().find(|line| line.split(':').next() == Some(name));
        line.and_then(|line| line.split_once('='))
            .map(|(_, value)| value)
            .unwrap_or_else(|| panic!("no {name}"))
    };
    assert!(
        std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|name| name == "aarch64")
            || setting("GGML_AVX2") == "ON"
            || setting("GGML_NATIVE") == "ON",
        "llama.cpp was built without AVX2, as it is when SOURCE_DATE_EPOCH is set: \
         unset that, run `cargo clean --release -p llama-cpp-sys-2`, and build again"
    );

    let sources = Path::new(setting("CMAKE_HOME_DIRECTORY"));
    declare_shim(sources);
    let mut build = cc::Build::new();
    for folder in
        ["include", "src", "common", "vendor", "ggml/include", "ggml/src", "ggml/src/ggml-cpu", "tools/mtmd"]
    {
        // As system headers, so that only our own warnings show.
        build.flag("-isystem").flag(sources.join(folder));
    }
    build
        .cpp(true)
        .std("c++17")
        // A context's graphs and scheduler are private members.
        .flag("-fno-access-control")
        .files(
            ["backend", "calls", "drafts", "images", "pairs", "weights"]
                .map(|name| format!("shim/{name}.cpp")),
        )
        .compile("numaserve_shim");
    println!("cargo::rerun-if-changed=shim");
}

/// llama.cpp's own types are left out, since `llama-cpp-sys-2` has declared them.
fn declare_shim(sources: &Path) {
    let target = std::env::var("OUT_DIR").expect("cargo names a folder for the output");
    bindgen::builder()
        .header("shim/shim.h")
        .clang_args(["-xc++", "-std=c++17"])
        .clang_args(["include", "ggml/include"].map(|folder| format!("-I{}", sources.join(folder).display())))
        .allowlist_file("shim/shim.h")
        .blocklist_type("mtmd_context")
        .allowlist_recursively(false)
        .derive_default(true)
        .no_default("text_sink")
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()
        .expect("the shim's header can be parsed")
        .write_to_file(Path::new(&target).join("shim.rs"))
        .expect("the declarations can be written");
}
