//! Refuses a CPU that is too old with a message, where the first newer instruction would give SIGILL.

use std::arch::is_x86_feature_detected as has;

use nix::libc;

const REFUSAL: &str = "numaserve: needs a CPU with AVX2, FMA, F16C and BMI2 (Intel Haswell, \
                       AMD Zen, or later); in a virtual machine, pass the host's CPU model through\n";

/// llama.cpp's static initializers are compiled for those extensions, so `main` may be too late.
// SAFETY: the loader calls each entry of this section once, as a C function, before any initializer; the
// arguments that it passes may be ignored. `check` needs none to have run: it uses CPUID, one atomic and
// two system calls.
#[unsafe(link_section = ".preinit_array")]
#[used]
static BEFORE_INITIALIZERS: extern "C" fn() = check;

extern "C" fn check() {
    if !(has!("avx2") && has!("fma") && has!("f16c") && has!("bmi2")) {
        // SAFETY: the pointer and length are one string's. `_exit` skips the destructors of what was never built.
        unsafe {
            libc::write(libc::STDERR_FILENO, REFUSAL.as_ptr().cast(), REFUSAL.len());
            libc::_exit(super::BAD_INPUT.into());
        }
    }
}
