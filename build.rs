//! Compiles the C++ seam against the libtorch that `torch-sys` found.

use std::path::{Path, PathBuf};
use std::{env, fs};

const SOURCES: &str = "src/ffi/cpp";
/// libtorch includes these and does not ship them.
const GLOO_HEADERS: [&str; 5] =
    ["gloo/algorithm.h", "gloo/common/error.h", "gloo/context.h", "gloo/rendezvous/store.h", "gloo/transport/device.h"];

fn main() {
    println!("cargo:rerun-if-changed={SOURCES}");
    println!("cargo:rerun-if-env-changed=CXX");
    println!("cargo:rerun-if-env-changed=CXXFLAGS");
    // Without optimisation the crate's own matrix product would be slower than libtorch's.
    println!("cargo::rustc-check-cfg=cfg(unoptimized)");
    if env::var_os("OPT_LEVEL").is_some_and(|level| level == "0") {
        println!("cargo::rustc-cfg=unoptimized");
    }
    if env::var_os("CARGO_FEATURE_DOC_ONLY").is_some() || env::var_os("DOCS_RS").is_some() {
        return;
    }
    if let Err(problem) = build() {
        println!("cargo::error={problem}");
    }
}

fn build() -> Result<(), String> {
    let lib = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from).filter(|lib| lib.join("libtorch_cpu.so").exists());
    let lib = lib.ok_or(
        "libtorch was not found. Set LIBTORCH to the folder that holds lib/libtorch_cpu.so, or install PyTorch and \
         set LIBTORCH_USE_PYTORCH=1.",
    )?;
    let cxx = compiler(&lib).try_get_compiler().map_err(|error| error.to_string())?;
    if cxx.to_command().arg("--version").output().is_err() {
        let cxx = cxx.path().display();
        return Err(format!("the C++ compiler `{cxx}` was not found. Install g++ or clang, or name one in CXX."));
    }
    let mut shim = compiler(&lib);
    shim.flag("-fopenmp").include(stand_in("gloo.h", &GLOO_HEADERS));
    let mut libraries = vec!["static=dtensor_all"];
    if has_cuda(&lib) && compile_nccl(&lib) {
        shim.define("DTENSOR_NCCL", None);
        libraries.push("static=dtensor_nccl");
    }
    if has_cuda(&lib) {
        libraries.extend(["torch_cuda", "c10_cuda"]);
    }
    let advice = |error| format!("{error}. This needs a C++20 compiler and the libtorch version that your tch names.");
    compile(&mut shim, "all").map_err(advice)?;

    println!("cargo:rustc-link-search=native={}", out_dir().display());
    for library in libraries.into_iter().chain(["stdc++"]) {
        println!("cargo:rustc-link-lib={library}");
    }
    expose(&lib);
    Ok(())
}

fn has_cuda(lib: &Path) -> bool {
    lib.join("libtorch_cuda.so").exists()
}

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}

/// Compiles one file into an archive.
fn compile(build: &mut cc::Build, name: &str) -> Result<(), cc::Error> {
    let source = Path::new(SOURCES).join(name).with_extension("cpp");
    build.cargo_metadata(false).file(source).try_compile(&format!("dtensor_{name}"))
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter()
}

/// An include folder in which one of our headers has each of these names.
fn stand_in(ours: &str, names: &[&str]) -> PathBuf {
    let folder = out_dir().join("include").join(ours);
    let declarations = fs::canonicalize(Path::new(SOURCES).join(ours)).expect("the package holds its headers");
    for name in names {
        let header = folder.join(name);
        fs::create_dir_all(header.parent().expect("it is in a folder")).expect("OUT_DIR is writable");
        link(&declarations, &header);
    }
    folder
}

/// Whether NCCL is compiled in. A program that never asks for CUDA must build without CUDA's headers.
fn compile_nccl(lib: &Path) -> bool {
    println!("cargo:rerun-if-env-changed=CUDA_HOME");
    // Beside PyTorch's wheel lie NVIDIA's, which lack crt/, and Triton's, which has it.
    let packages = lib.join("../..");
    let toolkit = env::var_os("CUDA_HOME").map_or_else(|| "/usr/local/cuda".into(), PathBuf::from);
    let roots = entries(packages.join("nvidia")).chain([packages.join("triton/backends/nvidia"), toolkit]);
    let mut build = compiler(lib);
    build.includes(roots.map(|root| root.join("include")).filter(|folder| folder.exists()));
    // It comes last, so a real one wins.
    build.include(stand_in("nv_target.h", &["nv/target"]));
    let compiled = compile(&mut build, "nccl").is_ok();
    if !compiled {
        println!(
            "cargo:warning=building without NCCL; for jobs on several GPUs, set CUDA_HOME to a toolkit that has nccl.h"
        );
    }
    compiled
}

fn link(target: &Path, name: &Path) {
    let _ = fs::remove_file(name);
    std::os::unix::fs::symlink(target, name).expect("OUT_DIR is writable");
}

fn compiler(lib: &Path) -> cc::Build {
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .include(root.join("include"))
        .include(root.join("include/torch/csrc/api/include"))
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        .define("GLOG_USE_GLOG_EXPORT", None)
        .define("NDEBUG", None);
    if has_cuda(lib) {
        build.define("DTENSOR_CUDA", None);
    }
    build
}

/// Lets programs find libtorch when they start.
fn expose(lib: &Path) {
    // Cargo puts link-search folders that lie inside `target/` on the loader's path, for dependents too.
    let inside = out_dir().join("libtorch");
    link(lib, &inside);
    println!("cargo:rustc-link-search=native={}", inside.display());
    // A link argument reaches only this package's programs; dependents read DEP_TCH_DTENSOR_LIBTORCH_LIB.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo:libtorch_lib={}", lib.display());
}
