//! AMX, which multiplies 16 inputs by 16 rows in one instruction. Stable Rust reaches it only by assembly.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, CpuidResult};

use super::Avx512Vnni;
use crate::isa::{AMX_INPUTS, AmxDots, Isa};

/// Proves that the CPU has AMX and AVX-512 VNNI, and that this process may use the tile registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(());

#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    bytes_in_row: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    pub(crate) fn request() -> Option<Self> {
        const TILES_AND_INT8: u32 = 0b11 << 24;
        const SYS_ARCH_PRCTL: isize = 158;
        const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
        const XFEATURE_XTILEDATA: usize = 18;
        Avx512Vnni::detect()?;
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: a CPU with AVX-512 has this leaf.
        let CpuidResult { edx: features, .. } = unsafe { __cpuid_count(7, 0) };
        if features & TILES_AND_INT8 != TILES_AND_INT8 {
            return None;
        }
        let mut result = SYS_ARCH_PRCTL;
        // SAFETY: this call takes no pointer, and only grants or refuses the registers.
        unsafe {
            asm!("syscall", inout("rax") result, in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA, out("rcx") _, out("r11") _, options(nostack));
        }
        (result == 0).then_some(Self(()))
    }

    /// Shapes this thread's registers for sums of 4 or 8 `words`, until the result is dropped.
    #[inline(always)]
    pub(crate) fn configure(self, words: usize) -> impl Drop {
        struct Configured;
        impl Drop for Configured {
            fn drop(&mut self) {
                // SAFETY: only an `Amx` makes one. Without this, every switch of threads would save 8 KiB.
                unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
            }
        }
        let words = u8::try_from(words).expect("a group has eight");
        const { assert!(AMX_INPUTS == 16) };
        let (mut bytes_in_row, mut rows) = ([0; 16], [0; 16]);
        // Two tiles of sums, the inputs, and two of weights.
        bytes_in_row[..5].copy_from_slice(&[64, 64, 4 * u16::from(words), 64, 64]);
        rows[..5].copy_from_slice(&[16, 16, 16, words, words]);
        let configuration = Configuration { palette: 1, reserved: [0; _], bytes_in_row, rows };
        // SAFETY: `self` proves the instruction, and the compiler keeps nothing in the tile registers.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &configuration, options(readonly, nostack, preserves_flags))
        };
        Configured
    }

    /// The sums that VNNI would give: signed `inputs`, a group apart, times two tiles of unsigned `weights`.
    ///
    /// # Safety
    /// The registers must be [configured](Self::configure), and that many words must be readable for every input and every row.
    #[inline(always)]
    pub(crate) unsafe fn multiply(self, inputs: *const i32, weights: [*const u8; 2], dots: &mut AmxDots) {
        // SAFETY: the caller vouches for what is read, and `dots` is two tiles of 16 lines.
        unsafe {
            asm!(
                "tileloadd tmm2, [{inputs} + {group}]",
                "tileloadd tmm3, [{first} + {line}]",
                "tileloadd tmm4, [{second} + {line}]",
                "tilezero tmm0",
                "tilezero tmm1",
                "tdpbsud tmm0, tmm2, tmm3",
                "tdpbsud tmm1, tmm2, tmm4",
                "tilestored [{dots} + {line}], tmm0",
                "tilestored [{dots} + {line} + 1024], tmm1",
                inputs = in(reg) inputs,
                first = in(reg) weights[0],
                second = in(reg) weights[1],
                dots = in(reg) dots,
                group = in(reg) 32usize,
                line = in(reg) 64usize,
                options(nostack, preserves_flags),
            );
        }
    }
}
