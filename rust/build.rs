//! Links the static library: the one installed in LOGITKIT_LIB_DIR, or else one that CMake builds
//! from the repository around this crate.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), String> {
    println!("cargo:rerun-if-env-changed=LOGITKIT_LIB_DIR");
    match env::var_os("LOGITKIT_LIB_DIR") {
        Some(folder) => {
            let folder = Path::new(&folder);
            println!(
                "cargo:rerun-if-changed={}",
                folder.join("liblogitkit.a").display()
            );
            link(folder)
        }
        None => link(&build()?),
    }
}

fn cargo_variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

/// Returns the folder of the library.
fn build() -> Result<PathBuf, String> {
    if cargo_variable("TARGET")? != cargo_variable("HOST")? {
        return Err(
            "to cross-compile, install logitkit for the target and set LOGITKIT_LIB_DIR".into(),
        );
    }
    let mut repository = PathBuf::from(cargo_variable("CARGO_MANIFEST_DIR")?);
    repository.pop();
    for part in ["CMakeLists.txt", "cmake", "include", "src"] {
        println!("cargo:rerun-if-changed={}", repository.join(part).display());
    }
    let prefix = PathBuf::from(cargo_variable("OUT_DIR")?);
    let build = prefix.join("build");
    let settings = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_INSTALL_LIBDIR=lib"];
    let cmake = || Command::new("cmake");
    run(cmake()
        .env("CMAKE_INCLUDE_PATH", include_path(&repository, &prefix)?)
        .arg("-S")
        .arg(&repository)
        .arg("-B")
        .arg(&build)
        .args(settings)
        .args(cuda_settings()))?;
    run(cmake()
        .arg("--build")
        .arg(&build)
        .arg("--parallel")
        .arg(cargo_variable("NUM_JOBS")?))?;
    run(cmake()
        .arg("--install")
        .arg(&build)
        .arg("--prefix")
        .arg(&prefix))?;
    Ok(prefix.join("lib"))
}

/// The kernels are compiled for the GPU that candle's are: that of CUDA_COMPUTE_CAP, such as "90" or
/// "8.9", or else this machine's.
fn cuda_settings() -> Vec<String> {
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return vec!["-DLOGITKIT_CUDA=OFF".into()];
    }
    println!("cargo:rerun-if-env-changed=CUDA_COMPUTE_CAP");
    let architecture = env::var("CUDA_COMPUTE_CAP").map_or("native".into(), |capability| {
        capability.replace(|c: char| !c.is_ascii_digit(), "")
    });
    vec![
        "-DLOGITKIT_CUDA=ON".into(),
        format!("-DCMAKE_CUDA_ARCHITECTURES={architecture}"),
    ]
}

/// The user's CMAKE_INCLUDE_PATH, and after it a folder that holds Highway's headers if the machine
/// lacks them.
fn include_path(repository: &Path, prefix: &Path) -> Result<OsString, String> {
    let fetched = prefix.join("highway");
    // A failure is left to CMake, which may know of another copy and otherwise says how to get one.
    let _ = Command::new("bash")
        .arg(repository.join("scripts/fetch-highway.sh"))
        .arg("--if-missing")
        .arg(&fetched)
        .status();
    let given = env::var_os("CMAKE_INCLUDE_PATH");
    env::join_paths(given.iter().flat_map(env::split_paths).chain([fetched]))
        .map_err(|error| format!("CMAKE_INCLUDE_PATH: {error}"))
}

fn run(command: &mut Command) -> Result<(), String> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{command:?} ended with {status}")),
        Err(error) => Err(format!(
            "cannot run cmake ({error}): install CMake 3.25 or later, or set LOGITKIT_LIB_DIR"
        )),
    }
}

/// The installation's pkg-config file has its version, and the libraries that it needs in turn.
fn link(folder: &Path) -> Result<(), String> {
    let path = folder.join("pkgconfig/logitkit.pc");
    let description = fs::read_to_string(&path).map_err(|error| {
        format!("{}: {error}. LOGITKIT_LIB_DIR must be the absolute path of an installation's lib folder", path.display())
    })?;
    let field = |name| {
        description
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or("")
            .trim()
    };
    let (found, wanted) = (field("Version:"), env!("CARGO_PKG_VERSION"));
    if found != wanted {
        return Err(format!(
            "{} is of logitkit {found}, but this crate is {wanted}",
            path.display()
        ));
    }
    println!("cargo:rustc-link-search=native={}", folder.display());
    println!("cargo:rustc-link-lib=static=logitkit");
    for flag in field("Libs.private:").split_whitespace() {
        if let Some(folder) = flag.strip_prefix("-L") {
            println!("cargo:rustc-link-search=native={folder}");
        } else if let Some(library) = flag.strip_prefix("-l") {
            println!("cargo:rustc-link-lib={library}");
        }
    }
    Ok(())
}
