//! What the kernel tests share.

pub mod formats;

use numaserve_kernels::Kernels;

/// The kernels to test: all that the CPU has, or just the one that `NUMASERVE_TEST_ISA` demands.
pub fn kernels_under_test() -> Vec<Kernels> {
    let demanded = std::env::var("NUMASERVE_TEST_ISA").ok();
    let mut kernels = Kernels::available();
    kernels.retain(|kernels| demanded.as_deref().is_none_or(|name| name == kernels.name()));
    assert!(
        !kernels.is_empty(),
        "this CPU cannot run {}",
        demanded.as_deref().unwrap_or("any of the kernels")
    );
    println!("running {:?}", kernels.iter().map(|kernels| kernels.name()).collect::<Vec<_>>());
    kernels
}
