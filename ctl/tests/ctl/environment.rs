//! The variable is read once, so each case is a process of its own.

use std::process::Command;

use usmpool_ctl::*;

use crate::fixture::*;

#[test]
#[ignore = "run by the other tests, in a process of its own"]
fn child() {
    match Defaults::of(PROVIDER, "first", "first") {
        Ok(_) => println!(
            "limit {}, loud {}",
            create("ring", "a").get("limit").unwrap(),
            get("log.loud").unwrap()
        ),
        Err(error) => println!("{error}; again: {}", create_with("ring", "a", "").is_err()),
    }
}

#[track_caller]
fn assert_prints(config: &str, words: &str) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "environment::child", "--ignored", "--nocapture"]);
    let output = command.env(CONFIG_VARIABLE, config).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains(words), "{printed}");
}

#[test]
fn the_variable_sets_defaults_and_mounted_sections() {
    assert_prints(
        "pool.ring.limit=64K; log.loud=yes",
        "limit 65536, loud true",
    );
}

#[test]
fn sections_of_libraries_that_are_not_linked_are_left_to_them() {
    assert_prints(
        "umf.pool=arena; trace.file=x; pool_set.pooling=off; pool.*.limit=1",
        "limit 1, loud false",
    );
}

#[test]
fn a_typo_fails_the_first_creation_in_any_section_and_every_later_one() {
    let message = "USMPOOL_CONF, line 1: unknown path \"pool.ring.limt\"; did you mean \"pool.ring.limit\"?; again: true";
    assert_prints("pool.ring.limt=1", message);
}
