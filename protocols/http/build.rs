//! A release build embeds the UI's files, and Cargo would not otherwise detect a new one. A debug
//! build reads them from disk on each request.

fn main() {
    let is_embedded = std::env::var("PROFILE").is_ok_and(|profile| profile == "release");
    println!("cargo::rerun-if-changed={}", if is_embedded { "ui" } else { "build.rs" });
}
