//! The instrumented libumf.so finds the sanitizer and the fuzzer in the program that loads it.

fn main() {
    println!("cargo::rustc-link-arg-bin=umf_calls=-rdynamic");
}
