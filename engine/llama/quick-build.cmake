# Shortens llama.cpp's build without patching it. ggml, which does arithmetic, is left as it is.
#
# Cargo does not notice a change here: run `cargo clean --release -p llama-cpp-sys-2` after one.

# Only an Arm build reads this. The crate would ask for Armv8.0, which has no dot product. With fp16,
# ggml would sum in half precision.
set(GGML_CPU_ARM_ARCH "armv8.2-a+dotprod" CACHE STRING "" FORCE)

if(NOT PROJECT_NAME STREQUAL "llama.cpp" OR CMAKE_VERSION VERSION_LESS 3.19)
  return()
endif()

# Sets properties on those of a target's sources whose paths match a regular expression.
function(set_on_sources target pattern)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "(^|/)(${pattern})\\.cpp$")
  if(NOT sources)
    message(FATAL_ERROR "${target} has no source like ${pattern}: update ${CMAKE_CURRENT_FUNCTION_LIST_FILE}")
  endif()
  list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/]")
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES ${ARGN})
endfunction()

function(shorten_build)
  # Only llama.cpp's own programs call these. If we come to, the link fails.
  set(unused HEADER_FILE_ONLY ON)
  set_on_sources(cpp-httplib "httplib" ${unused})
  set_target_properties(cpp-httplib PROPERTIES LINKER_LANGUAGE CXX)
  set_on_sources(llama-common "arg|console|debug|download|fit|hf-cache|imatrix-loader|ngram-.*|preset" ${unused})
  set_on_sources(llama-common "reasoning-budget|sampling|speculative|subproc" ${unused})
  set_on_sources(mtmd "mtmd-helper-gen" ${unused})

  # Small files that spend their time on the same headers are compiled as one.
  set_target_properties(llama llama-common mtmd PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_on_sources(llama "models/[a-f].*" UNITY_GROUP first-models)
  set_on_sources(llama "models/[^a-f].*" UNITY_GROUP other-models)
  set_on_sources(llama "llama-(kv-cache-|memory).*" UNITY_GROUP memory SKIP_UNITY_BUILD_INCLUSION OFF)
  set_on_sources(llama-common "parsers/.*" UNITY_GROUP parsers)
  set_on_sources(mtmd "models/.*" UNITY_GROUP models)

  # Code that loads a model or builds a graph is not worth optimizing much. What runs for each token or each
  # byte of a request is.
  foreach(target llama llama-common mtmd)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
  set(hot COMPILE_OPTIONS -O3)
  set_on_sources(llama "llama-(batch|kv-cache|vocab)|unicode" ${hot})
  set_on_sources(llama-common "(chat-)?peg-parser|json|jinja/(runtime|string|value)|trie|unicode" ${hot})
  set_on_sources(mtmd "mtmd-image" ${hot})
endfunction()

cmake_language(DEFER CALL shorten_build)
