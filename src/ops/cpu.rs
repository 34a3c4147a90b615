//! The facts about this CPU that the choice of a kernel may depend on. Environment variables can override them, so that
//! one machine can test the choices made on others.

use once_cell::sync::Lazy;
use pulp::Arch;

use super::gemm;
use crate::ffi::Op;
use crate::ffi::devices::cpu_is_amd;
use crate::{Error, Result};

/// Which f32 products go to oneDNN.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OneDnn {
    None,
    Large,
    All,
}

pub(super) struct Cpu {
    pub is_amd: bool,
    pub onednn: OneDnn,
    /// Whether large products that oneDNN does not get go to the crate's own kernel.
    pub own_gemm: bool,
    /// Whether attention does.
    pub own_attention: bool,
    /// Whether products of a few rows do.
    pub own_gemv: bool,
    /// Whether oneDNN uses AVX-512 or better. oneDNN's variable `ONEDNN_MAX_CPU_ISA` can forbid that on a CPU that has
    /// it.
    pub wide_vectors: bool,
    pub has_bf16: bool,
    pub has_f16: bool,
    /// Whether an LSTM may stay in bf16. `TCH_DTENSOR_CPU` cannot turn this on, because oneDNN refuses a bf16 LSTM on a
    /// CPU without the instructions.
    pub has_bf16_lstm: bool,
    /// The instruction set of the kernels for the loss and for attention.
    pub simd: Arch,
    /// The error message, if an environment variable has a bad value.
    bad_variable: Option<String>,
}

pub(super) static CPU: Lazy<Cpu> = Lazy::new(Cpu::detect);

impl Cpu {
    fn detect() -> Self {
        let says = |name| Op::call_named(name, []).is_ok_and(|answer| answer[0].int() == Some(1));
        // oneDNN also says yes where it would only emulate bf16 with AVX-512.
        let wide_vectors = says("mkldnn::_is_mkldnn_bf16_supported");
        #[cfg(target_arch = "x86_64")]
        let [avx512, bf16] = [is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx512bf16")];
        #[cfg(not(target_arch = "x86_64"))]
        let [avx512, bf16] = [false, true];
        let mut cpu = Self {
            is_amd: cpu_is_amd(),
            onednn: OneDnn::None,
            own_gemm: false,
            own_attention: false,
            own_gemv: false,
            wide_vectors,
            has_bf16: wide_vectors && bf16,
            has_f16: says("mkldnn::_is_mkldnn_fp16_supported"),
            has_bf16_lstm: wide_vectors && bf16,
            simd: simd(&variable("ATEN_CPU_CAPABILITY")),
            bad_variable: None,
        };
        for word in variable("TCH_DTENSOR_CPU").split(',') {
            match word.trim() {
                "" => {}
                "amd" => cpu.is_amd = true,
                "intel" => cpu.is_amd = false,
                "narrow" => (cpu.has_bf16, cpu.has_f16) = (true, true),
                "no-narrow" => (cpu.has_bf16, cpu.has_f16, cpu.has_bf16_lstm) = (false, false, false),
                other => cpu.refuse("TCH_DTENSOR_CPU", other, "amd, intel, narrow or no-narrow"),
            }
        }
        match &*variable("TCH_DTENSOR_ONEDNN") {
            "" if cpu.is_amd && avx512 && wide_vectors => cpu.onednn = OneDnn::Large,
            "" | "0" => {}
            "1" => cpu.onednn = OneDnn::All,
            other => cpu.refuse("TCH_DTENSOR_ONEDNN", other, "0 or 1"),
        }
        cpu.own_gemv = !matches!(cpu.simd, Arch::Scalar) && !cfg!(unoptimized);
        cpu.own_attention = cpu.is_amd && cpu.own_gemv;
        cpu.own_gemm = cpu.own_attention && gemm::is_available();
        cpu
    }

    fn refuse(&mut self, name: &str, value: &str, expected: &str) {
        self.bad_variable = Some(format!("{name} is {value:?}, but must be {expected}"));
    }

    /// Fails if an environment variable has a bad value.
    pub fn check(&self) -> Result<()> {
        match &self.bad_variable {
            Some(message) => Err(Error::Job(message.clone())),
            None => Ok(()),
        }
    }
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default().trim().to_owned()
}

/// The widest instruction set within `limit`, the value of `ATEN_CPU_CAPABILITY` that libtorch's kernels obey.
fn simd(limit: &str) -> Arch {
    match limit {
        "default" => Arch::Scalar,
        #[cfg(target_arch = "x86_64")]
        "avx2" => pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
        _ => Arch::new(),
    }
}
