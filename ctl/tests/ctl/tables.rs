use usmpool_ctl::*;

use crate::fixture::*;

#[test]
fn a_node_gets_sets_runs_and_lists_across_its_tables() {
    let _turn = alone();
    let toy = create("ring", "a");
    toy.set("limit", "2 MiB").unwrap();
    assert_eq!(toy.get("limit").unwrap(), Value::Size(2 << 20));
    assert_eq!(toy.get("params.order").unwrap().as_str(), Some("first-in"));
    assert_eq!(toy.run("trim", Some("1K")).unwrap(), Value::Size(3072));
    assert_eq!(toy.run("trim", None).unwrap(), Value::Size(4096));
    assert_eq!(toy.run("clear", None).unwrap(), Value::None);
    assert_eq!(toy.get("limit").unwrap(), Value::None);
    let verbs = |path: &str| {
        toy.list()
            .iter()
            .find(|entry| entry.path == path)
            .unwrap()
            .access
            .verbs()
    };
    assert_eq!(
        ["stats.held", "limit", "params.slots", "trim"].map(verbs),
        ["get", "get, set", "get, default", "run"]
    );
}

#[test]
fn a_mistake_is_explained_and_changes_nothing() {
    let _turn = alone();
    let toy = create_with("ring", "small", "limit=1K").unwrap();
    let before = Tree::of(&*toy);
    assert_fails(toy.set("limt", "1"), "did you mean \"limit\"?");
    assert_fails(toy.get("slots"), "did you mean \"params.slots\"?");
    assert_fails(toy.set("limit", "lots"), "it accepts a size");
    assert_fails(toy.set("limit", "1G"), "was refused: above the ceiling");
    assert_fails(toy.set("stats.held", "1"), "is read-only");
    assert_fails(toy.set("params.slots", "1"), "fixed at creation");
    assert_fails(toy.get("trim"), "is an action");
    assert_fails(toy.run("limit", None), "not run");
    assert_fails(toy.run("clear", Some("1")), "accepts no value");
    assert_fails(toy.run("count", None), "accepts a whole number");
    assert_eq!(Tree::of(&*toy), before);
}

#[test]
fn a_config_string_on_a_node_is_all_or_nothing() {
    let _turn = alone();
    let toy = create("stack", "small");
    toy.configure("limit=1K; decay=1s").unwrap();
    let before = Tree::of(&*toy);
    assert_eq!(before.get("limit"), Some(&Value::Size(1024)));
    for last in ["limit=1G", "limit=x", "limt=1", "stats.held=1"] {
        assert_fails(
            toy.configure(&format!("decay=5s; limit=2K; decay=6s\n{last}")),
            "line 2",
        );
        assert_eq!(Tree::of(&*toy), before, "{last}");
    }
}

#[test]
fn the_objects_own_error_can_be_recovered() {
    let _turn = alone();
    let error = create("stack", "small").configure("limit=1G").unwrap_err();
    assert!(
        matches!(error.innermost(), Error::Refused { reason, .. } if reason.is::<std::io::Error>())
    );
}
