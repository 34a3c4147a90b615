//! Compiles the C++ seam against the libtorch that `torch-sys` found.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    println!("cargo:rerun-if-changed=src/ffi/cpp");
    if env::var_os("CARGO_FEATURE_DOC_ONLY").is_some() || env::var_os("DOCS_RS").is_some() {
        return;
    }
    let lib = PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder"));
    compiler(&lib).file("src/ffi/cpp/shim.cpp").compile("dtensor_shim");
    expose(&lib);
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
    build
}

/// Lets programs find libtorch when they start.
fn expose(lib: &Path) {
    // Cargo puts link-search folders that lie inside `target/` on the loader's path, for dependents too.
    let link = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("libtorch");
    let _ = std::fs::remove_file(&link);
    std::os::unix::fs::symlink(lib, &link).expect("OUT_DIR is writable");
    println!("cargo:rustc-link-search=native={}", link.display());
    // A link argument reaches only this package's programs; dependents read DEP_TCH_DTENSOR_LIBTORCH_LIB.
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo:libtorch_lib={}", lib.display());
}
