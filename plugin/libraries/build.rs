//! Keeps the library mapped after `dlclose`, since its `fork` and `exit` handlers stay registered.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
