//! Gives the library the real runtime's name, under which a process that has loaded it finds it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libamdhip64.so.6");
}
