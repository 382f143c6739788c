//! Refuses a CPU that is too old with a message, where the first newer instruction would give SIGILL.

use nix::libc;

#[cfg(target_arch = "x86_64")]
mod needs {
    use std::arch::is_x86_feature_detected as has;

    pub const REFUSAL: &str = "numaserve: needs a CPU with AVX2, FMA, F16C and BMI2 (Intel Haswell, \
                               AMD Zen, or later); in a virtual machine, pass the host's CPU model through\n";

    pub fn are_met() -> bool {
        has!("avx2") && has!("fma") && has!("f16c") && has!("bmi2")
    }
}

#[cfg(target_arch = "aarch64")]
mod needs {
    use std::arch::is_aarch64_feature_detected as has;

    pub const REFUSAL: &str = "numaserve: needs a CPU with Armv8.2's dot product \
                               (Graviton2, Ampere Altra, or later)\n";

    pub fn are_met() -> bool {
        has!("dotprod") && has!("lse")
    }
}

/// llama.cpp's static initializers are compiled for those extensions, so `main` may be too late.
// SAFETY: the loader calls each entry of this section once, as a C function, before any initializer; the
// arguments that it passes may be ignored. `check` needs none to have run: it uses CPUID or the
// auxiliary vector, one atomic and two system calls.
#[unsafe(link_section = ".preinit_array")]
#[used]
static BEFORE_INITIALIZERS: extern "C" fn() = check;

extern "C" fn check() {
    if !needs::are_met() {
        // SAFETY: the pointer and length are one string's. `_exit` skips the destructors of what was never built.
        unsafe {
            libc::write(libc::STDERR_FILENO, needs::REFUSAL.as_ptr().cast(), needs::REFUSAL.len());
            libc::_exit(super::BAD_INPUT.into());
        }
    }
}
