//! Gives the library its soname, and keeps it loaded: threads' destructors may run after `dlclose`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libusmpool.so.0,-z,nodelete");
}
